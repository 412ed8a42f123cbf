"""Cross-entropy on the assistant's tokens, averaged over those of the whole batch."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pipeline.data.account import Dropped
from pipeline.data.chat import ChatFormat
from pipeline.data.rows import Conversation
from pipeline.models.loading import Blueprint
from pipeline.models.networks import Row
from pipeline.store.manifest import Metrics
from pipeline.training.learner import Sums, Workbench
from pipeline.training.loop import Task
from pipeline.training.schedule import Schedule
from stages.sft.settings import SFTSettings


def encode(chat: ChatFormat, max_length: int, conversation: Conversation) -> tuple[Row, bool]:
    """A reply that is cut short gets no end of turn, so it does not teach the model to stop early."""
    encoded = chat.labelled(conversation.messages)
    read = np.flatnonzero(encoded.assistant[1:max_length]).astype(np.int32)
    if not len(read):
        raise Dropped(f"the prompt is longer than {max_length - 1} tokens")
    return Row(encoded.ids[:max_length], read), bool(encoded.assistant[max_length:].any())


class FineTuning(Task):
    def __init__(self, settings: SFTSettings, bench: Workbench) -> None:
        blueprint = Blueprint(bench.inputs["from"].folder(), "chat")
        fit = partial(encode, blueprint.chat, settings.row_length(blueprint.context))
        self.batches = bench.batches(fit, length=lambda row: len(row.ids))
        self.schedule = Schedule.for_fine_tuning(self.batches.steps)
        self.model = bench.learner(blueprint, self.batches.longest)

    def step(self, step: int) -> Metrics:
        batch = self.batches.at(step)
        metrics = self.model.update(batch, self.loss, count=sum(len(row.read) for row in batch))
        return metrics | {"tokens": sum(len(row.ids) for row in batch), "examples": len(batch)}

    def loss(self, rows: Sequence[Row]) -> Sums:
        return {"loss": self.model(rows)}
