"""A stage fails before it trains if the model has not gone in unchanged, or would not come out whole."""

import pytest
import torch

from pipeline.core.errors import BatonError
from pipeline.models.conversion import Publisher, StoredWeights
from pipeline.models.spec import ModelSpec
from pipeline.store import Store
from pipeline.training.learner import Learner
from tests.support.small import recipe_of, run_here, write_rows
from tests.support.stock import stock_model

BLOCKS = {
    "sft": {"kind": "sft", "data": "chats.jsonl"},
    "lora": {"kind": "sft", "data": "chats.jsonl", "lora": {"rank": 2}},
    "reward": {"kind": "reward", "data": "pairs.jsonl"},
}


@pytest.fixture
def train(tmp_path):
    stock_model(tmp_path / "source")
    write_rows(tmp_path / "chats.jsonl", [{"prompt": word, "completion": "in the forest"} for word in "ab"])
    write_rows(tmp_path / "pairs.jsonl", [{"prompt": word, "chosen": "the fox", "rejected": "it"} for word in "ab"])

    def run(name, *overrides):
        block = BLOCKS[name] | {"from": "./source", "steps": 1, "batch_size": 2}
        run_here(recipe_of(tmp_path, *overrides, tuned=block), Store(tmp_path / "store"))

    return run


@pytest.fixture
def no_updates(monkeypatch):
    monkeypatch.setattr(Learner, "update", lambda *_: pytest.fail("the stage has begun to train"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_faithful_model_trains(train, name, precision):
    train(name, f"resources.precision={precision}")


@pytest.mark.usefixtures("no_updates")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_built_model_that_computes_something_else_is_caught(train, monkeypatch, name, precision):
    def skipping_a_block(spec, *arguments, **options):
        model = build(spec, *arguments, **options)
        model.hf_model.base_model.layers[0].register_forward_hook(lambda _, inputs, output: inputs[0])
        return model

    build = ModelSpec.build
    monkeypatch.setattr(ModelSpec, "build", skipping_a_block)
    with pytest.raises(BatonError, match=r"llama model faithfully: its logits differ from plain transformers'"):
        train(name, f"resources.precision={precision}")


@pytest.mark.usefixtures("no_updates")
def test_a_tensor_that_is_read_wrongly_is_named(train, monkeypatch):
    def doubling_the_norm(stored, name):
        return 2 * read(stored, name) if name == "model.norm.weight" else read(stored, name)

    read = StoredWeights.read
    monkeypatch.setattr(StoredWeights, "read", doubling_the_norm)
    with pytest.raises(BatonError, match=r"loaded `model\.norm\.weight` with other values than its files have"):
        train("sft")


@pytest.mark.usefixtures("no_updates")
@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"model.norm.weight": None}, r"`model\.norm\.weight` would be missing"),
        ({"model.extra": torch.zeros(3)}, r"`model\.extra` would be unexpected"),
        ({"model.norm.weight": torch.zeros(3)}, r"`model\.norm\.weight` would be \[3\] and not \[32\]"),
    ],
    ids=["missing", "unexpected", "misshapen"],
)
def test_files_that_would_not_load_back_are_caught(train, monkeypatch, name, changes, fault):
    def faulty(publisher, tensors):
        changed = convert(publisher, tensors) | changes
        return {key: tensor for key, tensor in changed.items() if tensor is not None}

    convert = Publisher.convert
    monkeypatch.setattr(Publisher, "convert", faulty)
    with pytest.raises(BatonError, match=f"once it is saved, {fault}"):
        train(name)
