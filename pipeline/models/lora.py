"""LoRA (Hu et al., 2021) through PEFT's layers, set into the stock model. PEFT is imported only where it is used."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pipeline.config.stage import Lora
from pipeline.core.errors import UsageError, suggest

FOLDER = "adapter"

_DOWN, _UP, _FROZEN = ".lora_A.default.weight", ".lora_B.default.weight", ".base_layer"


def adapt(model: PreTrainedModel, settings: Lora, embeddings: bool) -> None:
    """Freeze all but the adapter, a score head and, if asked, the embeddings."""
    from peft import LoraConfig, inject_adapter_in_model

    inner = model.base_model.named_modules()
    linear = {name.rpartition(".")[2]: layer for name, layer in inner if isinstance(layer, nn.Linear | Conv1D)}
    for name in sorted(set(settings.targets) - linear.keys()):
        raise UsageError(f"`lora.targets` names `{name}`, and the model has no such layer. {suggest(name, linear)}")
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=sorted(settings.targets or linear),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear.values()),
    )
    inject_adapter_in_model(config, model)
    whole = [model.get_input_embeddings(), model.get_output_embeddings()] if embeddings else []
    for module in filter(None, [*whole, getattr(model, "score", None)]):
        module.requires_grad_(True)


@contextmanager
def adapter_disabled(model: nn.Module) -> Iterator[None]:
    """The model as it was before training."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    # Not `enable_adapters`, which also changes what needs a gradient, under the engine's feet.
    for layer in layers:
        layer._disable_adapters = True  # type: ignore[assignment]
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False  # type: ignore[assignment]


def is_factor(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def initial_value(name: str, shape: torch.Size, noise: torch.Generator) -> Tensor:
    """As PEFT draws them, so that the update starts at zero."""
    return torch.zeros(shape) if name.endswith(_UP) else (2 * torch.rand(shape, generator=noise) - 1) / shape[1] ** 0.5


def base_name(name: str) -> str:
    return name.replace(_FROZEN, "")


def peft_name(name: str) -> str:
    """As in the files that PEFT loads."""
    return f"base_model.model.{name.replace('.default.', '.')}"


def merged(model: PreTrainedModel, name: str, frozen: Tensor, trained: Callable[[str], Tensor]) -> Tensor:
    """A frozen parameter with its update, if it has one."""
    if not name.endswith(f"{_FROZEN}.weight"):
        return frozen
    layer, config = name.removesuffix(f"{_FROZEN}.weight"), model.peft_config["default"]
    update = trained(layer + _UP) @ trained(layer + _DOWN) * (config.lora_alpha / config.r)
    transposed = isinstance(model.get_submodule(layer + _FROZEN), Conv1D)
    return frozen.to(update.device) + (update.T if transposed else update)


def describe(model: PreTrainedModel, folder: Path) -> None:
    """Not by PEFT's own writer, whose order of targets differs from one process to the next."""
    config = model.peft_config["default"]
    written = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if hasattr(model, "score") else "CAUSAL_LM",
        "r": config.r,
        "lora_alpha": config.lora_alpha,
        "target_modules": sorted(config.target_modules),
        "fan_in_fan_out": config.fan_in_fan_out,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(written, indent=1))
