"""What a step, a checkpoint and a resume cost does not grow with the run, or with the store."""

import json
import shutil
from collections import Counter
from pathlib import Path
from typing import ClassVar

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from baton import open_artifact
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import Damaged
from pipeline.io.paths import sizes
from pipeline.store import Store
from pipeline.store.details import FIRST_STEPS, LATEST_STEPS, StoredHistory
from pipeline.store.history import Segment, history_of_run, list_segments
from pipeline.store.manifest import HISTORY
from pipeline.store.migrations import index_earlier_work
from pipeline.store.names import Version
from pipeline.store.runs import StageStatus, SweepPoint
from pipeline.store.work import ARTIFACT, checkpoint_slot
from pipeline.training import loggers
from pipeline.training.divergence import DivergenceMonitor
from pipeline.training.history import History
from tests.pipeline.store.test_format_1_revision_3 import FIXTURE, stopped_stage
from tests.pipeline.training.test_loggers import scalars
from tests.support.command import here, here_json
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import begin_job, flip_a_byte, history, run_here, small_recipe, snapshot

LONG = ("steps=600000", "checkpoint_every=1", "keep_checkpoints=1")


class CountingFileSystem(LocalFileSystem):
    """A folder that Baton uses as an object store, and that counts as S3 would bill.

    Polls go by the clock, so a stage's status counts only once, and a request to stop not at all.
    """

    protocol = "counting"
    cachable = False
    costs: ClassVar = Counter()
    statuses: ClassVar = set()

    def __init__(self, **options):
        super().__init__(auto_mkdir=True)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("counting://"))

    def count(self, path, size, requests=1):
        if path.endswith("/stop") or path in self.statuses:
            return
        if Path(path).match("stages/*.json"):
            self.statuses.add(path)
        self.costs.update(requests=requests, bytes=size)

    def exists(self, path, **options):
        self.count(path, 0)
        return super().exists(path)

    def ls(self, path, detail=False, **options):
        listed = super().ls(path, detail)
        self.count(path, 300 * len(listed), requests=1 + len(listed) // 1000)
        return listed

    def cat_file(self, path, **options):
        content = super().cat_file(path)
        self.count(path, len(content))
        return content

    def pipe_file(self, path, value, mode="overwrite", **options):
        self.count(path, len(value))
        with self.open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def cp_file(self, source, target, **options):
        super().cp_file(source, target)
        self.count(target, self.size(target))


def stopped_at(step, data, store, *settings):
    recipe = small_recipe(data, *(f"stages.pretrain.{setting}" for setting in settings)).until("pretrain")
    run_until_step(ProcessGroup(), recipe, store, "pretrain", step)
    return recipe


def as_if_at_step(step, store):
    """Move the checkpoint of step 1 there, behind a history with a segment for every 200 steps."""
    checkpoint = snapshot(store, "pretrain@1")
    work = store.work(checkpoint.fingerprint)
    lines = [f'{{"step": {number}, "loss": 6.0}}\n' for number in range(1, step + 1)]
    head = StoredHistory()
    for start in range(0, step, 200):
        content = "".join(lines[start : start + 200]).encode()
        segment = Segment.after(head, work, start + 200, content)
        segment.path.write_bytes(content)
        head = StoredHistory(steps=segment.end, segment=segment.id)
    head.first = lines[:FIRST_STEPS]
    head.latest = lines[-LATEST_STEPS:]
    details = checkpoint.manifest.details.model_copy(update={"history": head})
    moved = checkpoint.manifest.model_copy(update={"step": step, "details": details})
    moved.create(work.location(checkpoint_slot(step)))
    checkpoint.location.unlink()
    [events] = store.root.glob("tensorboard/*/*/*/*")
    events.unlink()
    events.with_name(f"events.out.tfevents.{step:09d}.1").touch()


def add_other_runs(count, store):
    """Half are earlier runs of the same recipe. The others have their own recipes and work."""
    header = (store.latest_run().root / "run.json").read_bytes()
    for number in range(count):
        name = "small" if number % 2 else f"other-{number}"
        run = store.root / "runs" / name / f"20200101-{number:06d}"
        run.mkdir(parents=True)
        (run / "run.json").write_bytes(header)
        if name != "small":
            (store.root / "work" / f"{number:032x}").mkdir()


def test_a_resume_with_its_steps_and_checkpoints_costs_the_same_late_in_a_run_and_in_a_full_store(
    data, fresh, tmp_path, monkeypatch
):
    fsspec.register_implementation("counting", CountingFileSystem, clobber=True)
    begun = fresh()
    recipe = stopped_at(1, data, begun, *LONG)

    def cost(step, other_runs):
        store = Store(shutil.copytree(begun.root, tmp_path / f"store-{step}"))
        as_if_at_step(step, store)
        add_other_runs(other_runs, store)
        monkeypatch.setenv("BATON_CACHE", str(tmp_path / f"cache-{step}"))
        CountingFileSystem.costs.clear()
        run_until_step(ProcessGroup(), recipe, Store.at(f"counting://{store.root}"), "pretrain", step + 3)
        work = store.work(snapshot(store, f"pretrain@{step + 3}").fingerprint)
        assert work.checkpoint_steps() == [step + 3]
        return dict(CountingFileSystem.costs)

    early = cost(1000, other_runs=0)
    late = cost(500_000, other_runs=4000)
    assert late == pytest.approx(early, rel=0.05)  # Their batches come from different token shards.


def add_sweep(points, store):
    """Later points of a sweep over `sft`, each with its run, its version, its tag and its own work."""
    artifact = snapshot(store, "sft")
    versions = store.version_index("small", "sft")
    point = SweepPoint(sweep="1", by="min sft.loss", settings={})
    header = store.latest_run().header().model_copy(update={"sweep": point})
    for number in range(points):
        origin = artifact.manifest.origin.model_copy(update={"settings": {"lr": number}})
        work = store.work(origin.fingerprint())
        artifact.manifest.model_copy(update={"origin": origin}).create(work.location(ARTIFACT))
        StageStatus(fingerprint=work.fingerprint).create(store.begin_run("small", header).root / "stages/sft.json")
        versions.tag(f"point-{number}", versions.add(work.open(), preferred=number + 2))


def test_a_whole_run_makes_no_request_for_each_run_or_version_of_its_recipe(data, store, tmp_path, monkeypatch):
    fsspec.register_implementation("counting", CountingFileSystem, clobber=True)
    recipe = small_recipe(data, "stages.sft.steps=2").until("sft")

    def requests(points):
        full = Store(shutil.copytree(store.root, tmp_path / f"store-{points}"))
        add_sweep(points, full)
        monkeypatch.setenv("BATON_CACHE", str(tmp_path / f"cache-{points}"))
        counted = Store.at(f"counting://{full.root}")
        CountingFileSystem.costs.clear()
        run_until_step(ProcessGroup(), recipe, counted, "sft", 1)
        assert run_here(recipe, counted).stages["sft"].artifact == f"small/sft:v{points + 2}"
        assert run_here(small_recipe(data).until("sft"), counted).stages["sft"].artifact == "small/sft:v1"
        return CountingFileSystem.costs["requests"]

    assert requests(40) == requests(0)


def test_versions_that_an_earlier_release_adds_to_an_indexed_store_are_found(data, store):
    versions = store.version_index("small", "sft")
    index_earlier_work(versions, store)
    artifact = snapshot(store, "ppo")
    Version.of(artifact).create(versions.root / "v2.json")
    assert versions.add(artifact) == 2
    index_earlier_work(versions, store)
    assert (versions.unindexed_numbers(), versions.find(artifact)) == ([], 2)
    assert list(versions.entries.work_like(artifact.manifest.origin)) == [artifact.fingerprint]


def test_memory_holds_the_first_and_the_latest_steps_and_a_loop_over_the_rest_is_an_error():
    steps = History(None, StoredHistory())
    for step in range(1, 1001):
        steps.append({"step": step})
    assert (len(steps), steps[:2], steps[-2:]) == (1000, [{"step": 1}, {"step": 2}], [{"step": 999}, {"step": 1000}])
    assert len(steps.latest) == LATEST_STEPS
    with pytest.raises(LookupError, match="Step 9 is not among"):
        list(steps)


def test_the_divergence_monitor_goes_on_from_its_state_at_any_step():
    losses = [5.0 - step / 20 for step in range(20)] + [40.0] * 10 + [4.0] * 5 + [50.0] * 9
    unbroken = DivergenceMonitor(6.0)
    resumed = DivergenceMonitor(6.0)
    for loss in losses:
        state = json.loads(json.dumps(resumed.state_dict()))
        resumed = DivergenceMonitor(6.0)
        resumed.load_state_dict(state)
        unbroken.update(loss)
        resumed.update(loss)
        assert vars(resumed) == vars(unbroken)
    assert resumed.is_lasting(at_end=True)


def test_each_step_is_stored_once_and_every_reader_sees_them_all(data, fresh, monkeypatch):
    monkeypatch.setattr(loggers, "_EVENT_FILE_BYTES", 600)
    store = fresh()
    stopped_at(2, data, store, "checkpoint_every=1")
    first_run = store.latest_run()
    recipe = stopped_at(5, data, store, "checkpoint_every=1")
    second_run = store.latest_run()
    work = store.work(snapshot(store, "pretrain@5").fingerprint)

    def numbers(steps):
        return [step["step"] for step in steps]

    assert sorted((segment.start, segment.end) for segment in list_segments(work)) == [(n, n + 1) for n in range(5)]
    assert json.loads(second_run.metrics_log("pretrain").read_text().splitlines()[0])["step"] > 2
    assert numbers(history_of_run(store, first_run, "pretrain")) == [1, 2]
    assert numbers(history_of_run(store, second_run, "pretrain")) == [1, 2, 3, 4, 5]

    copy = fresh()
    here("copy", "small/pretrain@5", "--to", copy.root, store=store)
    here("gc", "--yes", store=store)
    for either in (store, copy):
        assert numbers(open_artifact("small/pretrain@5", store=either.root).history) == [1, 2, 3, 4, 5]

    run_here(recipe, store)
    assert len(snapshot(store, "pretrain").path(HISTORY).read_text().splitlines()) == 6
    events = sorted(store.root.glob("tensorboard/small/pretrain/*/*"))
    assert len(events) > 1
    assert [step for file in events for step, _ in scalars(file, "loss")] == [1, 2, 3, 4, 5, 6]


def test_the_steps_of_a_lost_checkpoint_are_taken_again_and_gc_removes_their_first_record(data, store, trained):
    work = store.work(snapshot(store, "sft").fingerprint)
    work.remove(ARTIFACT)
    work.remove(checkpoint_slot(6))  # As after a kill between its history and its manifest.
    run_here(small_recipe(data).until("sft"), store)
    assert_same_bits(store, trained, ["sft"])
    assert len(list_segments(work)) == 4
    here("gc", "--yes", store=store)
    assert not sizes(work.history_root)


@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink])
def test_a_damaged_segment_is_reported_and_costs_only_its_own_metrics(data, store, trained, damage):
    work = store.work(snapshot(store, "sft").fingerprint)
    work.remove(ARTIFACT)
    [middle] = [segment for segment in list_segments(work) if segment.start == 2]
    damage(middle.path)
    with pytest.raises(Damaged, match="steps 3 to 4"):
        _ = open_artifact("small/sft@6", store=store.root).history

    stage = run_here(small_recipe(data).until("sft"), store).stages["sft"]
    assert any("steps 3 to 4" in notice for notice in stage.notices)
    assert snapshot(store, "sft").manifest.digest == snapshot(trained, "sft").manifest.digest
    assert [step["step"] for step in history(store, "sft")] == [1, 2, 5, 6]
    [finding] = here_json("verify", "--discard", store=store)["damaged"]
    assert finding["name"] == "The history of small/sft:v1"
    assert here_json("verify", store=store)["damaged"] == []


def test_a_live_run_keeps_the_checkpoint_that_another_began_from(data, fresh):
    store = fresh()
    recipe = stopped_at(1, data, store, "checkpoint_every=1", "keep_checkpoints=1")
    begin_job(small_recipe(data, "name=other", "stages.sft.from=small/pretrain@1"), store)
    run_here(recipe, store)
    assert store.work(snapshot(store, "pretrain").fingerprint).checkpoint_steps() == [1, 3, 6]


def test_a_checkpoint_that_an_earlier_release_tagged_is_kept_and_its_history_goes_on(tmp_path):
    old = Store(shutil.copytree(FIXTURE, tmp_path / "old") / "store")
    checkpoint = snapshot(old, "stopped/lora@2")
    before = history(old, "stopped/lora@2")
    index = old.version_index("stopped", "lora")
    index.tag_for(checkpoint).create(index.tag_path("early"))
    run_here(stopped_stage(old, "lora", "stages.lora.checkpoint_every=1", "stages.lora.keep_checkpoints=1"), old)
    assert old.work(checkpoint.fingerprint).checkpoint_steps() == [2, 5]
    assert history(old, "stopped/lora@5")[:2] == before
    assert len(history(old, "stopped/lora")) == 5
