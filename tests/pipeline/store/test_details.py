"""A manifest's details are written as they were read."""

import json
from pathlib import Path

from pipeline.data.stats import DataStats
from pipeline.store.details import Details, SourceStats
from pipeline.store.manifest import Manifest, Origin

ORIGIN = Origin(kind="sft", revision=1, seed=0, settings={}, data=[], inputs={})


def body_of(path):
    return json.loads(path.read_bytes())["body"]


def written(details, path):
    Manifest(origin=ORIGIN, product="chat", prefix="0", files={}, details=details).replace(path)
    return body_of(path)["details"]


def test_the_details_of_earlier_releases_are_rewritten_key_for_key(tmp_path):
    records = Path(__file__).parent.glob("format-1*/store/work/**/*.json")
    manifests = [path for path in records if "files" not in path.parts and "details" in body_of(path)]
    assert len(manifests) > 40
    for path in manifests:
        rewritten = written(Manifest.read(path).details, tmp_path / "artifact.json")
        assert json.dumps(rewritten, sort_keys=True) == json.dumps(body_of(path)["details"], sort_keys=True)


def test_unknown_keys_and_nulls_survive_a_rewrite(tmp_path):
    stored = {"lag": None, "weights": None, "mesh": {"data": 2}, "account": {"kept": 1, "images": 3}}
    path = tmp_path / "artifact.json"
    written(Details.model_validate(stored), path)
    Manifest.read(path).replace(path)
    assert body_of(path)["details"] == stored


def test_fallbacks_and_notices_are_stored_only_if_there_are_any(tmp_path):
    details = Details(fast_paths=[], fallbacks={}, account=DataStats().stored())
    stored = written(details, tmp_path / "artifact.json")
    assert stored.keys() == {"fast_paths", "account"}
    assert "notices" not in stored["account"]


def test_a_secret_in_a_bad_row_is_redacted_in_each_source_too(tmp_path):
    stats = DataStats(bad_rows=["line 1: could not reach https://me:s3cr3t-pa55@example.com/rules"]).stored()
    source = SourceStats(name="web", tokens=1, held_out_tokens=0, **stats.model_dump())
    stored = written(Details(account=stats, sources=[source]), tmp_path / "artifact.json")
    assert stored["sources"][0]["bad_rows"] == stored["account"]["bad_rows"]
    assert "s3cr3t" not in json.dumps(stored)
