"""`branch` goes on from a checkpoint with all its state."""

import shutil

import pytest

from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from pipeline.store import Store
from pipeline.store.gc import find_garbage, remove_garbage
from pipeline.store.lineage import lineage
from pipeline.store.work import ARTIFACT, checkpoint_slot
from pipeline.training.data_loader import Batches
from stages.pretrain.task import Pretraining
from tests.support.small import SMALL, checksums, history, recipe_of, run_here, small_recipe, snapshot

STAGES = SMALL["stages"]
SHORT = {"from": "small/sft:v1", "steps": 3, "batch_size": 2, "checkpoint_every": 1}
OWN_STAGE = """
from baton import Stage

class Mine(Stage):
    def conversations(self, row):
        return [row.messages]

    def loss(self, row, logprobs, reference):
        return -logprobs[0].mean()
"""


def branch_of(data, stage, step, *overrides, **changes):
    """A recipe of only the branch, `small/twig`, of a stage of the small recipe."""
    block = STAGES[stage] | {"kind": stage, "branch": f"small/{stage}:v1@{step}"} | changes
    return recipe_of(data, *overrides, twig=block)


def run_with_branch(data, store, parent, step, **changes):
    run_here(recipe_of(data, stem=parent), store)
    settings = {key: value for key, value in parent.items() if key not in ("from", "reference")}
    twig = settings | {"branch": f"small/stem@{step}"} | changes
    run_here(recipe_of(data, twig=twig), store)


def column(store, name, metric):
    return [metrics[metric] for metrics in history(store, name)]


@pytest.mark.parametrize("stage", ["pretrain", "sft", "reward", "ppo"])
def test_with_unchanged_settings_it_ends_at_its_parents_bits(stage, data, store):
    run_here(branch_of(data, stage, 4), store)
    assert snapshot(store, "twig").fingerprint != snapshot(store, stage).fingerprint
    assert store.work(snapshot(store, "twig").fingerprint).checkpoint_steps() == [6]
    assert checksums(store, "twig") == checksums(store, stage)
    assert history(store, "twig") == history(store, stage)


@pytest.mark.parametrize(
    "parent",
    [
        {"kind": "dpo", "data": "rankings.jsonl"},
        {"kind": "dpo", "data": "rankings.jsonl", "lora": {"rank": 2}, "reference": "small/pretrain"},
        {"kind": "grpo", "data": "prompts.jsonl", "reward": "small/reward", "group_size": 2, "max_new_tokens": 4},
        {"kind": "mine.py:Mine", "data": "sft.jsonl"},
    ],
    ids=["dpo", "lora-and-reference", "grpo", "own"],
)
def test_the_other_stages_end_at_their_parents_bits_too(parent, data, store, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_STAGE)
    parent = SHORT | parent | {"data": str(data / parent["data"])}
    run_with_branch(tmp_path, store, parent, 1)
    assert checksums(store, "twig") == checksums(store, "stem")


def test_it_resumes_from_its_own_checkpoint_and_can_be_branched_from(data, store):
    recipe = branch_of(data, "sft", 2, lr=1e-4)
    run_here(recipe, store)
    expected = checksums(store, "twig")
    assert expected != checksums(store, "sft")
    run_here(recipe_of(data, leaf=STAGES["sft"] | {"kind": "sft", "branch": "small/twig@4"}), store)
    assert checksums(store, "leaf") == expected

    work = store.work(snapshot(store, "twig").fingerprint)
    work.remove(ARTIFACT)
    work.remove(checkpoint_slot(6))
    assert run_here(recipe, store).stages["twig"].resumed_from == 4
    assert checksums(store, "twig") == expected


def test_in_its_parents_recipe_it_keeps_the_parents_start_and_shows_in_the_lineage(data, store):
    run_here(small_recipe(data, "stages.sft.branch=small/sft@4").until("sft"), store)
    inputs = lineage("small/sft:v2", snapshot(store, "sft:v2"), store)["inputs"]
    assert (inputs["branch"]["step"], inputs["from"]["name"]) == (4, "small/pretrain:v1")
    remove_garbage(store, list(find_garbage(store)))
    assert store.work(snapshot(store, "sft:v1").fingerprint).checkpoint_steps() == [4]


def test_continued_pretraining_keeps_its_start_and_a_new_model_its_architecture(data, store):
    run_with_branch(data, store, SHORT | {"kind": "pretrain", "corpus": "small/tokenize"}, 1, corpus=None)
    assert checksums(store, "twig") == checksums(store, "stem")
    planned = make_plan(branch_of(data, "pretrain", 4, model=None, steps=9), store).stages[0]
    assert planned.reason == "branches from small/pretrain:v1@4; steps: 6 -> 9"


