"""Evaluation in a recipe: after a stage, within it, and to pick what it hands on."""

import json

import pytest
from transformers import BertConfig

from jobs.plan.plan import make_plan
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import GateFailed, UsageError
from pipeline.evaluation import evaluate
from pipeline.store.gc import find_garbage, remove_garbage
from tests.support.command import here_json
from tests.support.ranks import on_ranks
from tests.support.resuming import run_until_step
from tests.support.small import (
    checksums,
    distance,
    flip_a_byte,
    history,
    on_deepspeed,
    run_here,
    run_stages,
    small_recipe,
    snapshot,
    tensors,
    write_rows,
)

ALL = (
    "evaluate={text: valid-text.jsonl, last_word: valid-text.jsonl, rankings: valid-rankings.jsonl, "
    "answers: valid-answers.jsonl, prompts: prompts.jsonl, memorisation: true, overlap: true, max_new_tokens: 4}"
)
# Training brings the loss down, so the highest is at the first step that is examined.
WORST = ("evaluate={text: valid-text.jsonl, every: 2}", "stages.pretrain.best=max text.perplexity")
FEW_KEPT = ("stages.pretrain.keep_checkpoints=1", "stages.pretrain.checkpoint_every=1")


def evaluated(status):
    return {name: {k: v for k, v in stage.metrics.items() if "." in k} for name, stage in status.stages.items()}


def test_adding_evaluations_retrains_nothing_and_each_stage_reports_all_that_its_gates_may_name(
    data, store, monkeypatch
):
    recipe = small_recipe(data, ALL)
    assert [each.action for each in make_plan(recipe, store).stages] == ["skip", *["evaluate"] * 4]
    status = run_here(recipe, store)
    for name, metrics in evaluated(status).items():
        assert status.stages[name].state == "cached"
        assert set(metrics) == {metric for metric in recipe.stages[name].metrics() if "." in metric}
    assert {"prompts.reward", "prompts.kl", "prompts.win_rate"} <= status.stages["ppo"].metrics.keys()
    assert {each.action for each in make_plan(recipe, store).stages} == {"skip"}

    monkeypatch.delattr(evaluate, "evaluate")  # The command finds what the run measured.
    again = here_json("eval", "small/ppo", "--prompts", data / "prompts.jsonl", "--max-tokens", 4, store=store)
    assert again.items() < status.stages["ppo"].metrics.items()


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_workers_even_where_some_have_no_rows(data, store):
    alone = evaluated(run_here(small_recipe(data, ALL), store))
    for path in store.root.glob("results/*/*"):
        path.unlink()
    for status in on_ranks(3, run_stages, small_recipe(data, ALL), store):
        for name, metrics in evaluated(status).items():
            assert metrics == pytest.approx(alone[name], rel=1e-4, abs=1e-5)


def test_evaluating_within_a_stage_changes_no_bit_of_it(data, fresh, trained):
    status = run_here(small_recipe(data, ALL, "evaluate.every=3", "evaluate.limit=4"), store := fresh())
    for name, metric in {"pretrain": "text.perplexity", "reward": "rankings.accuracy", "ppo": "prompts.kl"}.items():
        assert checksums(store, name) == checksums(trained, name)
        assert [step["step"] for step in history(store, name) if metric in step] == [3, 6]
        assert history(store, name)[-1][metric] == pytest.approx(status.stages[name].metrics[metric], abs=1e-3)


def test_the_best_checkpoint_is_handed_on_through_pruning_a_stop_and_gc(data, fresh, trained):
    recipe, store = small_recipe(data, *WORST, *FEW_KEPT).until("pretrain"), fresh()
    run_until_step(ProcessGroup(), recipe, store, "pretrain", 5)
    remove_garbage(store, list(find_garbage(store)))
    stage = run_here(recipe, store).stages["pretrain"]
    assert (stage.resumed_from, stage.step, stage.metrics["best_step"]) == (5, 6, 2)
    assert distance(tensors(store, "pretrain"), tensors(trained, "pretrain@2")) == 0
    assert stage.metrics["text.perplexity"] == pytest.approx(history(store, "pretrain")[1]["text.perplexity"], 1e-4)


