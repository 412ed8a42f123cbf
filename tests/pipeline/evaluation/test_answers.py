"""The evaluation of answers to questions."""

import json
from itertools import combinations

import pytest

from pipeline.core.errors import UsageError
from pipeline.evaluation import answers
from pipeline.evaluation.answers import verdict
from tests.support.command import here_json
from tests.support.small import write_rows


def test_the_shares_of_answers_add_up(data, store, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"question": "How many?", "answer": f"#### {n}"} for n in range(5)])
    for model in ("small/pretrain", "small/ppo"):
        metrics = here_json("eval", model, "--answers", path, "--max-tokens", 4, store=store)
        assert sum(metrics[f"answers.{name}"] for name in ("right", "wrong", "declined")) == pytest.approx(1)


def test_pass_at_k_is_that_of_the_samples_which_the_output_holds(store, tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "verdict", lambda text, answer, _: "right" if answer in text else "wrong")
    path = write_rows(tmp_path / "a.jsonl", [{"question": f"Which {each}?", "answer": each} for each in "aeiouy"])
    command = ("eval", "small/sft", "--answers", path, "--samples", 4, "--max-tokens", 16)
    metrics = here_json(*command, store=store)
    assert here_json(*command, "--output", tmp_path / "out.jsonl", store=store) == metrics
    samples = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    right = [[each["verdict"] == "right" for each in samples[start : start + 4]] for start in range(0, 24, 4)]
    for k in (1, 2, 4):
        passes = [any(chosen) for question in right for chosen in combinations(question, k)]
        assert metrics[f"answers.pass@{k}"] == pytest.approx(sum(passes) / len(passes))
    assert 0 < metrics["answers.pass@1"] < metrics["answers.pass@4"]
    with pytest.raises(UsageError, match="would overwrite"):
        here_json(*command, "--output", path, store=store)


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("The fox lives in the Forest.", "forest", "right"),
        ("The fox lives in the rainforest.", "forest", "wrong"),
        ("Forest, cave or barn.", "forest", "wrong"),
        ("3 and 4 make 1,200.00", "Add them.\n#### 1200", "right"),
        ("1200 less 3", "#### 1,200", "wrong"),
        ("It is -5.", "5", "wrong"),
        ("He owes -$1,000.", "-1000", "right"),
        ("It costs 1000", "$1,000", "right"),
        ("About 3/5", "5", "wrong"),
        ("About 3/5", "0.6", "right"),
        ("It is 7, but I am not sure.", "7", "right"),
        ("I don't know.", "forest", "declined"),
        (" ", "7", "declined"),
        ("<think>Perhaps the forest", "forest", "wrong"),
        ("<think>I am not sure.</think>The cave.", "forest", "wrong"),
    ],
)
def test_an_answer_is_right_wrong_or_declined(reply, answer, expected):
    assert verdict(reply, answer) == expected
