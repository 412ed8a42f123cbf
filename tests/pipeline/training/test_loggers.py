import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

from pipeline.core.distributed import ProcessGroup
from tests.support.resuming import run_until_step
from tests.support.small import history, run_here, small_recipe


def scalars(path, tag):
    """A record is its length, a checksum of that, the event, and a checksum of it."""
    content, found = path.read_bytes(), []
    while content:
        [length] = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        found += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return found


def test_tensorboard_has_each_step_once_after_a_resume_and_then_the_evaluation(data, fresh):
    recipe, store = small_recipe(data, "evaluate.text=valid-text.jsonl").until("pretrain"), fresh()
    run_until_step(ProcessGroup(), recipe, store, "pretrain", 3)
    metrics = run_here(recipe, store).stages["pretrain"].metrics
    [events] = store.root.glob("tensorboard/small/pretrain/*/*tfevents*")
    assert scalars(events, "loss") == [
        (step["step"], pytest.approx(step["loss"])) for step in history(store, "pretrain")
    ]
    assert scalars(events, "text/perplexity") == [(6, pytest.approx(metrics["text.perplexity"]))]


def test_a_tracker_that_fails_does_not_stop_the_training(data, fresh):
    ((store := fresh()).root / "tensorboard").write_text("in the way")
    stage = run_here(small_recipe(data).until("pretrain"), store).stages["pretrain"]
    assert stage.state == "done"
    assert "do not go to TensorBoard" in stage.notices[0]


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics_by_choice(data, fresh, monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    recipe = small_recipe(data, "logging={wandb: team/trial, tensorboard: false}").until("pretrain")
    try:
        stage = run_here(recipe, store := fresh()).stages["pretrain"]
    finally:
        wandb.teardown()
    assert stage.notices == []
    [record] = store.latest_run().logs.rglob("*.wandb")
    assert all(repr(step["loss"]).encode() in record.read_bytes() for step in history(store, "pretrain"))
    assert not (store.root / "tensorboard").exists()
