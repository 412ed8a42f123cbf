"""What PPO and GRPO share: shaping the reward, warnings, kept rollouts, and exact resume with every option."""

from itertools import groupby
from statistics import fmean, pstdev

import pytest

from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.rl import on_policy
from pipeline.store import Store
from pipeline.store.rollouts import KeptRollout, keep, kept_steps, read_step
from pipeline.training.engine import Engine
from tests.support.command import here, here_json
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.rl import rl_recipes
from tests.support.scripted import ScriptedGenerator
from tests.support.small import copy_of, history, run_here, snapshot, tensors
from tests.support.stock import stock_model, stock_tokenizer

RULES = """
def zero(prompt, completion):
    return 0

def long(prompt, completion):
    return len(completion)

def rarely(prompt, completion):
    return len(completion) if "What" in prompt else 0

def odd(prompt, completion):
    return -len(completion) if len(completion) % 2 else None

def never(prompt, completion):
    return None
"""


@pytest.fixture
def recipe(data, tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    defaults = {"data": str(data / "prompts.jsonl"), "reward": "small/reward", "steps": 3, "max_new_tokens": 6}
    return rl_recipes(tmp_path, batch_size=8, grpo={"batch_size": 2, "group_size": 4}, **defaults)


@pytest.mark.parametrize("kind", ["ppo", "grpo"])
def test_a_reward_that_is_always_the_same_or_never_given_is_warned_of(kind, recipe, store):
    notices = run_here(recipe(kind, reward=["rules.py:zero", "rules.py:never"]), store).stages["rl"].notices
    assert any("every group was tied in steps 1 to 3" in notice for notice in notices)
    assert any("`never` gave no score" in notice for notice in notices)
    assert {(step["tied_groups"], step["reward_std"]) for step in history(store, "rl")} == {(1, 0)}


@pytest.mark.parametrize("kind", ["ppo", "grpo"])
@pytest.mark.parametrize("unfinished", ["last", "mask"])
def test_a_completion_never_gains_by_failing_to_finish(kind, unfinished, recipe, store, rollouts):
    keys = {"batch_size": 1, "group_size": 32} if kind == "grpo" else {"batch_size": 32}
    keys |= {"reward": "rules.py:long", "max_new_tokens": 30, "steps": 1, "unfinished": unfinished}
    run_here(recipe(kind, **keys), store)
    [rollout] = rollouts
    finished = rollout.trained.new_tensor([episode.trajectory.finished for episode in rollout.episodes])
    assert 1 < finished.sum() < 32
    assert not max(rollout.episodes, key=lambda episode: episode.score).trajectory.finished
    if unfinished == "last":
        assert rollout.scores[~finished].max() < rollout.scores[finished].min()
    else:
        assert rollout.trained.tolist() == finished.tolist()


def test_a_truncated_completion_that_has_no_score_is_still_ranked_last(recipe, store, rollouts):
    keys = {"batch_size": 1, "group_size": 64, "max_new_tokens": 30, "steps": 1}
    run_here(recipe("grpo", reward="rules.py:odd", **keys), store)
    [rollout] = rollouts
    scored = rollout.trained.new_tensor([episode.is_scored for episode in rollout.episodes])
    truncated = ~rollout.trained.new_tensor([episode.trajectory.finished for episode in rollout.episodes])
    assert (truncated & ~scored).any()
    assert rollout.trained[truncated].all()
    assert rollout.scores[truncated].max() < rollout.scores[scored & ~truncated].min()


@pytest.mark.parametrize(
    ("keys", "held"),
    [({}, True), ({"hold_length": False}, False), ({"reward": "rules.py:long"}, False)],
)
def test_the_length_is_held_only_with_a_learned_reward(keys, held, recipe, store):
    run_here(recipe("grpo", steps=1, **keys), store)
    assert ("length" in snapshot(store, "rl@1").manifest.details.task) == held


def test_a_model_with_no_chat_template_can_end_early_too_so_its_length_is_held(recipe, store, tmp_path):
    stock_model(tmp_path / "base", tokenizer=stock_tokenizer(None))
    run_here(recipe("ppo", steps=1, **{"from": str(tmp_path / "base")}), store)
    assert "length" in snapshot(store, "rl@1").manifest.details.task


@pytest.mark.parametrize(
    ("keys", "embeddings", "rest"),
    [
        ({}, 2e-4 * 30**0.5, 2e-4 / 30**0.5),
        ({"lr": 3e-4}, 90e-4, 3e-4),
        ({"embedding_lr_factor": 1}, 2e-4, 2e-4),
        ({"reward": "rules.py:long"}, 2e-4, 2e-4),
    ],
)
def test_the_embeddings_learn_faster_only_against_a_reward_model(keys, embeddings, rest, recipe, store):
    run_here(recipe("grpo", steps=1, warmup_steps=0, decay=0, **keys), store)
    before, after = tensors(store, "sft"), tensors(store, "rl")
    # Adam's first update moves every weight that has a gradient by the learning rate.
    moved = {name: float((after[name] - before[name]).abs().max()) for name in before}
    assert moved.pop("model.embed_tokens.weight") == pytest.approx(embeddings, rel=0.01)
    assert max(moved.values()) == pytest.approx(rest, rel=0.01)


def test_in_bf16_a_new_adapter_starts_at_no_kl_and_the_samplers_mismatch_is_logged_apart(recipe, store, monkeypatch):
    mismatched = ScriptedGenerator(lambda request: [7, 8 + request.key[-1]])  # Its log-probabilities are all -1.
    monkeypatch.setattr(on_policy, "local_generator", lambda *_, **__: mismatched)
    run_here(recipe("grpo", "resources.precision=bf16", lora={"rank": 2}, steps=1), store)
    [first] = history(store, "rl")
    assert first["kl"] == pytest.approx(0, abs=1e-6)
    assert first["ratio_gap"] > 0.5
    assert first["clip_fraction"] == 0


@pytest.mark.parametrize("kind", ["ppo", "grpo"])
def test_with_no_kl_penalty_no_reference_is_loaded(kind, recipe, store, monkeypatch):
    monkeypatch.setattr(Engine, "load_frozen", lambda *_: pytest.fail("loaded"))
    assert run_here(recipe(kind, reward="rules.py:long", kl_coef=0, steps=1), store).stages["rl"].state == "done"


def test_tied_groups_are_resampled(recipe, store, rollouts):
    def untied(**keys):
        rollouts.clear()
        run_here(recipe("grpo", reward="rules.py:rarely", batch_size=4, **keys), store)
        assert {len(rollout.episodes) for rollout in rollouts} == {16}
        return sum(episode.score > 0 for rollout in rollouts for episode in rollout.episodes)

    assert untied() < untied(resample_tied=True)


@pytest.mark.parametrize("kind", ["ppo", "grpo"])
def test_trainings_micro_batch_changes_neither_the_decode_batch_nor_the_samples(
    kind, recipe, store, rollouts, tmp_path
):
    keys = {"steps": 1, "batch_size": 24 if kind == "ppo" else 6}
    other = copy_of(store, tmp_path / "other")
    run_here(recipe(kind, **keys), store)
    run_here(recipe(kind, "resources.micro_batch=1", **keys), other)
    usual, small = (history(each, "rl", padding=True)[0]["decode_batch"] for each in (store, other))
    assert small == usual > 12
    usual, small = ([episode.trajectory.sampled_ids for episode in rollout.episodes] for rollout in rollouts)
    assert small == usual


def test_a_resume_keeps_the_kv_cache_that_the_generator_had_settled_on(recipe, store, monkeypatch):
    generators = []

    def measuring(model, stop_ids, **_):
        generators.append(ScriptedGenerator(lambda request: [7, *stop_ids[:1]], stop_ids))
        generators[-1].max_kv_bytes = 1000 * len(generators)
        return generators[-1]

    monkeypatch.setattr(on_policy, "local_generator", measuring)
    run_until_step(ProcessGroup(), recipe("grpo"), store, "rl", 1)
    run_here(recipe("grpo"), store)
    assert [generator.max_kv_bytes for generator in generators] == [1000, 1000]


def test_the_kept_rollouts_can_be_read_during_a_run_and_are_no_part_of_the_artifact(recipe, store):
    weighted = recipe("grpo", reward={"rules.py:long": 2, "small/reward": 1, "builtin:think_format": 5})
    run_until_step(ProcessGroup(), weighted, store, "rl", 2)
    assert {row["step"] for row in here_json("rollouts", "small/rl", store=store)} == {1, 2}
    run_here(weighted, store)

    rows, last = here_json("rollouts", "small/rl", "--step", 3, store=store), history(store, "rl")[-1]
    assert list(rows[0])[:7] == ["step", "prompt", "completion", "reward", "rewards", "advantage", "messages"]
    for row in rows:
        assert row["rewards"] == {"long": len(row["completion"]), "reward": row["rewards"]["reward"], "think_format": 0}
        assert row["reward"] == pytest.approx(2 * row["rewards"]["long"] + row["rewards"]["reward"])
    assert last["rewards.long"] == fmean(len(row["completion"]) for row in rows)
    groups = [[row["reward"] for row in group] for _, group in groupby(rows, lambda row: row["prompt"])]
    assert last["reward_std"] == pytest.approx(fmean(map(pstdev, groups)))
    assert rows[0]["prompt"] in here("rollouts", "small/rl:v1", store=store).stdout
    assert not any("rollouts" in name for name in snapshot(store, "rl").manifest.files)
    with pytest.raises(UsageError, match="nearest are those of step 3"):
        here("rollouts", "small/rl", "--step", 9, store=store)
    with pytest.raises(UsageError, match="has no rollouts"):
        here("rollouts", "small/sft", store=store)


def test_the_kept_rollouts_are_bounded(tmp_path):
    work = Store(tmp_path).work("0" * 64)
    for step in range(1, 252):
        text = "x" * 10**6 + " the end" if step == 251 else "x"
        keep(work, [KeptRollout.of(step, "p", text, 0, {}, 0)] * (99 if step > 248 else 1), 251)
    assert kept_steps(work) == [1, *range(3, 250, 3), 251]
    assert len(read_step(work, 249)) == 64
    assert read_step(work, 251)[0].completion.endswith("the end")
    assert max(path.stat().st_size for path in work.root.glob("rollouts/*")) < 300_000


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("grpo", {"advantage": "rloo", "kl_target": 0.01, "lr": 0.01, "max_new_tokens": 30}),
        ("grpo", {"loss": "dr_grpo", "unfinished": "mask", "max_new_tokens": 30, "kl_coef": 0}),
        ("grpo", {"resample_tied": True, "clip_high": 0.28, "reward": "rules.py:rarely", "hold_length": True}),
        ("grpo", {"loss": "gspo", "iterations": 2, "resources": {"precision": "bf16"}}),
        ("ppo", {"critic_warmup": 2, "reward": ["small/reward", "rules.py:long"], "max_new_tokens": 30}),
    ],
)
def test_every_option_resumes_to_the_same_bits(kind, keys, recipe, store, tmp_path):
    unbroken = copy_of(store, tmp_path / "unbroken")
    recipe = recipe(kind, steps=5, **keys)
    run_here(recipe, unbroken)
    for step in (1, 4):
        run_until_step(ProcessGroup(), recipe, store, "rl", step)
    assert run_here(recipe, store).stages["rl"].resumed_from == 4
    assert_same_bits(store, unbroken, ["rl"])
    assert here_json("rollouts", "small/rl", store=store) == here_json("rollouts", "small/rl", store=unbroken)


@pytest.mark.parametrize(
    ("kind", "idle", "others"),
    [
        (
            "grpo",
            {"clip_high": 0.28, "unfinished_penalty": 2, "embedding_lr_factor": 3, "stop_on_divergence": False},
            {"unfinished": "mask", "lora": {"rank": 2}},
        ),
        ("grpo", {}, {"loss": "gspo", "unfinished_penalty": 2}),
        (
            "ppo",
            {"value_clip": 1, "corpus": "small/tokenize"},
            {"ppo_epochs": 1, "mini_batches": 1, "pretrain_coef": 0},
        ),
    ],
)
def test_a_key_that_the_other_settings_leave_without_effect_is_warned_of(kind, idle, others, recipe, store):
    notices = run_here(recipe(kind, steps=1, **idle, **others), store).stages["rl"].notices
    assert {notice.split("`")[1] for notice in notices if "has no effect" in notice} == idle.keys()


def test_a_corpus_without_a_pretraining_loss_is_refused(recipe):
    with pytest.raises(UsageError, match="Set `pretrain_coef` too"):
        recipe("ppo", corpus="small/tokenize")
