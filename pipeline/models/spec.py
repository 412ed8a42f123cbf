"""Model specs: building a model, initialising its weights, and saving its config and tokenizer."""

import copy
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D
from transformers.utils import GENERATION_CONFIG_NAME

from pipeline.config.shapes import Dimensions
from pipeline.config.stage import Lora
from pipeline.core import fallbacks
from pipeline.core.devices import CPU
from pipeline.core.errors import UsageError
from pipeline.core.rng import seed_of
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.models import lora
from pipeline.models.fast_paths import FastPaths, choose_fast_paths
from pipeline.models.loading import SCORE_HEAD, generation_settings, load_chat, load_config, load_model, tensors_in
from pipeline.models.model import Model
from pipeline.store.folders import custom_code_files, has_chat_template, save_tokenizer, trust_remote_code
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Product, Snapshot

# Maps a parameter's name and shape to its fp32 value, or to None to leave it as built.
Weights = Callable[[str, torch.Size], Tensor | None]

_CONTEXT_IF_UNBOUNDED = 4096
_NEW_TOKEN_NOISE_SCALE = 0.1


@dataclass(frozen=True)
class ModelSpec:
    """Everything needed to build a model, without its weights in memory."""

    folder: Path  # Holds the tokenizer and, unless `new` is set, the config and weights.
    product: Product
    new: dict[str, Any] | None = None  # The config of a model that starts from random weights.
    new_head: bool = False  # Whether a score head may be missing from the folder.
    seed: int = 0
    template: str | None = None  # The chat template to use if the model has none.
    vocabulary: Path | None = None  # A folder whose tokenizer replaces the one in `folder`.
    lora: Lora | None = None
    adapter: Path | None = None  # The folder of a saved LoRA adapter to resume from.
    initial_stds: tuple[float, float] | None = None  # A new model's, for linear layers and for embeddings.

    def restored(self, folder: Path) -> "ModelSpec":
        """Return the spec that loads this model from the checkpoint in `folder`."""
        if self.lora:  # The base weights cannot be recovered from the merged ones.
            return replace(self, adapter=folder / lora.FOLDER)
        return replace(self, folder=folder, new=None, new_head=False, vocabulary=None)

    @cached_property
    def chat(self) -> ChatTokenizer:
        eos_ids = generation_settings(self.folder).get("eos_token_id")
        stop_ids = [eos_ids] if isinstance(eos_ids, int) else eos_ids or []
        return load_chat(self.vocabulary or self.folder, self.template, stop_ids)

    @cached_property
    def config(self) -> PreTrainedConfig:
        tokenizer = self.chat.tokenizer
        if self.new:
            with _config_errors():
                tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
                config = AutoConfig.for_model(**self.new, **tokens)
        else:
            config = load_config(self.folder)
        config.pad_token_id = tokenizer.pad_token_id
        if self.new_head:
            config.num_labels = 1
        if self.product == "reward" and config.num_labels != 1:
            raise UsageError(f"{self.folder} has no reward head: a reward model is a classifier with one label.")
        return config

    @property
    def adds_turn_tokens(self) -> bool:
        return self.template == DEFAULT_CHAT_TEMPLATE and not has_chat_template(self.folder)

    @property
    def needs_new_embeddings(self) -> bool:
        """Whether the tokenizer has gained tokens for which the model has no embeddings yet."""
        tokens_added = self.vocabulary or self.template == DEFAULT_CHAT_TEMPLATE
        return bool(tokens_added) and len(self.chat.tokenizer) > self.config.get_text_config().vocab_size

    @property
    def context(self) -> int:
        """The context length, in tokens."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or _CONTEXT_IF_UNBOUNDED

    @cached_property
    def parameters(self) -> int:
        """The parameter count, from a model built on the meta device."""
        with torch.device("meta"), _config_errors():
            return self._auto_class.from_config(
                copy.deepcopy(self.config), trust_remote_code=trust_remote_code()
            ).num_parameters()

    @property
    def dimensions(self) -> Dimensions:
        config = self.config.get_text_config()
        # A state-space model has no heads, and some models have no maximum length.
        common = {key: getattr(config, key, 1) for key in ("num_hidden_layers", "hidden_size", "num_attention_heads")}
        dimensions = Dimensions.of(config.to_dict() | common | {"max_position_embeddings": self.context})
        assert dimensions
        return replace(dimensions, parameters=self.parameters)

    @property
    def _auto_class(self) -> Any:
        if self.config.is_encoder_decoder:
            raise UsageError(
                f"{self.config.model_type} is an encoder-decoder model, which only `baton generate` supports."
            )
        if type(self.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(self.config, "is_decoder", False):
            raise UsageError(
                f"{self.config.model_type} attends to both sides (a masked LM). Baton needs a causal language model."
            )
        return AutoModelForSequenceClassification if self.product == "reward" else AutoModelForCausalLM

    def build(
        self, dtype: torch.dtype, device: torch.device = CPU, sharding: AbstractContextManager[None] | None = None
    ) -> Model:
        """Build the model on the device, with dropout disabled and with the fast paths that pass their check.

        Within `sharding`, transformers builds only this rank's shards. New parameters have arbitrary values until
        `weights` is loaded.
        """
        paths = self.fast_paths(dtype, device)
        for path in (*paths.enabled, *paths.fallbacks):
            fallbacks.record(path, paths.fallbacks.get(path))
        with sharding or nullcontext():
            model = (self._new_model if self.new else self._load_pretrained)(dtype, CPU if sharding else device)
            if self.lora:
                # Added turn tokens need trainable embeddings even if they fit in spare rows, which are untrained too.
                lora.adapt(model, self.lora, embeddings=self.adds_turn_tokens)
        if self.product == "reward" and not hasattr(model, "score"):
            raise UsageError(f"{self.folder} is not a decoder with a score head, as a reward model must be.")
        return paths.apply(model, scores=self.product == "reward")

    def fast_paths(self, dtype: torch.dtype, device: torch.device) -> FastPaths:
        return choose_fast_paths(self._auto_class, self.config, self.product == "reward", dtype, device)

    def _new_model(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        torch.manual_seed(seed_of((self.seed, "weights")))
        with device:
            return self._auto_class.from_config(
                copy.deepcopy(self.config), trust_remote_code=trust_remote_code(), dtype=dtype
            )

    def _load_pretrained(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        config = copy.deepcopy(self.config)
        if self.needs_new_embeddings:
            config.pad_token_id = None  # It may be a new token, out of range until the embeddings are resized.
        model = load_model(self._auto_class, self.folder, self.new_head, device, config=config, dtype=dtype)
        if self.needs_new_embeddings:
            model.resize_token_embeddings(len(self.chat.tokenizer), mean_resizing=False)
            model.config.pad_token_id = self.config.pad_token_id
        return model

    def weights(self, model: Model) -> Weights:
        """Return a function that gives each parameter's initial value in fp32.

        New parameters are seeded by name, so they do not depend on how the model is sharded. Only the matrices of
        linear and embedding layers are drawn here. Others may need a special initialisation, so they stay as built.
        """
        read_stored = tensors_in(self.folder)
        read_adapter = tensors_in(self.adapter) if self.adapter else lambda _: None
        prefix = f"{model.hf_model.base_model_prefix}."

        def value(name: str, shape: torch.Size) -> Tensor | None:
            rng = torch.Generator().manual_seed(seed_of((self.seed, "weights", name)))
            for read, key in (
                (read_adapter, lora.peft_name(name)),
                (read_stored, name),
                (read_stored, name.removeprefix(prefix)),
            ):
                if (found := read(key)) is not None:
                    return _with_new_rows(found.float(), shape[0], rng) if self.needs_new_embeddings else found.float()
            if lora.is_factor(name):
                return lora.initial_value(name, shape, rng)
            layer = model.hf_model.get_submodule(name.rpartition(".")[0])
            is_standard_layer = isinstance(layer, nn.Linear | nn.Embedding | Conv1D)
            if len(shape) > 1 and is_standard_layer and (self.new or name == SCORE_HEAD):
                stds = self.initial_stds or (getattr(self.config, "initializer_range", 0.02),) * 2
                return torch.randn(shape, generator=rng) * stds[isinstance(layer, nn.Embedding)]
            return None

        return value

    def transformers_model(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        """Load the unmodified transformers model, for inference."""
        auto_class = AutoModelForSeq2SeqLM if self.config.is_encoder_decoder else self._auto_class
        return load_model(auto_class, self.folder, device=device, dtype=dtype).eval()

    def save_config_and_tokenizer(self, model: Model, folder: Path) -> None:
        """Save the config, the tokenizer and the starting model's generation settings, beside fp32 weights."""
        config = copy.deepcopy(model.hf_model.config)
        config.architectures = [type(model.hf_model).__name__]
        config.dtype = torch.float32
        config.only_pretrained = self.product == "base"
        config.save_pretrained(folder)
        save_tokenizer(self.chat.tokenizer, folder)
        for path in custom_code_files(self.folder):
            shutil.copyfile(path, folder / path.name)
        if self.product != "reward":
            # Not by `save_pretrained`, which refuses settings that many published models have.
            tokens = GenerationConfig(eos_token_id=self.stop_ids, pad_token_id=config.pad_token_id).to_diff_dict()
            settings = json.dumps(generation_settings(self.folder) | tokens, indent=2, sort_keys=True)
            (folder / GENERATION_CONFIG_NAME).write_text(settings + "\n")

    @property
    def stop_ids(self) -> list[int]:
        """The ids of all the tokens that end a completion."""
        return self.chat.stop_ids


