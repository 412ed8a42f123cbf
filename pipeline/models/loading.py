"""Building and loading models and tokenizers, and writing all of a model's folder but its weights."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from pipeline.data.chat import ChatFormat
from pipeline.data.order import seed_of
from pipeline.errors import UsageError
from pipeline.models.attention import attention_for
from pipeline.models.networks import LanguageModel, Network, Scorer
from pipeline.models.norms import quicken_norms
from pipeline.store.manifest import Product

# A parameter's fp32 value by name and shape, or None to leave it as built.
Weights = Callable[[str, torch.Size], Tensor | None]

_SCORE_HEAD = "score.weight"
_RESCALED_LOGITS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


def load_chat(folder: Path) -> ChatFormat:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load a tokenizer from {folder}: {error}") from None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return ChatFormat(tokenizer)


def tensors_in(folder: Path) -> Callable[[str], Tensor | None]:
    """Reads one tensor at a time from a folder's safetensors files."""
    places: dict[str, Path] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            places |= dict.fromkeys(file.keys(), path)

    def read(name: str) -> Tensor | None:
        if name not in places:
            return None
        with safe_open(places[name], "pt") as file:
            return file.get_tensor(name)

    return read


@dataclass(frozen=True)
class Blueprint:
    """A model that is yet to be built."""

    folder: Path  # Has its tokenizer and, unless it is new, its config and weights.
    product: Product
    new: dict[str, Any] | None = None  # The config of a model that starts from random weights.
    new_head: bool = False  # Whether a score head may be missing from the folder.
    seed: int = 0

    def restored(self, folder: Path) -> "Blueprint":
        return replace(self, folder=folder, new=None, new_head=False)

    @cached_property
    def chat(self) -> ChatFormat:
        return load_chat(self.folder)

    @cached_property
    def config(self) -> PreTrainedConfig:
        tokenizer = self.chat.tokenizer
        if self.new:
            config = AutoConfig.for_model(**self.new, eos_token_id=tokenizer.eos_token_id)
        else:
            try:
                config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            except (OSError, ValueError) as error:
                raise UsageError(f"Cannot load a model from {self.folder}: {error}") from None
        config.pad_token_id = tokenizer.pad_token_id
        if self.new_head:
            config.num_labels = 1
        if self.product == "reward" and config.num_labels != 1:
            raise UsageError(f"{self.folder} has no reward head: a reward model is a classifier with one label.")
        return config

    @property
    def context(self) -> int:
        return self.config.max_position_embeddings

    @cached_property
    def parameters(self) -> int:
        with torch.device("meta"):
            return self._family.from_config(copy.deepcopy(self.config)).num_parameters()

    @property
    def _family(self) -> Any:
        return AutoModelForSequenceClassification if self.product == "reward" else AutoModelForCausalLM

    def build(self, dtype: torch.dtype) -> Network:
        """The network, with dropout off. What is new in it has no set value until `weights` is loaded."""
        options = {"dtype": dtype, "attn_implementation": attention_for(self.config)}
        if self.new:
            model = self._family.from_config(copy.deepcopy(self.config), **options)
        else:
            model = self._load(options)
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            if hasattr(module, "attention_dropout"):
                module.attention_dropout = 0.0
        # Or else EOS, where it is also the pad token, would get no gradient as an input.
        model.get_input_embeddings().padding_idx = None
        quicken_norms(model)
        return self._wrap(model)

    def weights(self, network: Network) -> Weights:
        """Values in full precision. New ones are keyed by name, so they do not depend on how the model is sharded."""
        stored = tensors_in(self.folder)
        prefix = f"{network.model.base_model_prefix}."

        def value(name: str, shape: torch.Size) -> Tensor | None:
            found = stored(name)
            found = stored(name.removeprefix(prefix)) if found is None else found
            if found is not None:
                return found.float()
            if len(shape) > 1 and (self.new or name == _SCORE_HEAD):
                noise = torch.Generator().manual_seed(seed_of((self.seed, "weights", name)))
                return torch.randn(shape, generator=noise) * self.config.initializer_range
            return None

        return value

    def frozen(self, dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> Any:
        """The whole model on one device, for inference."""
        return self.build(dtype).to(device).requires_grad_(False).eval()

    def describe(self, network: Network, folder: Path) -> None:
        """Write the config and the tokenizer that go with fp32 weights."""
        config = copy.deepcopy(network.model.config)
        config.architectures = [type(network.model).__name__]
        config.dtype = torch.float32
        config.only_pretrained = self.product == "base"
        config.save_pretrained(folder)
        self.chat.tokenizer.save_pretrained(folder)
        if self.product != "reward":
            GenerationConfig(eos_token_id=self.stop_ids, pad_token_id=config.pad_token_id).save_pretrained(folder)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every token that ends a reply."""
        path = self.folder / "generation_config.json"
        listed = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
        listed = [listed] if isinstance(listed, int) else listed or []
        return list(dict.fromkeys([*self.chat.stop_ids, *listed]))

    def _load(self, options: dict[str, Any]) -> PreTrainedModel:
        try:
            model, report = self._family.from_pretrained(
                self.folder,
                config=copy.deepcopy(self.config),
                use_safetensors=True,
                trust_remote_code=False,
                # By default it would swap layers for kernels from the Hub, and a resume would differ from a new model.
                use_kernels=False,
                output_loading_info=True,
                **options,
            )
        except (OSError, ValueError, SafetensorError) as error:
            raise UsageError(f"Cannot load a model from {self.folder}: {error}") from None
        missing = set(report["missing_keys"]) - ({_SCORE_HEAD} if self.new_head else set())
        if _SCORE_HEAD in missing:
            raise UsageError(f"{self.folder} has no reward head: its weights lack `{_SCORE_HEAD}`.")
        if missing:
            raise UsageError(f"{self.folder} lacks some of its weights, such as `{min(missing)}`.")
        return model

    def _wrap(self, model: PreTrainedModel) -> Network:
        if self.product == "reward":
            if not hasattr(model, "score"):
                raise UsageError(f"{self.folder} is not a decoder with a score head, as a reward model must be.")
            return Scorer(model)
        rescaled = any(getattr(model.config, key, None) not in (None, 1) for key in _RESCALED_LOGITS)
        if rescaled or model.get_output_embeddings().bias is not None:
            raise UsageError(f"{self.folder} biases, scales or caps its logits, and Baton's head is a plain product.")
        return LanguageModel(model)
