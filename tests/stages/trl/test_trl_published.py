"""A published model comes out of a TRL stage as it went in."""

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from pipeline.store.folders import read_json
from tests.stages.test_published import adapter_for, fp8_model, image_text_model
from tests.support.small import recipe_of, run_here, snapshot, write_rows
from tests.support.stock import turns
from tests.support.tuning import Tuning, assert_same_logits, load

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("lora", [None, {"rank": 2}])]


def tuned(tuning, lora):
    """The artifact's folder, after a step that changes nothing."""
    data = write_rows(tuning.folder / "chats.jsonl", [{"messages": turns("where?", "in the forest")}] * 2)
    args = {"max_steps": 1, "learning_rate": 1e-9, "per_device_train_batch_size": 2}
    stage = {"kind": "trl", "trainer": "SFTTrainer", "from": "./source", "data": data.name, "args": args, "lora": lora}
    run_here(recipe_of(tuning.folder, tuned=stage), tuning.store)
    return snapshot(tuning.store, "tuned").folder


def test_fp8_weights_are_dequantised(tmp_path, lora):
    tuning = Tuning(tmp_path)
    dequantised = fp8_model(tuning.source)
    folder = tuned(tuning, lora)
    assert "quantization_config" not in read_json(folder / "config.json")
    assert read_json(folder / "config.json")["use_cache"]
    assert_same_logits(load(folder), dequantised)


def test_a_sources_adapter_is_merged(tmp_path, lora):
    tuning = Tuning(tmp_path)
    adapted = adapter_for(tuning.source, tuning.source)
    assert_same_logits(load(tuned(tuning, lora)), adapted)


def test_an_image_text_model_stays_whole(tmp_path, lora):
    tuning = Tuning(tmp_path)
    image_text_model(tuning.source)
    folder = tuned(tuning, lora)
    assert load_file(folder / "model.safetensors").keys() == load_file(tuning.source / "model.safetensors").keys()
    assert (folder / "preprocessor_config.json").exists()
    assert_same_logits(load(folder, AutoModelForImageTextToText), load(tuning.source, AutoModelForImageTextToText))