def corpus_for(model: ModelSpec, corpus: Stored) -> Snapshot:
    """Return the corpus's snapshot, after checking that its token ids match the model's vocabulary.

    The corpus's tokenizer may have special tokens that the model lacks.
    """
    model_vocab, tokenizer = model.chat.tokenizer.get_vocab(), load_chat(corpus.folder()).tokenizer
    added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    if any(
        model_vocab.get(token) != index
        for token, index in tokenizer.get_vocab().items()
        if token not in added - model_vocab.keys()
    ):
        raise UsageError(
            f"{corpus.name} was tokenized with another vocabulary than the model's. "
            "Give the tokenize stage that model as its `tokenizer`."
        )
    return corpus.snapshot


def _with_new_rows(embeddings: Tensor, rows: int, rng: torch.Generator) -> Tensor:
    """Extend an embedding matrix. New rows start near the mean, so new tokens take little probability from the rest."""
    if rows == len(embeddings):
        return embeddings
    offsets = torch.randn((rows - len(embeddings), *embeddings.shape[1:]), generator=rng) * embeddings.std(0)
    return torch.cat([embeddings, embeddings.mean(0) + _NEW_TOKEN_NOISE_SCALE * offsets])


@contextmanager
def _config_errors() -> Iterator[None]:
    """Report any failure to build from a config as a `UsageError`."""
    try:
        yield
    except Exception as error:  # A config's validators and a model's layers raise errors of all kinds.
        raise UsageError(f"transformers cannot build a causal model from `model`: {error!s:.300}") from None
