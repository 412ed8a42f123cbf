"""Rewriting a source as plain weights, once on each node: with its PEFT adapter merged, or dequantised."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from pipeline.core.errors import UsageError, one_line
from pipeline.io import cache
from pipeline.models.loading import load_model
from pipeline.store.folders import ADAPTER_FILES, model_files
from pipeline.store.records import digest_of


def merged_folder(folder: Path, auto_class: Any) -> Path:
    """Return a folder with the merged weights in fp32, given one that has an adapter beside a model's weights."""
    return rewritten_folder(folder, auto_class.__name__, lambda: _merged(folder, auto_class))


def rewritten_folder(folder: Path, variant: str, load: Callable[[], PreTrainedModel]) -> Path:
    """Return the cached folder of the model that `load` makes from `folder`. `variant` tells such models apart."""
    files = model_files(folder)
    key = digest_of([variant, *([str(path.resolve()), path.stat().st_ctime_ns] for path in files)])[:32]
    cache.pin_until_exit(cache.folder_for(key))
    rewritten = cache.folder_for(key) / "model"
    with cache.exclusive_lock(f"{key}.rewrite"), tempfile.TemporaryDirectory(dir=rewritten.parent) as scratch:
        if not rewritten.exists():
            model: Any = load()
            model.should_save_on_this_rank = lambda _: True  # transformers would let only the first rank write.
            model.save_pretrained(Path(scratch, "model"))
            shutil.move(Path(scratch, "model"), rewritten)
    return rewritten


def _merged(folder: Path, auto_class: Any) -> PreTrainedModel:
    from peft import PeftModel

    # The base is loaded without the adapter, which transformers would load as separate layers.
    with tempfile.TemporaryDirectory() as base:
        for path in model_files(folder):
            if path.parent == folder and path.name not in ADAPTER_FILES:
                Path(base, path.name).symlink_to(path.resolve())
        model = load_model(auto_class, Path(base), dtype=torch.float32)
    try:
        adapted = PeftModel.from_pretrained(model, folder)
        # PEFT only warns of an adapter whose tensors fit no layer, and would merge nothing.
        unused = adapted.load_adapter(folder, "default").unexpected_keys
        model = adapted.merge_and_unload()
    except Exception as error:  # Each kind of adapter raises its own errors.
        raise UsageError(f"PEFT cannot merge the adapter in {folder} into its base: {one_line(error)}") from None
    if unused:
        raise UsageError(f"The adapter in {folder} does not fit its base, which has no place for `{unused[0]}`.")
    return model
