"""`baton export` to a mock of the Hub."""

import pytest

from pipeline.core.errors import BatonError, UsageError
from tests.support import servers
from tests.support.command import here, here_json
from tests.support.small import snapshot


@pytest.fixture
def hub(monkeypatch):
    with servers.serving(servers.ModelHub, {}, private=None, commits=[], refused=[]) as server:
        for name, value in {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("HF_TOKEN", "a-token")
        yield server


def test_a_model_and_its_card_go_to_a_private_repository_and_replace_earlier_weights(hub, trained):
    hub.files |= {"model-00001-of-00002.safetensors": b"old", "notes.txt": b"mine"}
    assert here_json("export", "small/sft", "hf://owner/name", store=trained)["path"] == f"{hub.url}/owner/name"
    assert hub.private
    assert hub.files["model.safetensors"] == snapshot(trained, "sft").path("model.safetensors").read_bytes()
    assert b" lr: 0.0005\n" in hub.files["README.md"]
    assert {"notes.txt", "model-00001-of-00002.safetensors"} & hub.files.keys() == {"notes.txt"}


def test_nothing_becomes_public_unasked_and_a_refusal_is_explained(hub, trained, monkeypatch):
    hub.private = False
    with pytest.raises(UsageError, match="is public"):
        here("export", "small/sft", "hf://owner/name", store=trained)
    with pytest.raises(UsageError, match="hf://OWNER/NAME"):
        here("export", "small/sft", "hf://name", store=trained)
    assert not hub.files
    here("export", "small/sft", "hf://owner/name", "--public", store=trained)
    assert "config.json" in hub.files
    monkeypatch.setenv("HF_TOKEN", "another")
    with pytest.raises(BatonError, match="needs a token"):
        here("export", "small/sft", "hf://owner/name", store=trained)


def test_only_files_that_would_be_taken_for_the_new_models_are_deleted(hub, trained):
    kept = {
        "v1/model.safetensors",
        "v1/model.safetensors.index.json",
        "v1/adapter/adapter_config.json",
        "model-v1/model.safetensors",
        "adapter/v1/adapter_model.safetensors",
        "additional_chat_templates/v1/tool_use.jinja",
        "training_args.bin",
    }
    replaced = {
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "adapter_config.json",
        "adapter_model.safetensors",
        "adapter/adapter_config.json",
        "adapter/adapter_model.safetensors",
        "additional_chat_templates/tool_use.jinja",
    }
    hub.files |= dict.fromkeys(kept | replaced, b"old")
    here("export", "small/sft", "hf://owner/name", store=trained)
    assert {name for name, content in hub.files.items() if content == b"old"} == kept


def test_a_tokenizer_deletes_no_weights(hub, trained):
    hub.files["model.safetensors"] = b"old"
    here("export", "small/tokenize", "hf://owner/name", store=trained)
    assert {"model.safetensors", "tokenizer.json"} <= hub.files.keys()


def test_a_large_upload_deletes_last_and_changes_nothing_if_it_fails(hub, trained, monkeypatch):
    def export_many_files(name, snapshot, store, target, precision, recipe):
        for index in range(600):
            (target / f"model-{index:05d}.safetensors").write_bytes(b"new")

    monkeypatch.setattr("pipeline.models.upload.export_model", export_many_files)
    # With Xet, the client's `upload_folder` would split this many files into several commits.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    before = {"model.safetensors": b"old", "model-00000.safetensors": b"old"}
    hub.files |= before
    hub.refused.append("model-00599.safetensors")
    with pytest.raises(BatonError, match="Cannot upload"):
        here("export", "small/sft", "hf://owner/name", store=trained)
    assert hub.files == before

    hub.refused.clear()
    here("export", "small/sft", "hf://owner/name", store=trained)
    [operations] = hub.commits
    assert operations[-1] == ("deletedFile", "model.safetensors")
    assert list(hub.files.values()) == [b"new"] * 600
