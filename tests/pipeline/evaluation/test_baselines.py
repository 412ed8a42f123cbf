"""A stage's evaluations beside its starting model's."""

import numpy as np
import pytest

import baton
from jobs.plan.plan import make_plan
from pipeline.core.errors import GateFailed, UsageError
from pipeline.evaluation.comparisons import changes
from pipeline.io.paths import remove
from pipeline.store.results import EvalResult
from tests.support.command import here, here_json
from tests.support.small import recipe_of, run_here, small_recipe, snapshot, write_rows
from tests.support.stock import stock_model, stock_tokenizer


def result(values, weights, **dropped):
    metrics, by_example = {"m": sum(values) / sum(weights)}, {"m": (list(values), list(weights))}
    return EvalResult(metrics=metrics, by_example=by_example, account={"dropped": dropped})


def test_the_interval_is_that_of_a_paired_t_test_unless_the_examples_differ():
    before, after, ones = [10, 20, 30, 40, 50], [11, 22, 33, 44, 55], [1] * 5
    paired = changes(result(before, ones), result(after, ones))["m"]
    assert (paired.start, paired.change, paired.high - 3) == pytest.approx((30, 3, 2.776 * 0.5**0.5), rel=1e-3)
    assert changes(result(before, ones), result(after, ones, long=1))["m"].low < -20
    assert changes(result([1], [1]), result([2], [1]))["m"].low is None


def test_the_interval_of_a_weighted_mean_covers_the_truth_19_times_in_20():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        tokens, hardness = rng.integers(1, 100, 60), rng.normal(3, 1, 60)
        before, after = (result(tokens * (hardness + rng.normal(shift, 0.2, 60)), tokens) for shift in (0, -0.1))
        covered += (change := changes(before, after)["m"]).low < -0.1 < change.high
    assert 930 <= covered <= 965


def test_a_stage_is_compared_with_its_start_and_a_gate_can_ask_for_no_worse(data, store):
    def run(*overrides):
        evaluate = "evaluate={text: valid-text.jsonl, chat: sft.jsonl, limit: 30}"
        return run_here(small_recipe(data, evaluate, *overrides).until("sft"), store).stages

    stages = run("stages.sft.require=[chat.loss no worse than the start, chat.loss < start.chat.loss]")
    text, chat = (stages["sft"].baseline[name] for name in ("text.bits_per_byte", "chat.loss"))
    assert text.start == stages["pretrain"].metrics["text.bits_per_byte"]
    assert (
        chat.start
        == here_json("eval", "small/pretrain", "--chat", data / "sft.jsonl", "--limit", 30, store=store)["chat.loss"]
    )
    assert chat.low < chat.change == stages["sft"].metrics["chat.loss"] - chat.start < chat.high < 0
    assert not stages["pretrain"].baseline
    assert "better" in here("status", store=store).stdout
    with pytest.raises(GateFailed, match=r"within noise of it\. The change is \+"):
        run(
            "stages.sft.lr=0.3",
            "stages.sft.stop_on_divergence=false",
            "stages.sft.require=text.bits_per_byte no worse than start",
        )


def test_a_baseline_is_not_among_the_starting_models_own_metrics(data, store):
    assert run_here(small_recipe(data, "stages.sft.evaluate.chat=sft.jsonl").until("sft"), store).stages["sft"].baseline
    assert "chat.loss" not in baton.open_artifact("small/pretrain", store=store.root).metrics


def test_a_missing_baseline_makes_a_cached_stage_run_only_for_a_gate(data, store):
    evaluate, gate = "evaluate.chat=sft.jsonl", "stages.sft.require=chat.loss no worse than the start"
    run_here(small_recipe(data, evaluate).until("sft"), store)
    remove(store.root / "results" / snapshot(store, "pretrain").manifest.digest[:32])
    actions = [make_plan(small_recipe(data, evaluate, *more), store).stages[2].action for more in ([], [gate])]
    assert actions == ["skip", "evaluate"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.pretrain.require=text.bits_per_byte no worse than the start", "is not measured on a model"),
        ("stages.reward.require=rankings.accuracy > start.rankings.accuracy", "reports `start.rankings.accuracy`"),
        ("stages.ppo.require=prompts.length no worse than the start", "no better direction"),
    ],
)
def test_a_gate_on_a_baseline_that_cannot_exist_is_refused(data, override, message):
    with pytest.raises(UsageError, match=message):
        small_recipe(data, "evaluate={text: corpus.jsonl, rankings: rankings.jsonl, prompts: prompts.jsonl}", override)


def test_a_published_base_model_is_the_baseline_in_the_format_that_the_policy_has(store, tmp_path):
    stock_model(tmp_path / "base", tokenizer=stock_tokenizer(template=None))
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": "the fox " * n, "answer": "x"} for n in range(1, 9)])
    (tmp_path / "rule.py").write_text("def score(prompt, reply):\n    return len(reply)\n")
    stage = {
        "from": "base",
        "data": "prompts.jsonl",
        "reward": "rule.py:score",
        "steps": 1,
        "lr": 1e-12,
        "max_new_tokens": 4,
    }
    stage["evaluate"] = {"prompts": "prompts.jsonl", "answers": "prompts.jsonl", "max_new_tokens": 4}
    baseline = run_here(recipe_of(tmp_path, grpo=stage), store).stages["grpo"].baseline
    assert (baseline["prompts.reward"].change, baseline["prompts.reward"].high) == (0, 0)
    assert "prompts.kl" not in baseline
    replies = [EvalResult.read(path).replies for path in store.root.glob("results/*/answers-*")]
    assert replies[0] == replies[1]
