import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from pipeline.evaluation.answers import verdict
from pipeline.evaluation.catalogue import evaluations_for
from pipeline.evaluation.evaluate import evaluate
from pipeline.evaluation.subject import Subject
from pipeline.models.loading import Blueprint
from pipeline.recipe.sources import Evaluate
from pipeline.world import World
from tests.support.ranks import on_ranks
from tests.support.small import snapshot, write_rows
from tests.support.stock import turns


def measured(world, artifact, **wanted):
    [evaluation] = evaluations_for(artifact.manifest.product, Evaluate(**wanted))
    return evaluate(evaluation, Subject(Blueprint(artifact.folder, artifact.manifest.product), world)).metrics


def test_bits_per_byte_scores_every_token_once(trained, tmp_path):
    artifact, texts = snapshot(trained, "pretrain"), ["The fox eats figs. " * 30, "naïve café"]
    tokenizer, model = (
        AutoTokenizer.from_pretrained(artifact.folder),
        AutoModelForCausalLM.from_pretrained(artifact.folder),
    )
    nats = tokens = 0
    for text in texts:
        ids = torch.tensor([tokenizer.eos_token_id, *tokenizer.encode(text)])
        tokens += len(ids) - 1
        for inputs, targets in zip(ids[:-1].split(64), ids[1:].split(64), strict=True):
            nats += torch.nn.functional.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum").item()
    metrics = measured(World(), artifact, text=str(write_rows(tmp_path / "t.jsonl", [{"text": t} for t in texts])))
    assert metrics["text.bits_per_byte"] == pytest.approx(nats / math.log(2) / (570 + 12), rel=1e-5)
    assert metrics["text.perplexity"] == pytest.approx(math.exp(nats / tokens), rel=1e-4)


def test_accuracy_is_over_all_pairs_with_a_preference(data, trained):
    artifact, agreed = snapshot(trained, "reward"), []
    tokenizer = AutoTokenizer.from_pretrained(artifact.folder)
    model = AutoModelForSequenceClassification.from_pretrained(artifact.folder)
    for row in map(json.loads, (data / "valid-rankings.jsonl").open()):
        conversations = [turns(row["prompt"], response) for response in row["responses"]]
        a, b, c = model(**tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")).logits
        agreed += [bool(a > b), bool(a > c), bool(b > c)]
    metrics = measured(World(), artifact, rankings=str(data / "valid-rankings.jsonl"))
    assert metrics["rankings.accuracy"] == pytest.approx(sum(agreed) / len(agreed))


def text_metrics(world, artifact, path):
    return measured(world, artifact, text=path)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2, 11])
def test_ranks_with_unequal_or_no_rows_count_each_once(trained, tmp_path, rows):
    path = str(write_rows(tmp_path / "t.jsonl", [{"text": "The owl " * (row + 1)} for row in range(rows)]))
    alone = text_metrics(World(), snapshot(trained, "sft"), path)
    assert on_ranks(3, text_metrics, snapshot(trained, "sft"), path) == [pytest.approx(alone, rel=1e-5)] * 3


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("The fox lives in the Forest.", "forest", "right"),
        ("The fox lives in the rainforest.", "forest", "wrong"),
        ("Forest, cave or barn.", "forest", "wrong"),
        ("3 and 4 make 1,200.00", "Add them.\n#### 1200", "right"),
        ("1200 less 3", "#### 1,200", "wrong"),
        ("It is -5.", "5", "wrong"),
        ("I don't know.", "forest", "declined"),
        (" ", "7", "declined"),
    ],
)
def test_an_answer_is_right_wrong_or_declined(reply, answer, expected):
    assert verdict(reply, answer) == expected
