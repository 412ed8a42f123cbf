"""Ranking a sweep's points, and saying how sure that ranking is."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from jobs.experiments.sweep_checks import split_metric
from pipeline.config.gates import Criterion
from pipeline.evaluation.comparisons import changes
from pipeline.store import Store
from pipeline.store.manifest import Metrics
from pipeline.store.results import Change, EvalResult, result_path, stored_result
from pipeline.store.runs import Run, RunStatus, StageStatus


@dataclass(frozen=True)
class RankedPoint:
    run: Run
    tag: str
    settings: Mapping[str, Any]
    status: RunStatus
    behind: Change | None = None  # How its metric differs from the best point's.
    is_best_again: bool = False  # Whether it has the first point's very model, and its value of the metric.

    @property
    def metrics(self) -> Metrics:
        metrics: Metrics = {}
        for name, stage in self.status.stages.items():
            if stage.artifact:
                metrics |= {f"{name}.{key}": value for key, value in stage.metrics.items()}
        return metrics

    @property
    def is_clearly_behind(self) -> bool:
        """Whether the interval of its difference from the best point leaves out zero."""
        return self.behind is not None and (self.behind.low or 0) * (self.behind.high or 0) > 0


@dataclass(frozen=True)
class Leaderboard:
    """A sweep's points, best first. Those that did not succeed come last."""

    points: list[RankedPoint]
    criterion: Criterion

    @classmethod
    def of(cls, runs: Sequence[Run], store: Store) -> Self:
        """`runs` are oldest first. A point that was resumed counts by its last run."""
        by_tag = {}
        for run in runs:
            header = run.header()
            assert header.sweep
            by_tag[header.tag] = RankedPoint(run, header.tag or "", header.sweep.settings, run.status())
            direction, metric = header.sweep.by.split()
        points = list(by_tag.values())
        criterion = Criterion(metric, 1 if direction == "max" else -1)
        unranked = cls(points, criterion)
        points.sort(key=lambda point: -criterion.sign * point.metrics[metric] if unranked.counts(point) else math.inf)
        best, *others = points
        if not unranked.counts(best):
            return unranked
        return cls([best, *(_compared(point, best, metric, store) for point in others)], criterion)

    @classmethod
    def around(cls, run: Run, store: Store) -> Self | None:
        """The sweep that a run is a point of, if any."""
        membership = run.header().sweep
        if not membership:
            return None
        runs = []
        for other in reversed(store.runs(run.name)):
            header = other.header_if_intact()
            if header and header.sweep and header.sweep.sweep == membership.sweep:
                runs.append(other)
        return cls.of(runs, store)

    def counts(self, point: RankedPoint) -> bool:
        return point.status.state == "succeeded" and math.isfinite(point.metrics.get(self.criterion.metric, math.nan))

    @property
    def ranked(self) -> list[RankedPoint]:
        """The points that succeeded with a value of the metric."""
        return [point for point in self.points if self.counts(point)]

    @property
    def unfinished(self) -> int:
        """The number of points that are still running, were interrupted, or wait for rankings."""
        return sum(point.status.unfinished for point in self.points)

    @property
    def best(self) -> RankedPoint | None:
        """None if no point succeeded, or if several did and all gave the same model."""
        if not self.ranked:
            return None
        first, *others = self.ranked
        return None if others and all(point.is_best_again for point in others) else first

    @property
    def contenders(self) -> list[RankedPoint]:
        """The points that the best is not clearly better than."""
        return [point for point in self.ranked[1:] if not point.is_best_again and not point.is_clearly_behind]

    def conclusion(self) -> str:
        if self.unfinished:
            progress = f"{len(self.points) - self.unfinished} of {len(self.points)} have finished"
            if not self.best:
                return f"{progress}, so there is no best yet."
            return f"{progress}; the best so far is {self.best.tag}, by {self.criterion.metric}."
        if not self.ranked:
            return f"No point succeeded with a value of {self.criterion.metric}."
        if not self.best:
            return (
                "No point is the best: all that succeeded gave the very same model, so what was varied had no effect."
            )
        best = f"{self.best.tag} is the best by {self.criterion.metric}"
        ties = [point.tag for point in self.ranked if point.is_best_again]
        if ties:
            best += f" (tied with {', '.join(ties)}, which gave the very same model)"
        key = self._incomparable_by()
        if key:
            return (
                f"{best}, but that says little: with another `{key}` it is a loss on other tokens. "
                "Rank by `text.bits_per_byte`, on one file."
            )
        if not self.contenders:
            return (
                f"{best}. Training with another seed may vary by more than the intervals, which cover the data alone."
            )
        if all(not point.behind or point.behind.low is None for point in self.contenders):
            return f"{best}, but not clearly so: that metric has no interval. Most of an evaluation's metrics have one."
        return f"{best}, but not clearly so: it is within noise of {', '.join(point.tag for point in self.contenders)}."

    def _incomparable_by(self) -> str | None:
        """A varied key that may change the tokenizer, or the data, on which a loss per token is measured."""
        stage, _, metric = self.criterion.metric.partition(".")
        if not re.search(r"(loss|perplexity)$|^held_out_loss", metric):
            return None
        first = self.points[0]
        corpora = [name for name, status in first.status.stages.items() if "bytes_per_token" in status.metrics]
        prefixes = [f"stages.{name}." for name in corpora]
        is_on_the_stages_data = "." not in metric or metric.startswith("held_out")
        if is_on_the_stages_data:
            prefixes.append(f"stages.{stage}.data")
        return next((key for key in first.settings if key.startswith(tuple(prefixes))), None)

    def as_json(self) -> dict[str, Any]:
        points = []
        for point in self.points:
            entry = {
                "tag": point.tag,
                "settings": point.settings,
                "state": point.status.state,
                "metrics": point.metrics,
            }
            if point.status.error:
                entry["error"] = point.status.error
            points.append(entry)
        return {"points": points, "best": self.best.tag if self.best else None}


def _compared(point: RankedPoint, best: RankedPoint, metric: str, store: Store) -> RankedPoint:
    """Return the point with its difference from the best, which is paired if an evaluation gave the metric."""
    if metric not in point.metrics:
        return point
    stage, stage_metric = split_metric(metric, best.status.stages)
    best_digest, best_result = _measured(best.status.stages[stage], stage_metric, store)
    digest, result = _measured(point.status.stages[stage], stage_metric, store)
    is_same = digest is not None and digest == best_digest and point.metrics[metric] == best.metrics[metric]
    return replace(point, behind=changes(best_result, result).get(stage_metric), is_best_again=is_same)


def _measured(status: StageStatus, metric: str, store: Store) -> tuple[str | None, EvalResult]:
    """Return the digest of a stage's artifact, and the result that has the metric."""
    artifact = store.work(status.fingerprint).open() if status.fingerprint else None
    if not artifact:
        return None, EvalResult(metrics=status.metrics)
    digest = artifact.manifest.digest
    for key in status.evaluations:
        result = stored_result(result_path(store.root, digest, key))
        if result and metric in result.metrics:
            return digest, result
    return digest, EvalResult(metrics=status.metrics)