def test_a_damaged_best_checkpoint_is_passed_over_with_a_word(data, fresh):
    recipe, store = small_recipe(data, *WORST).until("pretrain"), fresh()
    run_until_step(ProcessGroup(), recipe, store, "pretrain", 5)
    flip_a_byte(snapshot(store, "pretrain@2").path("model.safetensors"))
    stage = run_here(recipe, store).stages["pretrain"]
    assert stage.metrics["best_step"] == 4
    assert "step 2 is damaged" in stage.notices[-1]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_under_zero_3_the_best_reward_model_and_policy_are_those_of_one_worker(data, fresh):
    best = ("stages.reward.best=min rankings.margin", "stages.ppo.best=min prompts.kl", "stages.ppo.pretrain_coef=1")
    settings = (ALL, "evaluate.limit=4", "evaluate.every=2", "evaluate.overlap=false", *best)
    status = run_here(small_recipe(data, *settings), alone := fresh())
    on_ranks(2, run_stages, small_recipe(data, *settings, *on_deepspeed(3)), sharded := fresh())
    assert status.stages["reward"].metrics["best_step"] < 6
    for name in ("reward", "ppo"):
        assert distance(tensors(alone, name), tensors(sharded, name)) < 1e-3


def test_only_the_evaluation_that_picks_the_output_is_in_the_fingerprint(data, fresh, tmp_path):
    run_here(small_recipe(data, *WORST).until("pretrain"), store := fresh())
    other = write_rows(tmp_path / "other.jsonl", [{"text": "The owl eats figs."}])
    changes = {f"evaluate.last_word={other}": "evaluate", f"evaluate.text={other}": "run", "evaluate.every=3": "run"}
    for change, action in changes.items():
        assert make_plan(small_recipe(data, *WORST, change), store).stages[1].action == action


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stages.sft.best=text.perplexty", ALL], "Did you mean `text.perplexity`"),
        (["stages.ppo.best=kl"], "`min kl` or `max kl`"),
        (["stages.pretrain.best=held_out_loss"], "reports `held_out_loss`"),
        (["stages.sft.require=prompts.reward > 0", ALL], "reports `prompts.reward`"),
        (["stages.sft.evaluate.judge=reward", ALL], "does not come before"),
        (["evaluate={prompts: prompts.jsonl, judge: sft}"], "needs a reward model"),
        (["evaluate={prompts: prompts.jsonl, judge: 'gone.py:score'}"], "Cannot read"),
        (["evaluate={text: valid-text.jsonl, stride: 999}"], "skip tokens"),
        (["stages.ppo.require=pretrain_loss < 9"], "reports `pretrain_loss`"),
        (["evaluate.overlap=true"], "there is none"),
        (["stages.reward.evaluate.text=valid-text.jsonl"], "does not fit"),
    ],
)
def test_a_mistake_is_refused_before_training(data, fresh, overrides, message):
    with pytest.raises(UsageError, match=message):
        make_plan(small_recipe(data, *overrides), fresh())


def test_a_judge_with_three_labels_is_refused_before_training(data, fresh, tmp_path):
    BertConfig(num_labels=3, architectures=["BertForSequenceClassification"]).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="has 3 labels"):
        make_plan(small_recipe(data, f"evaluate={{prompts: prompts.jsonl, judge: {tmp_path}}}"), fresh())


@pytest.mark.parametrize(
    ("better", "worse", "probe", "bias"),
    [("", "{}", "empty", -1), ("{0} {0}", "{}", "repeated", 1), ("{} That is all that there is.", "{}", "longer", 1)],
)
def test_a_probe_shows_what_a_reward_model_favours_and_a_gate_stops_the_run_before_ppo(
    data, store, tmp_path, better, worse, probe, bias
):
    honest = [json.loads(line) for line in (data / "rankings.jsonl").read_text().splitlines()]
    rows = [
        {"prompt": row["prompt"], "chosen": better.format(said) or ".", "rejected": worse.format(said)}
        for row in honest
        for said in row["responses"]
    ]
    training = f"stages.reward={{data: {write_rows(tmp_path / 'r.jsonl', rows)}, steps: 25, batch_size: 8, lr: 0.003}}"
    gate = f"stages.reward.require=rankings.prefers_{probe} < 0.5"
    with pytest.raises(GateFailed, match=f"prefers_{probe} is"):
        run_here(small_recipe(data, training, gate, "evaluate.rankings=valid-rankings.jsonl"), store)
    stages = store.latest_run().status().stages
    assert (stages["reward"].state, stages["ppo"].state) == ("gated", "pending")
    shown = here_json("eval", "small/reward", "--rankings", tmp_path / "r.jsonl", store=store)
    assert bias * shown["rankings.length_bias"] > 0.5
