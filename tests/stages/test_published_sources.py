"""What a stage and its export take from a published model besides its weights."""

import shutil

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

from pipeline.models.spec import ModelSpec
from pipeline.store import Store
from pipeline.store.inputs import find_input
from tests.stages.test_published import adapter_for, fp8_model
from tests.support.stock import stock_model, stock_tokenizer
from tests.support.tuning import Tuning, edit_json


def test_untrained_turn_tokens_are_found_in_a_quantised_model(tmp_path):
    fp8_model(tmp_path)
    end_of_turn = stock_tokenizer().eos_token_id
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][end_of_turn] = 0
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert ModelSpec(tmp_path, "chat").untrained_turn_tokens() == (end_of_turn,)


def test_a_hub_adapter_keeps_the_base_that_it_was_first_used_with(tmp_path, monkeypatch):
    def snapshot_download(name, revision, **patterns):
        return tmp_path / name / (revision or latest[name])

    latest = {"example/adapter": "a1", "example/base": "b1"}
    adapter_for(tmp_path / "example/base/b1", tmp_path / "example/adapter/a1")
    edit_json(tmp_path / "example/adapter/a1/adapter_config.json", base_model_name_or_path="example/base")
    shutil.copytree(tmp_path / "example/base/b1", tmp_path / "example/base/b2")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    store = Store(tmp_path / "store")

    for revision in ("b1", "b2"):
        latest["example/base"] = revision
        folder = find_input("example/adapter", store, pin=True).folder()
        assert (folder / "model.safetensors").resolve().parent.name == "b1"


@pytest.mark.parametrize("has_licence", [True, False])
def test_an_export_has_its_sources_licence_or_says_that_it_found_none(tmp_path, has_licence):
    tuning = Tuning(tmp_path)
    stock_model(tuning.source)
    if has_licence:
        (tuning.source / "LICENSE.txt").write_text("Keep this notice.")
    export = tuning.export()
    assert (export / "LICENSE.txt").exists() == has_licence
    assert ("No licence file" in (export / "README.md").read_text()) != has_licence
