"""An artifact or checkpoint as a Hugging Face folder of its own, with a model card made from its lineage."""

import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from pipeline.core.errors import UsageError
from pipeline.data.preferences import RANKINGS, human_rankings, to_jsonl
from pipeline.data.shards import HELD_OUT, MIXTURE, TRAIN
from pipeline.store import Store
from pipeline.store.lineage import lineage
from pipeline.store.manifest import HISTORY, Snapshot, raise_if_damaged

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_MODELS = ("base", "chat", "reward")
_DESCRIPTIONS = {
    "tokens": "A tokenizer, with a chat template.",
    "base": "A base language model, which continues text.",
    "chat": "A chat model. Prompt it through its tokenizer's chat template.",
    "reward": "A reward model. Its one logit on a templated conversation is the score.",
    "samples": "Sampled replies, with people's rankings of them if there are any.",
    "rankings": "Sampled replies, ranked by a model or by a rule, and not by people.",
}


def export_model(name: str, snapshot: Snapshot, store: Store, target: Path, precision: str = "fp32") -> None:
    """The folder appears whole or not at all."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} already exists and is not an empty folder. Choose another place.")
    # What is in other subfolders, the optimizer's state and the critic, serves only to resume.
    files = [
        file
        for file in snapshot.manifest.files
        if "/" not in file.removeprefix("adapter/") and not file.endswith((HISTORY, TRAIN, HELD_OUT, MIXTURE))
    ]
    raise_if_damaged(name, snapshot.faults(files))
    draft = target.absolute().with_name(f".{uuid.uuid4().hex}.export")
    draft.mkdir(parents=True)
    try:
        for file in files:
            (draft / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(snapshot.path(file), draft / file)
        for_people = human_rankings(snapshot, store) if snapshot.manifest.product == "samples" else ()
        if ranked := [row | {"rater": each.rater, "time": each.time.isoformat()} for row, each in for_people]:
            (draft / RANKINGS).write_bytes(to_jsonl(ranked))
        if precision != "fp32" and snapshot.manifest.product in _MODELS:
            _halve(draft, _DTYPES[precision])
        (draft / "README.md").write_text(model_card(lineage(name, snapshot, store)), encoding="utf-8")
        if target.exists():  # It may be the working folder, which cannot be replaced.
            for path in draft.iterdir():
                shutil.move(path, target)
        else:
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _halve(folder: Path, dtype: str) -> None:
    import torch
    from safetensors.torch import load_file, save

    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in load_file(path).items()}
        path.write_bytes(save(tensors, metadata={"format": "pt"}))
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"dtype": dtype}, indent=2))
    if (path := folder / "model.safetensors.index.json").exists():
        index = json.loads(path.read_bytes())
        index["metadata"]["total_size"] //= 2
        path.write_text(json.dumps(index, indent=1))


def model_card(top: dict[str, Any]) -> str:
    """Cards get published, so they name files by their last part alone."""
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["baton", top["kind"]]}
    if top["product"] in _MODELS:
        header["pipeline_tag"] = "text-classification" if top["product"] == "reward" else "text-generation"
    size = f" It has {top['parameters']:,} parameters." if "parameters" in top else ""
    lines = ["---", yaml.safe_dump(header).rstrip(), "---", "", f"# {top['name']}", ""]
    lines += [_DESCRIPTIONS[top["product"]] + size, "", "## How it was made", "", "With Baton, in these stages."]
    for stage in {each["digest"]: each for each in _earliest_first(top)}.values():
        facts: dict[str, Any] = {
            key: stage[key] for key in ("kind", "seed", "step", "digest", "settings", "labels") if key in stage
        }
        facts["name"] = _last_part(stage["name"])
        facts["inputs"] = {role: _last_part(each["name"]) for role, each in stage.get("inputs", {}).items()}
        facts["data"] = [{**file, "name": _last_part(file["name"])} for file in stage.get("data", [])[:20]]
        facts |= {key: stage[key] for key in ("metrics", "environment") if key in stage}
        # Indented, not fenced, so that nothing in a name can close the block.
        text = yaml.safe_dump({key: value for key, value in facts.items() if value not in ({}, [])}, sort_keys=False)
        lines += ["", f"### {stage.get('kind', 'outside model')}", "", *(f"    {line}" for line in text.splitlines())]
    return "\n".join(lines) + "\n"


def _last_part(name: str) -> str:
    return PurePosixPath(name).name if name.startswith("/") or "://" in name else name


def _earliest_first(stage: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for earlier in stage.get("inputs", {}).values():
        yield from _earliest_first(earlier)
    yield stage
