"""A model under evaluation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from pipeline.config.evaluation import MAX_WINDOW, Evaluation
from pipeline.config.sources import MAX_BAD_ROWS
from pipeline.core.distributed import ProcessGroup
from pipeline.data.sequences import TokenSequence, read_examples
from pipeline.data.sources import files_of
from pipeline.data.stats import DataStats
from pipeline.generation.engine import Completion, Request, generate
from pipeline.models.frozen import FrozenModel
from pipeline.models.model import split_by_sequence
from pipeline.models.spec import ModelSpec
from pipeline.store.inputs import Input

T = TypeVar("T")
R = TypeVar("R")

_TOKENS_IN_A_PASS = {"cpu": 2**12, "cuda": 2**15}


@dataclass(frozen=True)
class EvalModel:
    spec: ModelSpec
    pg: ProcessGroup
    dtype: torch.dtype = torch.float32
    live: Any = None  # A network in training, to measure in place of the blueprint's files.

    @cached_property
    def model(self) -> Any:
        return self.live or FrozenModel(self.spec, self.dtype, self.pg.device).model

    @property
    def window(self) -> int:
        return min(self.spec.context, MAX_WINDOW)

    def beside(self, spec: ModelSpec) -> "EvalModel":
        return EvalModel(spec, self.pg, self.dtype)

    @torch.no_grad()
    def map(
        self, function: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T], length: Callable[[T], int]
    ) -> list[R]:
        """Each item is measured once, on one rank, and every rank gets all the results.

        Which items share a pass depends on them alone, so the number of ranks changes not even the rounding.
        """
        passes = list(_passes(list(map(length, items)), _TOKENS_IN_A_PASS[self.pg.device.type]))
        mine: dict[int, R] = {}
        for indices in self.pg.shard(passes):
            mine |= dict(zip(indices, function([items[index] for index in indices]), strict=True))
        results = {index: result for share in self.pg.all_gather(mine) for index, result in share.items()}
        return [results[index] for index in range(len(items))]

    def predictions(self, groups: Sequence[Sequence[TokenSequence]]) -> list[list[np.ndarray]]:
        """For each row, [targets, 2]: the log-probability, and whether it is the likeliest token."""
        return self._by_group(self.model.predictions, groups)

    def scores(self, groups: Sequence[Sequence[TokenSequence]]) -> list[np.ndarray]:
        return [np.concatenate(group).astype(np.float64) for group in self._by_group(self.model.logits, groups)]

    def replies(self, requests: Sequence[Request]) -> list[Completion]:
        return self.map(
            lambda some: generate(self.model, some, self.spec.stop_ids),
            requests,
            lambda request: len(request.prompt) + request.max_tokens,
        )

    def _by_group(
        self, model: Callable[[list[TokenSequence]], Any], groups: Sequence[Sequence[TokenSequence]]
    ) -> list[list[np.ndarray]]:
        """A group's rows share a pass, so that what they begin with is read once."""

        def measure(some: Sequence[Sequence[TokenSequence]]) -> list[list[np.ndarray]]:
            rows = [row for group in some for row in group]
            outputs = iter(split_by_sequence(model(rows), rows))
            return [[next(outputs) for _ in group] for group in some]

        return self.map(measure, groups, lambda group: len(group) * max(len(row.ids) for row in group))


def _passes(lengths: Sequence[int], room: int) -> Iterator[list[int]]:
    """Longest first, so that a pass holds items of like length."""
    order, start = sorted(range(len(lengths)), key=lambda index: -lengths[index]), 0
    while start < len(order):
        count = max(1, room // max(1, lengths[order[start]]))
        yield order[start : start + count]
        start += count


@dataclass(frozen=True)
class EvalContext:
    evaluation: Evaluation
    eval_model: EvalModel
    inputs: Mapping[str, Input]  # By role.
    stats: DataStats = field(default_factory=DataStats)

    def __getitem__(self, option: str) -> Any:
        return self.evaluation.options[option]

    def examples(self, encode: Callable[[Any], tuple[T, bool]]) -> list[T]:
        files, layout = files_of(self.evaluation.data), self.evaluation.task.layout
        examples = read_examples(files, layout, encode, self.stats, self.eval_model.pg, self["limit"])
        self.stats.check(MAX_BAD_ROWS)
        return examples
