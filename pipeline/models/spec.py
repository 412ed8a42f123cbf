"""A model spec: where a model's config, tokenizer and weights come from, and how to build it from them.

A spec is cheap. It holds no weights, so plans and checks can ask it for a model's size and shapes. The "source" is the
folder that a model starts from, and a "stock" model is transformers' own, before Baton's fast paths are applied.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedConfig,
    PreTrainedModel,
)

from pipeline.config.shapes import Dimensions
from pipeline.config.stage import Lora
from pipeline.core import fallbacks
from pipeline.core.devices import CPU
from pipeline.core.errors import UsageError
from pipeline.core.rng import seed_of
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.models import lora, turn_tokens
from pipeline.models.classes import auto_class_for, freeze_other_modalities, set_pad_token, uniform_setting
from pipeline.models.conversion import Publisher, StoredWeights
from pipeline.models.fast_paths import FastPaths, choose_fast_paths
from pipeline.models.loading import ChosenTemplate, declared_stop_ids, load_chat, load_config, load_model
from pipeline.models.model import Model
from pipeline.models.rewriting import merged_folder, rewritten_folder
from pipeline.store.folders import ADAPTER_CONFIG, has_chat_template, trust_remote_code
from pipeline.store.manifest import Product

_CONTEXT_IF_UNBOUNDED = 4096
# The formats that transformers can dequantise as it loads them, on any device.
DEQUANTISED = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}


class SavedWeights(NamedTuple):
    """The folder of a checkpoint's weights, which replace the source's."""

    folder: Path
    is_converted: bool = True  # Whether they have the published names. If not, they have those in memory.


@dataclass(frozen=True)
class ModelSpec:
    """Everything needed to build a model, without its weights in memory."""

    folder: Path  # The source. It holds the tokenizer and, unless `new` is set, the config and weights.
    product: Product
    new: dict[str, Any] | None = None  # The config of a model that starts from random weights.
    new_head: bool = False  # Whether a score head may be missing from the folder.
    seed: int = 0
    template: str | None = None  # The chat template to use if the model has none.
    chosen_template: ChosenTemplate | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)  # The stage's `chat_template_kwargs`.
    vocabulary: Path | None = None  # A folder whose tokenizer replaces the one in `folder`.
    config_changes: Mapping[str, Any] = field(default_factory=dict)  # To the source's context and RoPE base.
    lora: Lora | None = None
    trained_tokens: tuple[int, ...] = ()  # With LoRA, those whose embeddings are trained too.
    checkpoint: SavedWeights | None = None
    initial_stds: tuple[float, float] | None = None  # A new model's, for linear layers and for embeddings.

    @cached_property
    def chat(self) -> ChatTokenizer:
        stop_ids = declared_stop_ids(self.folder)
        folder = self.vocabulary or self.folder
        return load_chat(folder, self.template, stop_ids, self.chosen_template, self.template_variables)

    @property
    def stop_ids(self) -> list[int]:
        """The ids of all the tokens that end a completion."""
        return self.chat.stop_ids

    @cached_property
    def config(self) -> PreTrainedConfig:
        tokenizer = self.chat.tokenizer
        if self.new:
            with _config_errors():
                tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
                config = AutoConfig.for_model(**self.new, **tokens)
        else:
            config = load_config(self.folder)
        _change_positions(config.get_text_config(), self.config_changes)
        # Some tokenizer classes add a pad token of their own, which the model may have no embedding for.
        pad_has_embedding = (tokenizer.pad_token_id or 0) < getattr(config.get_text_config(), "vocab_size", 0)
        if self._may_gain_tokens or pad_has_embedding:
            set_pad_token(config, tokenizer.pad_token_id)
        if self.new_head:
            config.num_labels = 1
        if self.product == "reward" and config.num_labels != 1:
            raise UsageError(f"{self.folder} has no reward head: a reward model is a classifier with one label.")
        return config

    @property
    def quantisation(self) -> str | None:
        settings = getattr(self.config, "quantization_config", None)
        if not settings:
            settings = getattr(self.config.get_text_config(), "quantization_config", None)
        return settings.get("quant_method", "bitsandbytes") if settings else None

    @cached_property
    def adds_turn_tokens(self) -> bool:
        if self.chosen_template:
            return len(self.chat.tokenizer) > len(load_chat(self.folder).tokenizer)
        return self.template == DEFAULT_CHAT_TEMPLATE and not has_chat_template(self.folder)

    @property
    def _may_gain_tokens(self) -> bool:
        return bool(self.vocabulary) or self.template == DEFAULT_CHAT_TEMPLATE

    @property
    def needs_new_embeddings(self) -> bool:
        """Whether the tokenizer has gained tokens for which the model has no embeddings yet."""
        return self._may_gain_tokens and len(self.chat.tokenizer) > self.config.get_text_config().vocab_size

    def untrained_turn_tokens(self) -> tuple[int, ...]:
        """The chat template's tokens whose input or output embedding the source has never trained."""
        if self.new:
            return ()
        # Quantisers leave the embeddings as they are, so these can be read even where the other tensors cannot.
        vocab_size = self.config.get_text_config().vocab_size
        stored = self.stored or StoredWeights.in_folder(self.skeleton, self.weights_folder, with_rows=vocab_size)
        names = {parameter: name for name, parameter in self.skeleton.named_parameters()}
        layers = [self.skeleton.get_input_embeddings(), self.skeleton.get_output_embeddings()]
        candidates = turn_tokens.turn_tokens(self.chat)
        untrained: set[int] = set()
        for name in {names[layer.weight] for layer in layers if layer}:
            embeddings = stored.read(name)
            if embeddings is not None:
                untrained.update(turn_tokens.untrained(candidates, embeddings))
        return tuple(sorted(untrained))

    @property
    def context(self) -> int:
        """The context length, in tokens."""
        return _context(self.config)

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model on the meta device, as it will be saved."""
        config = self.config_to_build()
        if self.needs_new_embeddings:
            config.get_text_config().vocab_size = len(self.chat.tokenizer)
        return _skeleton(self.auto_class, config)

    @cached_property
    def parameters(self) -> int:
        return self.skeleton.num_parameters()

    @property
    def dimensions(self) -> Dimensions:
        return _dimensions(self.config, self.parameters)

    @property
    def auto_class(self) -> Any:
        return auto_class_for(self.config, scores=self.product == "reward")

    @cached_property
    def weights_folder(self) -> Path:
        """The source's weights, with any adapter that it has merged in."""
        if not (self.folder / ADAPTER_CONFIG).exists():
            return self.folder
        source_has_score_head = self.product == "reward" and not self.new_head
        return merged_folder(self.folder, auto_class_for(self.config, scores=source_has_score_head))

    @cached_property
    def stored(self) -> StoredWeights | None:
        """The source's tensors in full precision. None if there are none, or if only transformers can read them."""
        if self.new or self.quantisation:
            return None
        return StoredWeights.in_folder(self.skeleton, self.weights_folder)

    @cached_property
    def publisher(self) -> Publisher:
        return Publisher(self.skeleton, self.stored)

    def config_to_build(self) -> PreTrainedConfig:
        """A copy of the config, for a model that is not quantised."""
        config = copy.deepcopy(self.config)
        vars(config).pop("quantization_config", None)
        vars(config.get_text_config()).pop("quantization_config", None)
        return config

    def build(
        self,
        dtype: torch.dtype,
        device: torch.device = CPU,
        sharding: AbstractContextManager[None] | None = None,
        inspect: Callable[[PreTrainedModel], None] | None = None,
    ) -> Model:
        """Build the model on the device, with dropout disabled and with the fast paths that pass their check.

        Within `sharding`, transformers builds only this rank's shards. `inspect` sees the stock model as it was loaded.
        New parameters have arbitrary values until their `InitialWeights` are loaded.
        """
        paths = self.fast_paths(dtype, device)
        for path in (*paths.enabled, *paths.fallbacks):
            fallbacks.record(path, paths.fallbacks.get(path))
        folder = None if self.new else self.weights_folder
        if sharding and self.quantisation and folder == self.folder:  # transformers shards no quantised model.
            folder = self._dequantised_folder(dtype)
        with sharding or nullcontext():
            load_device = CPU if sharding else device
            model = self._load(folder, dtype, load_device) if folder else self._new_model(dtype, load_device)
            for buffer in model.buffers():
                buffer.data = buffer.data.to(device)
            if inspect:
                inspect(model)
            self.choose_trained_parameters(model)
        return paths.apply(model, scores=self.product == "reward")

    def check_score_head(self, model: PreTrainedModel) -> None:
        if self.product == "reward" and not hasattr(model, "score"):
            raise UsageError(f"{self.folder} is not a decoder with a score head, as a reward model must be.")

    def choose_trained_parameters(self, model: PreTrainedModel) -> None:
        self.check_score_head(model)
        freeze_other_modalities(model)
        if not self.lora:
            return
        lora.adapt(model, self.lora, self._saved_expert_targets)
        if self.adds_turn_tokens:  # Even if they fit in the embedding's spare rows, which are untrained too.
            lora.train_embeddings(model, None)
        elif self.trained_tokens:
            lora.train_embeddings(model, self.trained_tokens)

    @cached_property
    def _saved_expert_targets(self) -> list[str] | None:
        """A resumed adapter keeps the experts that it has. This is cached, since its checkpoint may be pruned."""
        return lora.saved_expert_targets(self.checkpoint.folder) if self.checkpoint else None

    def fast_paths(self, dtype: torch.dtype, device: torch.device) -> FastPaths:
        return choose_fast_paths(self.auto_class, self.config_to_build(), self.product == "reward", dtype, device)

    def _new_model(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        torch.manual_seed(seed_of((self.seed, "weights")))
        with device:
            return self.auto_class.from_config(
                self.config_to_build(), trust_remote_code=trust_remote_code(), dtype=dtype
            )

    def _load(self, folder: Path, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        config = copy.deepcopy(self.config) if folder == self.folder else self.config_to_build()
        if self.needs_new_embeddings:
            set_pad_token(config, None)  # It may be a new token, out of range until the embeddings are resized.
        if self.new_head or self.needs_new_embeddings:  # transformers initialises them, and all ranks must agree.
            torch.manual_seed(seed_of((self.seed, "weights")))
        model = self.from_pretrained(folder, device=device, config=config, dtype=dtype)
        if self.needs_new_embeddings:
            model.resize_token_embeddings(len(self.chat.tokenizer), mean_resizing=False)
            set_pad_token(model.config, self.config.pad_token_id)
        return model

    def from_pretrained(self, folder: Path | None = None, **options: Any) -> PreTrainedModel:
        """Load the stock model in floating point, from the source's weights or from a rewritten `folder` of them."""
        folder = folder or self.weights_folder
        if folder == self.folder and self.quantisation in DEQUANTISED:
            options.setdefault("quantization_config", DEQUANTISED[self.quantisation](dequantize=True))
        return load_model(self.auto_class, folder, self.new_head, **options)

    def _dequantised_folder(self, dtype: torch.dtype) -> Path:
        config = copy.deepcopy(self.config)
        set_pad_token(config, None)
        load = partial(self.from_pretrained, self.folder, config=config, dtype=dtype)
        return rewritten_folder(self.folder, f"{self.auto_class.__name__} {dtype}", load)

    def transformers_model(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        """Load the unmodified transformers model, for inference."""
        auto_class = AutoModelForSeq2SeqLM if self.config.is_encoder_decoder else self.auto_class
        return load_model(auto_class, self.folder, device=device, dtype=dtype).eval()


def new_model_dimensions(settings: Mapping[str, Any]) -> Dimensions:
    """The dimensions of a model that is to be built from this config, before it has a tokenizer."""
    with _config_errors():  # Some families need these tokens, and their default ids may be beyond the vocabulary.
        config = AutoConfig.for_model(**settings, bos_token_id=0, eos_token_id=0)
        set_pad_token(config, 0)
    return _dimensions(config, _skeleton(auto_class_for(config, scores=False), config).num_parameters())


def _skeleton(auto_class: Any, config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"), _config_errors():
        return auto_class.from_config(config, trust_remote_code=trust_remote_code())


def _context(config: PreTrainedConfig) -> int:
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return context if context > 0 else _CONTEXT_IF_UNBOUNDED


def _dimensions(config: PreTrainedConfig, parameters: int) -> Dimensions:
    text_config = config.get_text_config()
    # A state-space model has no heads, and some models have no maximum length.
    keys = ("num_hidden_layers", "hidden_size", "num_attention_heads")
    common = {key: uniform_setting(text_config, key, vars(text_config).get(key, 1)) for key in keys}
    dimensions = Dimensions.of(text_config.to_dict() | common | {"max_position_embeddings": _context(config)})
    if not dimensions:
        raise UsageError(f"The config of {config.model_type} does not give its layers, width and vocabulary.")
    return replace(dimensions, parameters=parameters)


def _change_positions(config: PreTrainedConfig, changes: Mapping[str, Any]) -> None:
    if not changes:
        return
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        raise UsageError(f"{config.model_type} has no rotary position embeddings, so its context cannot be changed.")
    config.max_position_embeddings = changes.get("max_position_embeddings", config.max_position_embeddings)
    if "rope_theta" in changes:
        # If each layer type has its own RoPE base, only the full-attention layers need a larger one.
        rope.get("full_attention", rope)["rope_theta"] = changes["rope_theta"]


@contextmanager
def _config_errors() -> Iterator[None]:
    """Report any failure to build from a config as a `UsageError`."""
    try:
        yield
    except Exception as error:  # A config's validators and a model's layers raise errors of all kinds.
        raise UsageError(f"transformers cannot build a causal model from its config: {error!s:.300}") from None