def test_a_new_rate_applies_from_the_next_step(data, store):
    run_here(branch_of(data, "ppo", 4, lr=1e-6), store)
    assert column(store, "twig", "lr")[:4] == column(store, "ppo", "lr")[:4]
    settings = snapshot(store, "twig").manifest.details.settings
    assert column(store, "twig", "lr")[4] <= settings["lr"] == settings["critic_lr"] == 1e-6


def test_what_baton_chose_for_the_parent_does_not_shift_with_the_length(data, store):
    config = make_plan(branch_of(data, "ppo", 4, steps=400), store).recipe.stages["twig"].config
    parent = snapshot(store, "ppo").manifest.details.settings
    assert (config.warmup_steps, config.critic_warmup, config.lr) == (0, 0, parent["lr"])


def test_a_fixed_kl_coefficient_replaces_the_controllers(data, store):
    run_here(branch_of(data, "ppo", 4, kl_target=None, kl_coef=0.5), store)
    assert column(store, "twig", "kl_coef")[4:] == [0.5, 0.5]


def test_a_kl_target_adapts_a_coefficient_that_was_zero(data, store):
    parent = SHORT | {"kind": "ppo", "data": "prompts.jsonl", "reward": "small/reward", "max_new_tokens": 4}
    run_with_branch(data, store, parent | {"kl_coef": 0}, 2, kl_coef=None, kl_target=1, kl_budget=100)
    assert column(store, "twig", "kl_coef") == [0, 0, 0.2]


def test_a_best_step_before_the_branch_still_wins(data, store):
    parent = SHORT | {"kind": "sft", "data": "sft.jsonl", "held_out": 0.2, "best": "held_out_loss", "lr": 0.3}
    run_with_branch(data, store, parent | {"warmup_steps": 3, "schedule": "constant"}, 2)
    assert snapshot(store, "twig").manifest.metrics["best_step"] == 1
    assert checksums(store, "twig") == checksums(store, "stem")


def test_a_loss_on_another_scale_does_not_compete_for_best(data, store):
    parent = SHORT | {"kind": "dpo", "data": "rankings.jsonl", "held_out": 0.2, "best": "held_out_loss", "lr": 1e-3}
    run_here(recipe_of(data, stem=parent), store)
    status = run_here(recipe_of(data, twig=parent | {"branch": "small/stem@2", "beta": 1e-4}), store)
    assert snapshot(store, "twig").manifest.metrics["best_step"] == 3
    assert any("do not compete for `best`" in notice for notice in status.stages["twig"].notices)


def test_a_kl_budget_that_is_already_spent_is_refused(data, store):
    parent = SHORT | {"kind": "ppo", "data": "prompts.jsonl", "reward": "small/reward", "max_new_tokens": 4, "lr": 0.01}
    with pytest.raises(UsageError, match=r"would end at small/stem.*`kl_budget` is 0.001"):
        run_with_branch(data, store, parent, 2, kl_budget=0.001)


def test_the_reference_does_not_change_in_silence(data, store, tmp_path):
    folder = shutil.copytree(snapshot(store, "sft").folder, tmp_path / "reference")
    parent = SHORT | {"kind": "dpo", "data": "rankings.jsonl"}
    run_here(recipe_of(data, stem=parent | {"reference": str(folder)}), store)
    twig = parent | {"branch": "small/stem@1"}
    [planned] = make_plan(recipe_of(data, twig=twig | {"reference": "small/pretrain"}), store).stages
    assert f"reference: {folder} -> small/pretrain:v1" in planned.reason

    shutil.copy(snapshot(store, "pretrain").folder / "model.safetensors", folder)
    with pytest.raises(UsageError, match="reference has changed since"):
        make_plan(recipe_of(data, twig=twig), store)


def test_another_epoch_after_a_short_batch_reads_every_row_once_more(data, store, monkeypatch):
    seen = []
    at = Batches.at

    def recording(batches, step):
        batch = at(batches, step)
        seen.extend(tuple(conversation[0].ids.tolist()) for conversation in batch)
        return batch

    monkeypatch.setattr(Batches, "at", recording)
    run_with_branch(data, store, {"kind": "sft", "from": "small/sft", "data": "sft.jsonl"}, 2, epochs=2)
    assert column(store, "twig", "examples") == [32, 8, 32, 8]
    assert sorted(seen[:40]) == sorted(seen[40:])


