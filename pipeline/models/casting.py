"""Casting a model folder to 16 bits, as transformers would on loading it.

Not every tensor is cast. Integer tensors are indices, and some float tensors lose their meaning in 16 bits: a router's
bias ranks experts by differences that bf16 rounds away. A model's class names those that stay in fp32.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from pipeline.store.folders import read_model_config

_CAST_DTYPES = ("float64", "float32", "bfloat16", "float16")


def cast_folder(folder: Path, dtype_name: str) -> None:
    """Cast the folder's weights to `bfloat16` or `float16`, and update its config and index to match."""
    dtype = getattr(torch, dtype_name)
    stays_fp32 = _fp32_rule(folder, dtype)
    sizes = {}
    for path in folder.glob("*.safetensors"):
        tensors = load_file(path)
        for name, tensor in tensors.items():
            if str(tensor.dtype).removeprefix("torch.") in _CAST_DTYPES and not stays_fp32(name):
                tensors[name] = tensor.to(dtype)
        sizes[path.name] = sum(tensor.nbytes for tensor in tensors.values())
        path.write_bytes(save(tensors, metadata={"format": "pt"}))

    config = read_model_config(folder) | {"dtype": dtype_name}
    _set_dtype(config, dtype_name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    index_path = folder / "model.safetensors.index.json"
    if index_path.exists():
        index = json.loads(index_path.read_bytes())
        index["metadata"]["total_size"] = sum(sizes[file] for file in set(index["weight_map"].values()))
        index_path.write_text(json.dumps(index, indent=1))


def _fp32_rule(folder: Path, dtype: torch.dtype) -> Callable[[str], bool]:
    """Return a function that says whether transformers keeps a stored tensor in fp32 in a model of this dtype."""
    config = read_model_config(folder)
    architectures = config.get("architectures") or [""]
    model_class = getattr(transformers, architectures[0], None)
    if model_class is None or config["model_type"] not in transformers.CONFIG_MAPPING:
        return lambda name: False  # Its class is custom code, which an export does not run.

    # Only an instance has the lists of its submodels, such as an image-text model's language model.
    model_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = model_class._from_config(model_config, dtype=dtype, attn_implementation="eager")
    patterns = set(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        patterns.update(model._keep_in_fp32_modules or ())
    state = model.state_dict()
    conversions = get_model_conversion_mapping(model)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]

    def stays_fp32(name: str) -> bool:
        if name not in state:  # The patterns are for names in memory, which may differ from the published ones.
            name, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if name in state and state[name].dtype == torch.float32:  # The class creates it in fp32 whatever the dtype.
            return True
        return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)

    return stays_fp32


def _set_dtype(config: dict[str, Any], dtype_name: str) -> None:
    """Replace each dtype that a config or its sub-configs state. transformers 4 calls the key `torch_dtype`."""
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value in _CAST_DTYPES:
            config[key] = dtype_name
        elif isinstance(value, dict) and key != "quantization_config":
            _set_dtype(value, dtype_name)
