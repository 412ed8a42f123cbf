"""LoRA (Hu et al., 2021), by injecting PEFT's layers into the stock model. PEFT is imported lazily."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pipeline.config.stage import Lora
from pipeline.core.errors import UsageError, suggest

FOLDER = "adapter"

_LORA_A, _LORA_B, _BASE_LAYER = ".lora_A.default.weight", ".lora_B.default.weight", ".base_layer"


def adapt(model: PreTrainedModel, settings: Lora, embeddings: bool) -> None:
    """Inject LoRA layers, and freeze everything but them, any score head and, if `embeddings`, the embeddings."""
    from peft import LoraConfig, inject_adapter_in_model

    modules = model.base_model.named_modules()
    linear = {name.rpartition(".")[2]: layer for name, layer in modules if isinstance(layer, nn.Linear | Conv1D)}
    for name in sorted(set(settings.targets) - linear.keys()):
        raise UsageError(f"`lora.targets` names `{name}`, and the model has no such layer. {suggest(name, linear)}")
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=sorted(settings.targets or linear),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear.values()),
    )
    inject_adapter_in_model(config, model)
    embedding_layers = [model.get_input_embeddings(), model.get_output_embeddings()] if embeddings else []
    for module in filter(None, [*embedding_layers, getattr(model, "score", None)]):
        module.requires_grad_(True)


@contextmanager
def adapter_disabled(model: nn.Module) -> Iterator[None]:
    """Temporarily disable the adapter, so that the model behaves as it did before training."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    # PEFT's `enable_adapters` would also change `requires_grad`, which the training engine relies on.
    for layer in layers:
        layer._disable_adapters = True  # type: ignore[assignment]
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False  # type: ignore[assignment]


def has_fused_experts(model: nn.Module) -> bool:
    """Whether a mixture of experts keeps its experts in stacked tensors, which are not linear layers to adapt."""
    return any(
        "experts" in name and list(module.parameters(recurse=False)) and not isinstance(module, nn.Linear)
        for name, module in model.named_modules()
    )


def is_factor(name: str) -> bool:
    """Whether the parameter is one of the low-rank factors, A or B."""
    return name.endswith((_LORA_A, _LORA_B))


def initial_value(name: str, shape: torch.Size, rng: torch.Generator) -> Tensor:
    """Initialise a factor as PEFT does: A is Kaiming-uniform and B is zero, so the update starts at zero."""
    if name.endswith(_LORA_B):
        return torch.zeros(shape)
    return (2 * torch.rand(shape, generator=rng) - 1) / shape[1] ** 0.5


def base_name(name: str) -> str:
    """The parameter's name in the model without LoRA."""
    return name.replace(_BASE_LAYER, "")


def peft_name(name: str) -> str:
    """The parameter's name in PEFT's adapter files."""
    return f"base_model.model.{name.replace('.default.', '.')}"


def factors_of(name: str) -> list[str]:
    """The names of the factors A and B that adapt this parameter, if it has any."""
    layer = name.removesuffix(f"{_BASE_LAYER}.weight")
    return [] if layer == name else [layer + _LORA_A, layer + _LORA_B]


def merged(model: PreTrainedModel, name: str, frozen: Tensor, *factors: Tensor) -> Tensor:
    """Merge the factors A and B, if there are any, into a frozen parameter: W + (alpha / r) * B @ A, in fp32."""
    if not factors:
        return frozen.float()
    (a, b), config = factors, model.peft_config["default"]
    update = b @ a * (config.lora_alpha / config.r)
    transposed = isinstance(model.get_submodule(name.removesuffix(".weight")), Conv1D)
    return frozen + (update.T if transposed else update)


def save_config(model: PreTrainedModel, folder: Path) -> None:
    """Write adapter_config.json. PEFT's own writer orders the target modules differently in each process."""
    config = model.peft_config["default"]
    fields = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if hasattr(model, "score") else "CAUSAL_LM",
        "r": config.r,
        "lora_alpha": config.lora_alpha,
        "target_modules": sorted(config.target_modules),
        "fan_in_fan_out": config.fan_in_fan_out,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(fields, indent=1))
