"""Exporting an artifact or checkpoint as a standalone Hugging Face folder, with a model card from its lineage."""

import json
import shutil
import uuid
from pathlib import Path
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE, PLAIN_CHAT_TEMPLATE
from pipeline.data.preferences import RANKINGS, human_rankings, to_jsonl
from pipeline.data.shard_files import HELD_OUT, TRAIN
from pipeline.io.outputs import check_writable
from pipeline.models.card import basename, model_card
from pipeline.models.licences import copy_licences
from pipeline.store import Store
from pipeline.store.lineage import lineage
from pipeline.store.manifest import HISTORY, Snapshot, raise_if_damaged
from pipeline.store.migrations import MIXTURE_FILE

ADAPTER_CONFIG = "adapter/adapter_config.json"
MODEL_PRODUCTS = ("base", "chat", "reward")
NAMED_TEMPLATES = "additional_chat_templates"
RECIPE = "recipe.yaml"

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
# Other subfolders hold the optimizer state and the critic, which are needed only to resume.
_EXPORTED_FOLDERS = ("", "adapter", NAMED_TEMPLATES)
# A TRL checkpoint may have a pickle of the trainer's config, with any token in it.
_NOT_EXPORTED = (HISTORY, TRAIN, HELD_OUT, MIXTURE_FILE, "training_args.bin")


def export_model(
    name: str, snapshot: Snapshot, store: Store, target: Path, precision: str = "fp32", recipe: str | None = None
) -> None:
    """Export to `target`. The files are assembled in a temporary folder, so a failure leaves no partial export."""
    check_writable(target)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} already exists and is not an empty folder. Choose another folder.")
    files = [
        file
        for file in snapshot.manifest.files
        if file.rpartition("/")[0] in _EXPORTED_FOLDERS and not file.endswith(_NOT_EXPORTED)
    ]
    raise_if_damaged(name, snapshot.faults(files))
    staging = target.absolute().with_name(f".{uuid.uuid4().hex}.export")
    staging.mkdir(parents=True)
    try:
        for file in files:
            (staging / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(snapshot.path(file), staging / file)
        if snapshot.manifest.product == "samples":
            _write_rankings(snapshot, store, staging)
        _expand_plain_template(staging)
        if precision != "fp32" and snapshot.manifest.product in MODEL_PRODUCTS:
            from pipeline.models.casting import cast_folder  # It imports transformers, which takes seconds.

            cast_folder(staging, _DTYPES[precision])
        origin = lineage(name, snapshot, store)
        adapter_note = _name_base_model(staging, origin) if (staging / ADAPTER_CONFIG).exists() else ""
        licence_note = copy_licences(origin, staging) if snapshot.manifest.product in MODEL_PRODUCTS else ""
        card = model_card(origin, store)
        if recipe:
            (staging / RECIPE).write_text(recipe, encoding="utf-8")
            card += f"\nTo train it again, put its data beside `{RECIPE}`, and run `baton run {RECIPE}`.\n"
        (staging / "README.md").write_text(card + adapter_note + licence_note, encoding="utf-8")
        if target.exists():  # It may be the working directory, which cannot be replaced.
            for path in staging.iterdir():
                shutil.move(path, target)
        else:
            staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_rankings(samples: Snapshot, store: Store, folder: Path) -> None:
    """Write the rankings that people have given the samples, if there are any."""
    labels = human_rankings(samples, store)
    rows = [row | {"rater": label.rater, "time": label.time.isoformat()} for row, label in labels]
    if rows:
        (folder / RANKINGS).write_bytes(to_jsonl(rows))


def _expand_plain_template(folder: Path) -> None:
    """Write the chat template that `load_chat` gives training, in place of the stored one that drops tools."""
    path = folder / "chat_template.jinja"
    if path.exists():
        path.write_bytes(path.read_bytes().replace(PLAIN_CHAT_TEMPLATE.encode(), DEFAULT_CHAT_TEMPLATE.encode()))


def _name_base_model(folder: Path, origin: dict[str, Any]) -> str:
    """Name an adapter's base model in its config if PEFT can load that, and return the model card's section on it."""
    base = origin["inputs"]["from"]
    path = folder / ADAPTER_CONFIG
    if ":" in base["name"] or "kind" in base:  # An artifact, or a folder that was uploaded to the store.
        where = f"`{basename(base['name'])}`. Export that, and pass it to `PeftModel.from_pretrained` with the adapter"
    else:
        revision = None if Path(base["name"]).is_absolute() else base["digest"]
        names = {"base_model_name_or_path": base["name"], "revision": revision}
        path.write_text(json.dumps(json.loads(path.read_bytes()) | names, indent=1))
        where = f"`{basename(base['name'])}`, which its config names for `AutoPeftModel`"
    return (
        "\n## The LoRA adapter\n\n"
        f"These weights have the adapter merged in. `adapter/` has it alone, and belongs on the base model {where}.\n"
    )
