"""LoRA (Hu et al., 2021), by injecting PEFT's layers into the stock model. PEFT is imported lazily."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pipeline.config.stage import Lora
from pipeline.core.devices import to_device
from pipeline.core.errors import UsageError, one_line, suggest
from pipeline.models.classes import text_decoder

FOLDER = "adapter"

_LORA_A = ".lora_A.default.weight"
_LORA_B = ".lora_B.default.weight"
_BASE_LAYER = ".base_layer"


def adapt(model: PreTrainedModel, settings: Lora) -> None:
    """Inject LoRA layers into the text's transformer blocks, and freeze everything but them and any score head."""
    from peft import LoraConfig, inject_adapter_in_model

    decoder = text_decoder(model)
    heads = [model.get_output_embeddings(), getattr(model, "score", None)]
    layers = {name: layer for name, layer in decoder.named_modules() if _is_linear(layer) and layer not in heads}
    short_names = set(map(_short_name, layers))
    unknown = sorted(set(settings.targets) - short_names)
    if unknown:
        raise UsageError(
            f"`lora.targets` names `{unknown[0]}`, and the model has no such layer. {suggest(unknown[0], short_names)}"
        )
    chosen = set(settings.targets or short_names)
    adapted = {layer for name, layer in layers.items() if _short_name(name) in chosen}
    # PEFT matches the end of a name. Full names are needed if other modules, as in a vision tower, would match too.
    matched = {layer for name, layer in model.named_modules() if _short_name(name) in chosen}
    if matched == adapted:
        targets = chosen
    else:
        targets = {name for name, layer in model.named_modules() if layer in adapted}
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=sorted(targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in adapted),
    )
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        raise UsageError(f"PEFT cannot adapt this model: {one_line(error)} Name other `lora.targets`.") from None
    if hasattr(model, "score"):
        model.score.requires_grad_(True)


def _short_name(module_name: str) -> str:
    """The last part of a module's name, such as `q_proj`."""
    return module_name.rpartition(".")[2]


def _is_linear(layer: nn.Module) -> bool:
    """Some subclasses of `nn.Linear` are more than a plain matmul: routers, and block-diagonal projections."""
    return isinstance(layer, nn.Linear | Conv1D) and not re.search("Router|Gate|Grouped", type(layer).__name__)


def train_embeddings(model: PreTrainedModel, tokens: Sequence[int] | None) -> None:
    """Train the input and output embeddings too: only the rows of `tokens`, if there are any."""

    def mask_gradient(gradient: Tensor) -> Tensor:
        assert tokens
        rows = to_device(np.array(tokens), gradient.device)
        return torch.zeros_like(gradient).index_copy_(0, rows, gradient[rows])

    layers = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    for parameter in dict.fromkeys(parameter for layer in layers for parameter in layer.parameters()):
        parameter.requires_grad_(True)
        if tokens:
            parameter.register_hook(mask_gradient)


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
    a, b = factors
    config = model.peft_config["default"]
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
