"""Learned rewards: reward models, and other classifiers."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from transformers import AutoModelForSequenceClassification

from pipeline.core.errors import UsageError
from pipeline.data.layouts.messages import reply_from_text
from pipeline.data.rows import Prompt, PromptCompletion, message_text, with_reply
from pipeline.data.sequences import TokenSequence
from pipeline.data.stats import Dropped
from pipeline.models.frozen import FrozenModel
from pipeline.models.loading import load_config, load_model
from pipeline.models.spec import ModelSpec
from pipeline.store.classifiers import check_labels
from pipeline.store.folders import has_chat_template


def reads_conversations(spec: ModelSpec) -> bool:
    """Whether the model is a reward model for conversations: it has a chat template and a single label."""
    return has_chat_template(spec.folder) and load_config(spec.folder).num_labels == 1


def finite_or_none(scores: Sequence[float]) -> list[float | None]:
    """Treat a NaN or infinite score, as from an overflow, as no score."""
    return [score if math.isfinite(score) else None for score in scores]


class RewardModel:
    """Scores the whole conversation, rendered with the reward model's own chat template."""

    def __init__(self, frozen: FrozenModel) -> None:
        self.spec = frozen.spec
        self._model = frozen.model

    def __call__(self, samples: Sequence[PromptCompletion]) -> list[float | None]:
        """Return centred scores. A conversation longer than this model's context is truncated on the left."""
        encoded = (self._encode(row, completion) for row, completion in samples)
        sequences = [self._sequence(ids[-self.spec.context :]) for ids in encoded]
        return finite_or_none(self._model(self._model.pack(sequences)).tolist())

    @torch.inference_mode()
    def logits(self, conversations: Sequence[list[int]]) -> list[float]:
        """Return the raw, uncentred scores of tokenized conversations, as transformers would."""
        return self._model.logits(list(map(self._sequence, conversations))).tolist()

    def _encode(self, row: Prompt, completion: str) -> list[int]:
        """Tokenize the conversation. Tool calls that this template cannot render, such as two at once, stay as text."""
        encode = partial(self.spec.chat.conversation, args=row.template_args)
        with suppress(Dropped):
            return encode([*row.prompt, reply_from_text(completion, row.tools)])
        try:
            return encode(with_reply(row.prompt, completion))
        except Dropped as reason:
            raise UsageError(f"The reward model cannot score a conversation: {reason}.") from None

    def _sequence(self, ids: list[int]) -> TokenSequence:
        return TokenSequence.for_reward(ids, self.spec.chat.tokenizer.pad_token_id)


class ClassifierReward:
    """A model with one label is a reward model: its logit scores the prompt and the completion as a pair.

    One with two labels classifies the completion alone, and the score is the log-odds of the second.
    """

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
        check_labels(spec.folder)
        self._tokenizer = spec.chat.tokenizer
        config = load_config(spec.folder)
        config.pad_token_id = self._tokenizer.pad_token_id
        model = load_model(AutoModelForSequenceClassification, spec.folder, device=device, config=config, dtype=dtype)
        self._model = model.requires_grad_(False).eval()
        self._reads_pairs = config.num_labels == 1
        # In RoBERTa-style models, `max_position_embeddings` includes two reserved positions.
        self._max_length = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 514) - 2)

    def __call__(self, samples: Sequence[PromptCompletion]) -> list[float | None]:
        if not samples:
            return []
        completions = [completion or " " for _, completion in samples]
        prompts = ["\n\n".join(map(message_text, row.prompt)) for row, _ in samples]
        inputs = self._tokenizer(
            text=prompts if self._reads_pairs else completions,
            text_pair=completions if self._reads_pairs else None,
            padding=True,
            padding_side="right",
            truncation=True,
            max_length=self._max_length,
            split_special_tokens=True,
            return_tensors="pt",
        )
        logits = self._model(**inputs.to(self._model.device)).logits.float()
        scores = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        return finite_or_none(scores.tolist())
