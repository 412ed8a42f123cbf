"""Building a model, and writing all of its folder but the weights."""

import copy
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

from pipeline.config.stage import Lora
from pipeline.core.errors import UsageError
from pipeline.core.rng import seed_of
from pipeline.data.chat_template import TURNS, ChatTokenizer
from pipeline.models import lora
from pipeline.models.attention import attention_for
from pipeline.models.kernels import use_fused_norms, use_prepacked_linears
from pipeline.models.loading import SCORE_HEAD, load_chat, load_config, load_model, tensors_in
from pipeline.models.model import LanguageModel, LinearHeadLM, Model, ScoreModel
from pipeline.store.folders import code_in, has_chat_template, trust_remote_code
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Product, Snapshot

# A parameter's fp32 value by name and shape, or None to leave it as built.
Weights = Callable[[str, torch.Size], Tensor | None]

_CONTEXT_IF_UNBOUNDED = 4096
_NEW_TOKEN_SPREAD = 0.1


@dataclass(frozen=True)
class ModelSpec:
    """A model that is yet to be built."""

    folder: Path  # Has its tokenizer and, unless it is new, its config and weights.
    product: Product
    new: dict[str, Any] | None = None  # The config of a model that starts from random weights.
    new_head: bool = False  # Whether a score head may be missing from the folder.
    seed: int = 0
    template: str | None = None  # For a model that has none.
    vocabulary: Path | None = None  # Has a tokenizer to take in place of the folder's.
    padded: bool = False  # Whether it must keep its own attention, for others' code to call.
    lora: Lora | None = None
    adapter: Path | None = None  # Has the adapter as it was last saved.

    def restored(self, folder: Path) -> "ModelSpec":
        if self.lora:  # The merged weights cannot be taken apart again.
            return replace(self, adapter=folder / lora.FOLDER)
        return replace(self, folder=folder, new=None, new_head=False, vocabulary=None)

    @cached_property
    def chat(self) -> ChatTokenizer:
        return load_chat(self.vocabulary or self.folder, self.template)

    @cached_property
    def config(self) -> PreTrainedConfig:
        tokenizer = self.chat.tokenizer
        if self.new:
            with _refusing_config():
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
    def grows(self) -> bool:
        """Whether it was given tokens for which it has no embeddings yet."""
        given = self.vocabulary or self.template == TURNS
        return bool(given) and len(self.chat.tokenizer) > self.config.get_text_config().vocab_size

    @property
    def context(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or _CONTEXT_IF_UNBOUNDED

    @cached_property
    def parameters(self) -> int:
        with torch.device("meta"), _refusing_config():
            return self._family.from_config(
                copy.deepcopy(self.config), trust_remote_code=trust_remote_code()
            ).num_parameters()

    @property
    def _family(self) -> Any:
        if self.config.is_encoder_decoder:
            raise UsageError(
                f"{self.config.model_type} is an encoder-decoder model, which only `baton generate` takes."
            )
        if type(self.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(self.config, "is_decoder", False):
            raise UsageError(
                f"{self.config.model_type} sees words on both sides, and Baton needs a model that predicts the next."
            )
        return AutoModelForSequenceClassification if self.product == "reward" else AutoModelForCausalLM

    def build(self, dtype: torch.dtype) -> Model:
        """The network, with dropout off. What is new in it has no set value until `weights` is loaded."""
        options = {"dtype": dtype, "attn_implementation": None if self.padded else attention_for(self.config)}
        if self.new:
            torch.manual_seed(seed_of((self.seed, "weights")))
            model = self._family.from_config(
                copy.deepcopy(self.config), trust_remote_code=trust_remote_code(), **options
            )
        else:
            model = self._loaded(options)
        if self.lora:
            # Where there were spare rows for the turns' tokens, those are as untrained as new ones.
            lora.adapt(model, self.lora, embeddings=self.template == TURNS and not has_chat_template(self.folder))
        _end_dropout(model)
        # Or else EOS, where it is also the pad token, would get no gradient as an input.
        model.get_input_embeddings().padding_idx = None
        use_fused_norms(model)
        use_prepacked_linears(model, dtype)
        return self._wrap(model)

    def _loaded(self, options: dict[str, Any]) -> PreTrainedModel:
        config = copy.deepcopy(self.config)
        if self.grows:
            config.pad_token_id = None  # It may be one of the new ones.
        model = load_model(self._family, self.folder, self.new_head, config=config, **options)
        if self.grows:
            model.resize_token_embeddings(len(self.chat.tokenizer), mean_resizing=False)
            model.config.pad_token_id = self.config.pad_token_id
        return model

    def weights(self, model: Model) -> Weights:
        """Values in full precision. New ones are keyed by name, so they do not depend on how the model is sharded.

        One that is no plain layer's matrix may want more than noise, and keeps the value that it was built with.
        """
        stored, adapted = tensors_in(self.folder), tensors_in(self.adapter) if self.adapter else lambda _: None
        prefix = f"{model.hf_model.base_model_prefix}."

        def value(name: str, shape: torch.Size) -> Tensor | None:
            noise = torch.Generator().manual_seed(seed_of((self.seed, "weights", name)))
            for read, key in ((adapted, lora.peft_name(name)), (stored, name), (stored, name.removeprefix(prefix))):
                if (found := read(key)) is not None:
                    return _with_new_rows(found.float(), shape[0], noise) if self.grows else found.float()
            if lora.is_factor(name):
                return lora.initial_value(name, shape, noise)
            plain = isinstance(model.hf_model.get_submodule(name.rpartition(".")[0]), nn.Linear | nn.Embedding | Conv1D)
            if len(shape) > 1 and plain and (self.new or name == SCORE_HEAD):
                return torch.randn(shape, generator=noise) * getattr(self.config, "initializer_range", 0.02)
            return None

        return value

    def transformers_model(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        """As transformers itself runs it."""
        family = AutoModelForSeq2SeqLM if self.config.is_encoder_decoder else self._family
        return load_model(family, self.folder, dtype=dtype).to(device).eval()

    def describe(self, model: Model, folder: Path) -> None:
        """Write the config and the tokenizer that go with fp32 weights."""
        config = copy.deepcopy(model.hf_model.config)
        config.architectures = [type(model.hf_model).__name__]
        config.dtype = torch.float32
        config.only_pretrained = self.product == "base"
        config.save_pretrained(folder)
        self.chat.tokenizer.save_pretrained(folder)
        for path in code_in(self.folder):
            shutil.copyfile(path, folder / path.name)
        if self.product != "reward":
            GenerationConfig(eos_token_id=self.stop_ids, pad_token_id=config.pad_token_id).save_pretrained(folder)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every token that ends a reply."""
        path = self.folder / "generation_config.json"
        listed = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
        listed = [listed] if isinstance(listed, int) else listed or []
        return list(dict.fromkeys([*self.chat.stop_ids, *listed]))

    def _wrap(self, model: PreTrainedModel) -> Model:
        if self.product == "reward":
            if not hasattr(model, "score"):
                raise UsageError(f"{self.folder} is not a decoder with a score head, as a reward model must be.")
            return ScoreModel(model)
        return LinearHeadLM(model) if model.config.model_type in LinearHeadLM.FAMILIES else LanguageModel(model)


def corpus_for(model: ModelSpec, corpus: Stored) -> Snapshot:
    """The corpus, if its ids mean to the model what they meant to its tokenizer, which may have added special ones."""
    ours, tokenizer = model.chat.tokenizer.get_vocab(), load_chat(corpus.folder()).tokenizer
    added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    if any(
        ours.get(token) != index for token, index in tokenizer.get_vocab().items() if token not in added - ours.keys()
    ):
        raise UsageError(
            f"{corpus.name} was tokenized with another vocabulary than the model has. "
            "Give the tokenize stage that model as its `tokenizer`."
        )
    return corpus.snapshot


def _with_new_rows(known: Tensor, rows: int, noise: torch.Generator) -> Tensor:
    """A new token starts near the mean of the others, so that it takes little probability from them."""
    if rows == len(known):
        return known
    offsets = torch.randn((rows - len(known), *known.shape[1:]), generator=noise) * known.std(0)
    return torch.cat([known, known.mean(0) + _NEW_TOKEN_SPREAD * offsets])


@contextmanager
def _refusing_config() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A config's validators and a model's layers raise errors of all kinds.
        raise UsageError(f"transformers cannot build a causal model from `model`: {error!s:.300}") from None


def _end_dropout(model: nn.Module) -> None:
    """Some layers have a module for it, and others keep its rate and call the function."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and re.search("dropout|pdrop|layerdrop", name):
                setattr(module, name, 0.0)
