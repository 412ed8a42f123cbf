"""Exporting an artifact or checkpoint as a standalone Hugging Face folder, with a model card from its lineage."""

import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from pipeline.core.errors import UsageError
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE, PLAIN_CHAT_TEMPLATE
from pipeline.data.preferences import RANKINGS, human_rankings, to_jsonl
from pipeline.data.shard_files import HELD_OUT, MIXTURE, TRAIN
from pipeline.store import Store
from pipeline.store.lineage import lineage
from pipeline.store.manifest import HISTORY, Snapshot, raise_if_damaged

ADAPTER_CONFIG = "adapter/adapter_config.json"
MODEL_PRODUCTS = ("base", "chat", "reward")
NAMED_TEMPLATES = "additional_chat_templates"

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
# Other subfolders hold the optimizer state and the critic, which are needed only to resume.
_EXPORTED_FOLDERS = ("", "adapter", NAMED_TEMPLATES)
_DESCRIPTIONS = {
    "tokens": "A tokenizer, with a chat template.",
    "base": "A base language model, which continues text.",
    "chat": "A chat model. Prompt it through its tokenizer's chat template.",
    "reward": "A reward model. Its one logit on a templated conversation is the score.",
    "samples": "Sampled replies, with people's rankings of them if there are any.",
    "rankings": "Sampled replies, ranked by a model or by a rule, and not by people.",
}


def export_model(name: str, snapshot: Snapshot, store: Store, target: Path, precision: str = "fp32") -> None:
    """Export to `target`. The files are assembled in a temporary folder, so a failure leaves no partial export."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} already exists and is not an empty folder. Choose another folder.")
    files = [
        file
        for file in snapshot.manifest.files
        if file.rpartition("/")[0] in _EXPORTED_FOLDERS and not file.endswith((HISTORY, TRAIN, HELD_OUT, MIXTURE))
    ]
    raise_if_damaged(name, snapshot.faults(files))
    staging = target.absolute().with_name(f".{uuid.uuid4().hex}.export")
    staging.mkdir(parents=True)
    try:
        for file in files:
            (staging / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(snapshot.path(file), staging / file)
        labels = human_rankings(snapshot, store) if snapshot.manifest.product == "samples" else ()
        if ranked := [row | {"rater": label.rater, "time": label.time.isoformat()} for row, label in labels]:
            (staging / RANKINGS).write_bytes(to_jsonl(ranked))
        _expand_plain_template(staging)
        if precision != "fp32" and snapshot.manifest.product in MODEL_PRODUCTS:
            from pipeline.models.casting import cast_folder  # It imports transformers, which takes seconds.

            cast_folder(staging, _DTYPES[precision])
        origin = lineage(name, snapshot, store)
        adapter_note = _name_base_model(staging, origin) if (staging / ADAPTER_CONFIG).exists() else ""
        (staging / "README.md").write_text(model_card(origin) + adapter_note, encoding="utf-8")
        if target.exists():  # It may be the working directory, which cannot be replaced.
            for path in staging.iterdir():
                shutil.move(path, target)
        else:
            staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _expand_plain_template(folder: Path) -> None:
    """Write the chat template that `load_chat` gives training, in place of the stored one that drops tools."""
    path = folder / "chat_template.jinja"
    if path.exists():
        path.write_bytes(path.read_bytes().replace(PLAIN_CHAT_TEMPLATE.encode(), DEFAULT_CHAT_TEMPLATE.encode()))


def _name_base_model(folder: Path, origin: dict[str, Any]) -> str:
    """Name an adapter's base model in its config if PEFT can load that, and return the model card's section on it."""
    base, path = origin["inputs"]["from"], folder / ADAPTER_CONFIG
    if ":" in base["name"] or "kind" in base:  # An artifact, or a folder that was uploaded to the store.
        where = f"`{_basename(base['name'])}`. Export that, and pass it to `PeftModel.from_pretrained` with the adapter"
    else:
        revision = None if Path(base["name"]).is_absolute() else base["digest"]
        names = {"base_model_name_or_path": base["name"], "revision": revision}
        path.write_text(json.dumps(json.loads(path.read_bytes()) | names, indent=1))
        where = f"`{_basename(base['name'])}`, which its config names for `AutoPeftModel`"
    return (
        "\n## The LoRA adapter\n\n"
        f"These weights have the adapter merged in. `adapter/` has it alone, and belongs on the base model {where}.\n"
    )


def model_card(root: dict[str, Any]) -> str:
    """Render the model card for a lineage. Cards get published, so paths and URLs are reduced to their base names."""
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["baton", root["kind"]]}
    if root["product"] in MODEL_PRODUCTS:
        header["pipeline_tag"] = "text-classification" if root["product"] == "reward" else "text-generation"
    size = f" It has {root['parameters']:,} parameters." if "parameters" in root else ""
    lines = ["---", yaml.safe_dump(header).rstrip(), "---", "", f"# {root['name']}", ""]
    lines += [_DESCRIPTIONS[root["product"]] + size, "", "## How it was made", "", "With Baton, in these stages."]
    for stage in {node["digest"]: node for node in _earliest_first(root)}.values():
        facts: dict[str, Any] = {
            key: stage[key] for key in ("kind", "seed", "step", "digest", "settings", "labels") if key in stage
        }
        facts["name"] = _basename(stage["name"])
        facts["inputs"] = {role: _basename(source["name"]) for role, source in stage.get("inputs", {}).items()}
        facts["data"] = [{**file, "name": _basename(file["name"])} for file in stage.get("data", [])[:20]]
        facts |= {key: stage[key] for key in ("metrics", "environment") if key in stage}
        # Indented, not fenced, so that nothing in a name can close the block.
        text = yaml.safe_dump({key: value for key, value in facts.items() if value not in ({}, [])}, sort_keys=False)
        lines += ["", f"### {stage.get('kind', 'outside model')}", "", *(f"    {line}" for line in text.splitlines())]
    return "\n".join(lines) + "\n"


def _basename(name: str) -> str:
    return PurePosixPath(name).name if name.startswith("/") or "://" in name else name


def _earliest_first(stage: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Walk a lineage in topological order, with each stage after its inputs."""
    for parent in stage.get("inputs", {}).values():
        yield from _earliest_first(parent)
    yield stage
