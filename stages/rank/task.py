"""Scores every distinct completion. Each output row is marked as model-labelled or rule-labelled."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.data.preferences import RANKINGS, read_sampled_prompts
from pipeline.data.writer import InferenceTask
from pipeline.rewards import Rewards
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Summary
from pipeline.training.context import StageContext
from stages.rank.config import RankConfig

_COMPLETIONS_PER_BATCH = 16


class Rank(InferenceTask):
    """Turns a sample stage's completions into rankings, skipping prompts with fewer than two distinct scored ones."""

    phase = "evaluating"
    file = RANKINGS

    def __init__(self, context: StageContext[RankConfig]) -> None:
        self._pg, samples = context.pg, context.inputs["from"]
        assert isinstance(samples, Stored)
        self._items = [item for item in read_sampled_prompts(samples.snapshot) if len(item.distinct()) > 1]
        if not self._items:
            raise UsageError(f"No prompt of {samples.name} has two different replies. Raise its `temperature`.")
        self.count = len(self._items)
        self._rewards = Rewards.load(context.config, context.inputs, context.inference_dtype, context.pg.device)
        self._labels = "model-labelled" if self._rewards.is_learned else "rule-labelled"
        self.notice = f"These rankings are {self._labels}."

    def rows(self, indices: range) -> list[dict[str, Any]]:
        items = self._items[indices.start : indices.stop]
        samples = [(item.row(), item.samples[index]) for item in items for index in item.distinct()]
        parts, rows = iter(self._rewards.by_name(samples, self._pg, _COMPLETIONS_PER_BATCH)), []
        for item in items:
            by_index = {index: next(parts) for index in item.distinct()}
            scores = {i: self._rewards.total(each) for i, each in by_index.items() if self._rewards.is_scored(each)}
            if len(scores) > 1:
                rows.append(item.group(list(scores)) | {"scores": list(scores.values()), "labels": self._labels})
        return rows

    def summary(self, rows: Sequence[dict[str, Any]]) -> Summary:
        if not rows:
            raise UsageError("The reward gave no prompt two scored completions, so there is nothing to rank.")
        metrics = {
            "groups": len(rows),
            "score": fmean(score for row in rows for score in row["scores"]),
            "tied_share": fmean(len(set(row["scores"])) == 1 for row in rows),
            "unscored_share": 1 - sum(len(row["scores"]) for row in rows) / sum(len(i.distinct()) for i in self._items),
        }
        return Summary(metrics, {"labels": self._labels})
