"""`baton export` to a mock of the Hub."""

import pytest

from pipeline.core.errors import BatonError, UsageError
from tests.support import servers
from tests.support.command import here, here_json
from tests.support.small import snapshot


@pytest.fixture
def hub(monkeypatch):
    with servers.serving(servers.ModelHub, {}, private=None) as server:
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
