"""A user's loss for one row, averaged over the batch."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.core.errors import UsageError
from pipeline.data.chat_template import CONTINUATION, TURNS
from pipeline.data.rows import Conversation
from pipeline.data.sequences import TokenSequence, encode_conversation
from pipeline.data.stats import Dropped
from pipeline.models.spec import ModelSpec
from pipeline.store.manifest import Metrics
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, build_learner, load_reference
from pipeline.training.task import Batches, Schedule, Task
from stages.own.config import Stage


@dataclass(frozen=True)
class Example:
    given: Any
    rows: list[TokenSequence]

    @property
    def tokens(self) -> int:
        return sum(len(row.ids) for row in self.rows)


class UserTask(Task):
    def __init__(self, context: StageContext[Stage]) -> None:
        self.stage = stage = context.config
        template = CONTINUATION if stage.uses_reference else TURNS
        start = ModelSpec(context.inputs["from"].folder(), "chat", template=template)
        max_length = stage.row_length(start.context)

        def encode(given: Any) -> tuple[Example, bool]:
            with self._blamed("conversations"):
                conversations = map(Conversation, stage.conversations(given))
                encoded = [encode_conversation(start.chat, max_length, each) for each in conversations]
            if not encoded:
                raise Dropped("the stage has no use for it")
            return Example(given, [row for row, _ in encoded]), any(cut for _, cut in encoded)

        self.batches = Batches(context, encode, length=lambda example: example.tokens)
        self.schedule = Schedule.for_fine_tuning(self.batches.steps)
        self.model = build_learner(context, start, self.batches.longest)
        self.reference = load_reference(start, self.model) if stage.uses_reference else None
        self.learners, self.data_stats = [self.model], self.batches.stats

    def step(self, step: int) -> Metrics:
        batch = self.batches.at(step)
        metrics = self.model.update(batch, self.loss, count=len(batch))
        return metrics | {"tokens": sum(example.tokens for example in batch), "examples": len(batch)}

    def loss(self, examples: Sequence[Example]) -> LossSums:
        rows = [row for example in examples for row in example.rows]
        before = iter(self.reference.logprobs(rows) if self.reference else ())
        outputs = self.model(rows, 1.0)
        logprobs = iter(outputs.split([len(row.loss_positions) for row in rows]) if rows else ())
        sums = dict.fromkeys(("loss", *self.stage.reports), outputs.sum() * 0)
        for example in examples:
            ours = [next(logprobs) for _ in example.rows]
            theirs = [outputs.new_tensor(next(before)) for _ in example.rows] if self.reference else None
            with self._blamed("loss"):
                result = self.stage.loss(example.given, ours, theirs)
                values = result if isinstance(result, Mapping) else {"loss": result}
                if values.keys() != sums.keys() or not getattr(values["loss"], "requires_grad", False):
                    raise ValueError(f"it must give {', '.join(sums)}, with a loss that is computed from `logprobs`")
                sums = {key: total + torch.as_tensor(values[key]).reshape(()) for key, total in sums.items()}
        return sums

    @contextmanager
    def _blamed(self, method: str) -> Iterator[None]:
        try:
            yield
        except Dropped:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = next((f", line {f.lineno}" for f in reversed(frames) if self.stage.kind.startswith(f.filename)), "")
            raise UsageError(f"`{method}` of {self.stage.kind}{line}: {type(error).__name__}: {error}") from None
