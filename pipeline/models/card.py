"""The model card of an export. Cards get published, so paths and URLs are reduced to their base names."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import yaml

from pipeline.config.evaluation_tasks import EVALUATIONS
from pipeline.core.secrets import redact_url
from pipeline.io.files import HUB
from pipeline.io.urls import is_remote
from pipeline.store import Store
from pipeline.store.manifest import InputRef
from pipeline.store.results import stored_results

_PIPELINE_TAGS = {"base": "text-generation", "chat": "text-generation", "reward": "text-classification"}
_DESCRIPTIONS = {
    "tokens": "A tokenizer, with a chat template.",
    "base": "A base language model, which continues text.",
    "chat": "A chat model. Prompt it through its tokenizer's chat template.",
    "reward": "A reward model. Its one logit on a templated conversation is the score.",
    "samples": "Sampled replies, with people's rankings of them if there are any.",
    "rankings": "Sampled replies, ranked by a model or by a rule, and not by people.",
}
_EVALUATION_PREFIXES = tuple(f"{name}." for name in EVALUATIONS)
_MAX_FILES_LISTED = 20
_LOCATION = re.compile(r"(/[^/\n]+/|\w+://)[^\n]*")


def model_card(root: dict[str, Any], store: Store) -> str:
    """Render the model card for a lineage."""
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["baton", root["kind"]]}
    if root["product"] in _PIPELINE_TAGS:
        header["pipeline_tag"] = _PIPELINE_TAGS[root["product"]]
    size = f" It has {root['parameters']:,} parameters." if "parameters" in root else ""
    lines = ["---", yaml.safe_dump(header).rstrip(), "---", "", f"# {root['name']}", ""]
    lines += [_DESCRIPTIONS[root["product"]] + size, "", "## How it was made", "", "With Baton, in these stages."]
    unique_stages = {stage["digest"]: stage for stage in _earliest_first(root)}
    for stage in unique_stages.values():
        # Indented, not fenced, so that nothing in a name can close the block.
        text = yaml.safe_dump(_without_empty(_facts(stage, store)), sort_keys=False)
        lines += ["", f"### {stage.get('kind', 'outside model')}", "", *(f"    {line}" for line in text.splitlines())]
    return "\n".join(lines) + "\n"


def basename(name: str) -> str:
    return PurePosixPath(name).name if name.startswith("/") or is_remote(name) else name


def is_private_location(value: Any) -> bool:
    """Whether a setting is a path or a URL, other than the Hub's."""
    return isinstance(value, str) and not value.startswith(HUB) and bool(_LOCATION.fullmatch(value))


def _with_base_names(setting: Any) -> Any:
    if isinstance(setting, dict):
        return {key: _with_base_names(item) for key, item in setting.items()}
    if isinstance(setting, list):
        return [_with_base_names(item) for item in setting]
    return basename(redact_url(setting)) if is_private_location(setting) else setting


def _facts(stage: dict[str, Any], store: Store) -> dict[str, Any]:
    """What the card says of one stage. `metrics` and `data` are the training's, and each evaluation lists its own."""
    facts = {key: stage[key] for key in ("kind", "seed", "step", "digest", "settings", "labels") if key in stage}
    metrics = stage.get("metrics", {}).items()
    return facts | {
        "settings": _with_base_names(stage.get("settings")),
        "name": basename(stage["name"]),
        "inputs": {role: basename(source["name"]) for role, source in stage.get("inputs", {}).items()},
        "data": [{**file, "name": basename(file["name"])} for file in stage.get("data", [])[:_MAX_FILES_LISTED]],
        "metrics": {name: value for name, value in metrics if not name.startswith(_EVALUATION_PREFIXES)},
        "evaluations": _evaluations(stage["digest"], store) if "kind" in stage else [],
        "environment": stage.get("environment"),
    }


def _evaluations(model_digest: str, store: Store) -> list[dict[str, Any]]:
    """The model's evaluation results, each with the data that it was measured on. Those that lack that are left out."""
    entries = {}
    for result in stored_results(store.root, model_digest):
        if not result.provenance:
            continue
        provenance = result.provenance
        options = provenance.options | {"benchmarks": list(map(basename, provenance.options.get("benchmarks", [])))}
        measured_on = {
            "data": list(map(_name_and_digest, provenance.data[:_MAX_FILES_LISTED])),
            "rows": result.account.kept or None,
            "options": _without_empty(options),
            "inputs": {role: _name_and_digest(source) for role, source in provenance.inputs.items()},
            "precision": result.precision,
        }
        # A later result on the same data, as by a corrected grader, replaces an earlier one.
        key = repr((sorted(result.metrics), measured_on))
        entries[key] = _without_empty(measured_on | {"versions": provenance.versions, "metrics": result.metrics})
    return list(entries.values())


def _name_and_digest(source: InputRef) -> dict[str, str]:
    """A Hub file keeps its whole name, since `test-00000.parquet` would not say what the data is."""
    return {"name": source.name if source.name.startswith(HUB) else basename(source.name), "digest": source.digest}


def _without_empty(facts: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in facts.items() if value not in ({}, [], None)}


def _earliest_first(stage: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Walk a lineage in topological order, with each stage after its inputs."""
    for parent in stage.get("inputs", {}).values():
        yield from _earliest_first(parent)
    yield stage