@pytest.mark.parametrize(
    ("before", "after"),
    [([], {"b": 1}), ([{"at": 0, "weights": {"a": 1}}, {"at": "25%", "weights": {"a": 1, "b": 3}}], [])],
    ids=["pooled-then-weighted", "phases-then-pooled"],
)
def test_a_new_mixture_goes_on_in_each_source_where_the_parent_left_it(before, after, data, tmp_path, monkeypatch):
    lines = (data / "corpus.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "a.jsonl").write_text("".join(lines[:80]))
    (tmp_path / "b.jsonl").write_text("".join(lines[80:160]))
    tokenize = STAGES["tokenize"] | {"data": ["a.jsonl", "b.jsonl"]}
    parent = STAGES["pretrain"] | {"steps": 4, "batch_size": 3, "mixture": before}
    store = Store(tmp_path / "store")
    tasks = []
    finish = Pretraining.finish
    monkeypatch.setattr(Pretraining, "finish", lambda task: tasks.append(task) or finish(task))
    run_here(recipe_of(tmp_path, tokenize=tokenize, pretrain=parent), store)
    twig = parent | {"kind": "pretrain", "branch": "small/pretrain@2", "steps": 8, "mixture": after}
    run_here(recipe_of(tmp_path, twig=twig), store)

    first, second = ([task.sampler[position] for position in range(24)] for task in tasks)
    assert second[:6] == first[:6]
    assert second[6:] != first[6:]
    for source in (0, 1):
        sources = tasks[0].setup.train.sources
        in_parent = [sample for sample in first if sources[sample[0]] == source]
        in_branch = [sample for sample in second if sources[sample[0]] == source]
        assert all(left == right for left, right in zip(in_parent, in_branch, strict=False))


@pytest.mark.parametrize(
    ("stage", "changes", "message"),
    [
        ("sft", {"batch_size": 4}, "batch_size: 5 -> 4"),
        ("sft", {"optimizer": "muon"}, "optimizer: adamw -> muon"),
        ("sft", {"lora": {"rank": 2}}, "lora"),
        ("sft", {"held_out": 0.2}, "held_out"),
        ("sft", {"from": "small/sft"}, "from: small/pretrain:v1 -> small/sft:v1"),
        ("sft", {"steps": 4}, "ends at step 4"),
        ("sft", {"steps": None, "epochs": 0.25}, "ends at step 2"),
        ("sft", {"branch": "small/reward@4"}, "of the kind `reward`"),
        ("sft", {"branch": "small/sft"}, "Available steps: 2, 4, 6"),
        ("sft", {"branch": "sft@4"}, "NAME/STAGE@STEP"),
        ("pretrain", {"model": {"layers": 3}}, "model.layers: 2 -> 3"),
        ("pretrain", {"max_length": 32}, "max_length"),
        ("pretrain", {"steps": None, "tokens": 600}, "ends at step 2"),
        ("ppo", {"reward": "small/reward@2"}, "reward: small/reward:v1 -> small/reward@2"),
    ],
)
def test_a_plan_refuses_what_cannot_apply(stage, changes, message, data, trained):
    with pytest.raises(UsageError, match=message):
        make_plan(branch_of(data, stage, 4, **changes), trained)


def test_a_plan_refuses_another_seed_or_other_data(data, store, tmp_path):
    with pytest.raises(UsageError, match="seed: 0 -> 1"):
        make_plan(branch_of(data, "sft", 4, "seed=1"), store)
    (tmp_path / "sft.jsonl").write_text("".join((data / "sft.jsonl").read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(UsageError, match=r"sft\.jsonl changed"):
        make_plan(branch_of(tmp_path, "sft", 4), store)


def test_a_setting_that_drops_rows_is_refused(data, store):
    with pytest.raises(UsageError, match="trained on 40 rows"):
        run_here(branch_of(data, "ppo", 4, max_new_tokens=52, max_bad_rows=1), store)


@pytest.mark.parametrize(("start", "named"), [("small/sft@4", "small/sft@4"), ("small/sft", "small/sft:v1@6")])
def test_from_on_the_same_data_and_seed_says_that_it_replays(start, named, data, trained):
    def notices(*overrides):
        recipe = recipe_of(data, *overrides, again=STAGES["sft"] | {"kind": "sft", "from": start})
        return " ".join(make_plan(recipe, trained).stages[0].notices)

    assert f"`branch: {named}`" in notices()
    assert not notices("seed=1")


@pytest.mark.parametrize(
    ("changes", "replays"),
    [({}, True), ({"max_length": 64}, True), ({"max_length": 32}, False), ({"model": {"context": 128}}, False)],
)
def test_a_corpus_is_replayed_only_at_the_same_length(changes, replays, data, trained):
    recipe = recipe_of(data, pretrain={"from": "small/pretrain", "corpus": "small/tokenize"} | changes)
    assert bool(make_plan(recipe, trained).stages[0].notices) == replays
