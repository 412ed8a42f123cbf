import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.core.errors import Damaged, UsageError
from pipeline.store import Store, digests, runs
from pipeline.store.digests import pinned_revision
from pipeline.store.manifest import Manifest, Origin
from pipeline.store.names import ArtifactRef
from pipeline.store.records import digest_of
from pipeline.store.runs import Heartbeat, RunHeader
from pipeline.store.work import ARTIFACT, claim_lease

ORIGIN = Origin(kind="sft", revision=1, seed=0, settings={}, data=[], inputs={})


def commit(work, content):
    with work.staging() as draft:
        (draft.folder / "weights").write_text(content)
    return work.commit(ARTIFACT, Manifest(origin=ORIGIN, product="chat", prefix=draft.prefix, files=draft.seal()))


def begin(store, **header):
    return store.begin_run("small", RunHeader(recipe={}, stages=["sft"], **header))


def test_of_many_writers_one_wins_and_all_get_its_artifact(tmp_path):
    work = Store(tmp_path).work("ab")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda number: commit(work, str(number)), range(16)))
    assert len({result.folder for result in results}) == 1
    assert list(work.files_root.iterdir()) == [results[0].folder]


def test_a_paused_holder_does_not_overwrite_its_successor(tmp_path):
    store = Store(tmp_path)
    paused, successor, work = begin(store), begin(store), store.work("ab")
    assert claim_lease(work, paused) == claim_lease(work, successor) == paused
    Heartbeat(time=time.time() - runs.HEARTBEAT_TIMEOUT_SECONDS - 1).replace(paused.root / "pulse.json")
    assert claim_lease(work, successor) == successor
    commit(work, "the successor's")
    paused.write_heartbeat()
    assert claim_lease(work, paused) == successor
    assert commit(work, "the late one's").path("weights").read_text() == "the successor's"


def test_a_holder_that_died_on_this_machine_is_replaced_at_once_and_one_elsewhere_after_a_silence(tmp_path):
    store = Store(tmp_path)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        identity = {"pid": process.pid, "birth": runs._process_start_time(process.pid)}
        here, elsewhere, waiting = begin(store, **identity), begin(store, **identity, machine="other"), begin(store)
        claim_lease(store.work("aa"), here)
        claim_lease(store.work("bb"), elsewhere)
        assert claim_lease(store.work("aa"), waiting) == here
        process.kill()
    assert claim_lease(store.work("aa"), waiting) == waiting
    assert here.status().state == "failed"
    assert claim_lease(store.work("bb"), waiting) == elsewhere


def test_version_numbers_never_collide_and_an_artifact_has_only_one(tmp_path):
    store = Store(tmp_path)
    artifacts = [commit(store.work(f"{number:x}"), str(number)) for number in range(12)]
    with ThreadPoolExecutor(8) as pool:
        numbers = list(
            pool.map(store.version_index("small", "sft").add, [each for each in artifacts for _ in range(3)])
        )
    assert sorted(numbers[::3]) == list(range(1, 13))
    assert numbers[::3] == numbers[1::3] == numbers[2::3]


def test_an_artifact_is_found_by_version_latest_or_tag(tmp_path):
    store = Store(tmp_path)
    series = store.version_index("small", "sft")
    for number in range(1, 12):
        series.add(commit(store.work(f"{number:x}"), f"v{number}"))
    series.tag("best", 2)
    with pytest.raises(UsageError, match="cannot be a tag"):
        series.tag("../../outside", 2)
    for text, version in [("", "v11"), (":latest", "v11"), (":v3", "v3"), (":best", "v2")]:
        exact, artifact = store.open(ArtifactRef.parse(f"small/sft{text}"))
        assert (exact.label, artifact.path("weights").read_text()) == (version, version)
    with pytest.raises(UsageError, match="Did you mean `best`"):
        store.open(ArtifactRef.parse("small/sft:bets"))


def rewrite(path, change):
    envelope = json.loads(path.read_text())
    change(envelope)
    path.write_text(json.dumps(envelope | {"sha256": digest_of(envelope["body"])}))


def test_a_newer_format_is_refused_clearly(tmp_path):
    work = Store(tmp_path).work("ab")
    rewrite(commit(work, "x").location, lambda envelope: envelope.update(format=2))
    with pytest.raises(UsageError, match=r"store format 2.*Upgrade Baton"):
        work.open()


@pytest.mark.parametrize("name", ["../../secret", "/etc/passwd"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path, name):
    work = Store(tmp_path).work("ab")
    rewrite(commit(work, "x").location, lambda e: e["body"]["files"].update({name: e["body"]["files"]["weights"]}))
    with pytest.raises(Damaged):
        work.open()


def test_a_remembered_digest_is_not_fooled_by_a_change_that_keeps_the_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MEMOISE_FROM_BYTES", 0)
    (path := tmp_path / "data.txt").write_text("one")
    before, stat = digests.content_digest(path, tmp_path), path.stat()
    assert len(list(tmp_path.glob("digests/*"))) == 1
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert digests.content_digest(path, tmp_path) != before


def test_a_hub_revision_is_pinned_at_first_use_until_refreshed(tmp_path):
    assert (
        pinned_revision(tmp_path, "owner/model", lambda: "aa")
        == pinned_revision(tmp_path, "owner/model", lambda: "bb")
        == "aa"
    )
    assert pinned_revision(tmp_path, "owner/model", lambda: "bb", refresh=True) == "bb"
