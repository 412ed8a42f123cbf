"""Exporting an artifact or checkpoint as a standalone Hugging Face folder, with a model card from its lineage."""

import json
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from pipeline.core.errors import BatonError, UsageError, one_line
from pipeline.data.preferences import RANKINGS, human_rankings, to_jsonl
from pipeline.data.shard_files import HELD_OUT, MIXTURE, TRAIN
from pipeline.store import Store
from pipeline.store.lineage import lineage
from pipeline.store.manifest import HISTORY, Snapshot, raise_if_damaged

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ADAPTER_CONFIG = "adapter/adapter_config.json"
_MODEL_PRODUCTS = ("base", "chat", "reward")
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
    # Subfolders other than adapter/ hold the optimizer state and the critic, which are needed only to resume.
    files = [
        file
        for file in snapshot.manifest.files
        if "/" not in file.removeprefix("adapter/") and not file.endswith((HISTORY, TRAIN, HELD_OUT, MIXTURE))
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
        if precision != "fp32" and snapshot.manifest.product in _MODEL_PRODUCTS:
            _cast_to_half(staging, _DTYPES[precision])
        origin = lineage(name, snapshot, store)
        adapter_note = _name_base_model(staging, origin) if (staging / _ADAPTER_CONFIG).exists() else ""
        (staging / "README.md").write_text(model_card(origin) + adapter_note, encoding="utf-8")
        if target.exists():  # It may be the working directory, which cannot be replaced.
            for path in staging.iterdir():
                shutil.move(path, target)
        else:
            staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def upload_model(name: str, snapshot: Snapshot, store: Store, repository: str, precision: str, public: bool) -> str:
    """Export to a model repository of the Hub, in one commit, and return its URL."""
    from huggingface_hub import HfApi

    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        raise UsageError(f"`hf://{repository}` does not name a repository. Write hf://OWNER/NAME.")
    if snapshot.manifest.product not in (*_MODEL_PRODUCTS, "tokens"):
        raise UsageError(f"{name} is data, and only a model or a tokenizer is uploaded. Export it to a folder.")
    with tempfile.TemporaryDirectory() as folder:
        export_model(name, snapshot, store, Path(folder), precision)
        hub = HfApi()
        try:
            url = hub.create_repo(repository, private=not public, exist_ok=True)
            if not public and not hub.model_info(repository).private:
                raise UsageError(f"{url} exists, and is public. To publish the model there, add `--public`.")
            # An earlier model's weights may be in files of other names, which would be loaded instead.
            stale = ["*.safetensors", "*.safetensors.index.json", _ADAPTER_CONFIG]
            hub.upload_folder(repo_id=repository, folder_path=folder, delete_patterns=stale, commit_message=name)
        except UsageError:
            raise
        except Exception as error:  # The Hub client raises its own errors, HTTP errors and OSErrors.
            raise BatonError(
                f"Cannot upload to {repository} ({one_line(error)}). It needs a token that may write there, "
                "from `hf auth login` or HF_TOKEN."
            ) from None
    return str(url)


def _name_base_model(folder: Path, origin: dict[str, Any]) -> str:
    """Name an adapter's base model in its config if PEFT can load that, and return the model card's section on it."""
    base, path = origin["inputs"]["from"], folder / _ADAPTER_CONFIG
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


def _cast_to_half(folder: Path, dtype: str) -> None:
    """Cast the folder's fp32 weights to a 16-bit dtype, and update its config and index to match."""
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


def model_card(root: dict[str, Any]) -> str:
    """Render the model card for a lineage. Cards get published, so paths and URLs are reduced to their base names."""
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["baton", root["kind"]]}
    if root["product"] in _MODEL_PRODUCTS:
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
