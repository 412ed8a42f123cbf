"""The SFT loss: cross-entropy on the assistant's tokens, averaged over all such tokens in the global batch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from pipeline.config.schedule import Schedule
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.data.sequences import TokenSequence, encode_conversation
from pipeline.models.batch import PackedBatch
from pipeline.store.manifest import Metrics
from pipeline.training.context import StageContext
from pipeline.training.data_loader import Batches
from pipeline.training.learner import LossSums, LossTerm, build_learner
from pipeline.training.source import starting_model
from pipeline.training.task import StepMetrics, Task
from stages.sft.config import SFTConfig


class SFT(Task):
    """Fine-tunes a model on conversations, with every token but the assistant's masked out of the loss."""

    def __init__(self, context: StageContext[SFTConfig]) -> None:
        spec = starting_model(context, "chat", DEFAULT_CHAT_TEMPLATE)
        if context.config.adapter and not spec.adds_turn_tokens:
            spec = replace(spec, trained_tokens=spec.untrained_turn_tokens())
        encode = partial(encode_conversation, spec.chat, context.config.row_length(spec.context))
        self.batches = Batches(context, encode, length=_longest)
        self.schedule = Schedule.of(context.config, self.batches.steps)
        self.embedding_lr_factor = context.config.embedding_factor(spec.parameters, spec.adds_turn_tokens)
        data = self.batches.profile(lambda sequences: sequences)
        self.learner = build_learner(
            context, spec, data, embedding_lr_factor=self.embedding_lr_factor, faster_head=True
        )
        self.learners = [self.learner]
        self.data_stats = self.batches.stats
        self.chance_loss = math.log(len(spec.chat.tokenizer))

    def step(self, step: int) -> StepMetrics:
        conversations = self.batches.at(step)
        term = self.term(conversations)
        metrics = self.learner.update(term)
        return metrics | {"tokens": sum(len(sequence.ids) for sequence in term.rows), "examples": len(conversations)}

    def validate(self) -> Metrics:
        return self.learner.validate(map(self.term, self.batches.held_out()))

    def resolved_settings(self) -> dict[str, Any]:
        return super().resolved_settings() | {"embedding_lr_factor": self.embedding_lr_factor}

    def term(self, conversations: list[list[TokenSequence]]) -> LossTerm[TokenSequence]:
        """A conversation is several sequences if its chat template rewrites earlier turns."""
        sequences = list(chain(*conversations))
        targets = sum(len(sequence.loss_positions) for sequence in sequences)
        return LossTerm(sequences, lambda sequence: [sequence], self.loss, count=targets)

    def loss(self, sequences: Sequence[TokenSequence], batch: PackedBatch) -> LossSums:
        return {"loss": self.learner(batch)}


def _longest(sequences: list[TokenSequence]) -> int:
    return max(len(sequence.ids) for sequence in sequences)
