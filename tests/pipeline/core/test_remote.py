import gzip
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from pipeline.io import remote
from pipeline.store import Store
from tests.support.command import baton, baton_json
from tests.support.reading import read
from tests.support.servers import Hub, Storage, Web, serving
from tests.support.small import run_here, small_recipe

ROWS = [{"text": f"document {number}"} for number in range(300)]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO(), row_group_size=50)
    return sink.getvalue()


def dumped(*arguments, **environment):
    done = baton("data", *arguments, "--as", "text", "--dump", env=os.environ | environment)
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0,) * 4)
    monkeypatch.setattr(remote, "RANGE_BYTES", 512)
    files = {
        "rows.jsonl": as_lines(ROWS),
        "rows.jsonl.gz": gzip.compress(as_lines(ROWS)),
        "rows.parquet": as_parquet(ROWS),
    }
    with serving(Web, files) as server:
        yield server


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.jsonl.gz", "rows.parquet"])
def test_passing_faults_of_a_web_server_lose_and_double_no_row(web, name, ranges):
    web.ranges, web.faults = ranges, [503, None, "cut", 429, None]
    assert read(f"{web.url}/{name}?signature=a%2Fb", "text")[0] == ROWS
    assert not web.faults


def test_a_fault_that_lasts_or_a_missing_file_is_an_error_that_keeps_the_urls_secrets(web):
    url = web.url.replace("//", "//user:hunter2@") + "/{}?token=hunter2"
    with pytest.raises(UsageError, match="no such file") as missing:
        read(url.format("gone.jsonl"), "text")
    web.faults = [503] * 50
    with pytest.raises(UsageError, match=r"in 5 tries \(HTTP 503\)") as lasting:
        read(url.format("rows.jsonl"), "text")
    assert "hunter2" not in f"{missing.value}{lasting.value}"


def test_a_remote_file_is_known_by_its_etag_and_no_manifest_has_its_secrets(web, data, tmp_path):
    recipe = small_recipe(data, f"stages.tokenize.data={web.url}/rows.jsonl?token=hunter2").until("tokenize")
    run_here(recipe, store := Store(tmp_path))
    assert not [path for path in (tmp_path / "work").rglob("*.json") if "hunter2" in path.read_text()]
    assert make_plan(recipe, store).stages[0].action == "skip"
    web.files["rows.jsonl"] = web.files["rows.jsonl"].replace(b"document 7", b"document 8")
    assert make_plan(recipe, store).stages[0].reason.endswith("rows.jsonl changed")


def test_s3_gives_a_file_a_folder_or_a_glob(bucket):
    (bucket.root / "corpus/a.jsonl").write_bytes(as_lines(ROWS[:100]))
    (bucket.root / "corpus/b.parquet").write_bytes(as_parquet(ROWS[100:]))
    assert dumped(f"{bucket.root}/corpus") == ROWS
    assert dumped(f"{bucket.root}/corpus/*.parquet") == ROWS[100:]
    assert dumped(f"{bucket.root}/corpus/a.jsonl") == ROWS[:100]
    assert "no such file" in baton("data", f"{bucket.root}/gone", status=2).stderr


def test_google_cloud_storage_gives_a_folder():
    files = {"corpus/a.jsonl": as_lines(ROWS[:100]), "corpus/b.parquet": as_parquet(ROWS[100:])}
    with serving(Storage, files, faults=[503]) as server:
        # Anonymous, or the client would look for credentials at the metadata address.
        environment = {"FSSPEC_GS_TOKEN": "anon", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
        assert dumped("gs://bucket/corpus", STORAGE_EMULATOR_HOST=server.url, **environment) == ROWS


CARD = b"""---
configs:
- {config_name: small, data_files: [{split: train, path: small/train-*}, {split: test, path: small/test-*}]}
- {config_name: large, data_files: [{split: train, path: large/*}]}
---
"""
OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path):
    old = {
        "README.md": CARD,
        "small/train-0.parquet": as_parquet(ROWS[:10]),
        "small/test-0.parquet": as_parquet(ROWS[10:20]),
    }
    old["large/all.parquet"] = as_parquet(ROWS)
    commits = {OLD: old, NEW: old | {"small/train-1.parquet": as_parquet(ROWS[20:30])}}
    with serving(Hub, commits, branches={"main": NEW, "v1": OLD}) as server:
        server.environment = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hub")}
        yield server


@pytest.mark.slow
def test_a_hub_dataset_is_read_by_config_split_and_revision(hub):
    assert dumped("hf://owner/name", "--config", "small", **hub.environment) == ROWS[:10] + ROWS[20:30]
    assert dumped("hf://owner/name", "--config", "small", "--revision", "v1", **hub.environment) == ROWS[:10]
    assert dumped("hf://owner/name", "--config", "small", "--split", "test", **hub.environment) == ROWS[10:20]
    assert dumped("hf://datasets/owner/name/large/*.parquet", **hub.environment) == ROWS
    for arguments, complaint in [((), "large"), (("--config", "small", "--split", "tset"), "Did you mean `test`")]:
        assert (
            complaint in baton("data", "hf://owner/name", *arguments, env=os.environ | hub.environment, status=2).stderr
        )


@pytest.mark.slow
def test_a_hub_revision_is_pinned_until_refreshed(hub, data, tmp_path):
    def documents(*more):
        command = ("run", data / "small.yaml", "stages.tokenize.data={source: 'hf://owner/name', config: small}", *more)
        status = baton_json(
            *command, "--until", "tokenize", store=Store(tmp_path / "store"), env=os.environ | hub.environment
        )
        return status["stages"]["tokenize"]["metrics"]["documents"]

    hub.branches["main"] = OLD
    assert documents() == 10
    hub.branches["main"] = NEW
    assert (documents(), documents("--refresh")) == (10, 20)
