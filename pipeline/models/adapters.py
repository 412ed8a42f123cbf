"""Starting from someone's PEFT adapter. PEFT merges it into its base model, once on each node."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from pipeline.core import cache
from pipeline.core.errors import UsageError, one_line
from pipeline.models.loading import load_model
from pipeline.store.folders import ADAPTER_FILES, model_files
from pipeline.store.records import digest_of


def merged_folder(folder: Path, auto_class: Any) -> Path:
    """Return a folder with the merged weights in fp32, given one that has an adapter beside a model's weights."""
    from peft import PeftModel

    files = model_files(folder)
    key = digest_of([auto_class.__name__, *([str(path.resolve()), path.stat().st_ctime_ns] for path in files)])[:32]
    cache.pin_until_exit(cache.folder_for(key))
    merged = cache.folder_for(key) / "merged"
    with cache.exclusive_lock(f"{key}.merge"), tempfile.TemporaryDirectory(dir=merged.parent) as scratch:
        if merged.exists():
            return merged
        base = Path(scratch, "base")  # Without the adapter, which transformers would load as separate layers.
        base.mkdir()
        for path in files:
            if path.parent == folder and path.name not in ADAPTER_FILES:
                (base / path.name).symlink_to(path.resolve())
        model = load_model(auto_class, base, dtype=torch.float32)
        try:
            adapted = PeftModel.from_pretrained(model, folder)
            # PEFT only warns of an adapter whose tensors fit no layer, and would merge nothing.
            unused = adapted.load_adapter(folder, "default").unexpected_keys
            model = adapted.merge_and_unload()
        except Exception as error:  # Each kind of adapter raises its own errors.
            raise UsageError(f"PEFT cannot merge the adapter in {folder} into its base: {one_line(error)}") from None
        if unused:
            raise UsageError(f"The adapter in {folder} does not fit its base, which has no place for `{unused[0]}`.")
        model.save_pretrained(Path(scratch, "merged"))
        shutil.move(Path(scratch, "merged"), merged)
    return merged
