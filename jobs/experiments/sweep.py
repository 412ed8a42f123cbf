"""A sweep: one run for each point of a grid of settings, and their ranking. The runs share what stages they can."""

import json
import math
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

from jobs.experiments.sweep_checks import check_points_differ, split_metric
from jobs.plan.plan import Plan, make_plan
from jobs.run.job import Job, start_job
from jobs.run.supervisor import run_plans
from pipeline.config.gates import Criterion, parse_criterion
from pipeline.config.recipe import Recipe, RecipeConfig
from pipeline.config.yaml_loader import dump_yaml, parse_yaml
from pipeline.core.errors import Stopped, UsageError
from pipeline.core.secrets import redacted
from pipeline.evaluation.comparisons import changes
from pipeline.planning.checks import Checks
from pipeline.store import Store
from pipeline.store.manifest import Metrics
from pipeline.store.records import digest_of
from pipeline.store.results import Change, EvalResult, result_path, stored_result
from pipeline.store.runs import Run, RunStatus, StageStatus, SweepPoint

MAX_POINTS = 256
_MAX_TAG_LENGTH = 60

Settings = Mapping[str, Any]  # By full key, such as `stages.sft.lr`.
Watcher = Callable[[str, RunStatus], None]  # Called with a point's tag, and its status.


def parse_axis(option: str) -> tuple[str, list[Any]]:
    """Parse `KEY=A,B,...`. The values are YAML, so one may be a list or a mapping."""
    key, _, text = option.partition("=")
    if not (key and text.strip()):
        raise UsageError(f"`--vary {option}` should be KEY=A,B,..., as in `--vary stages.sft.lr=1e-4,3e-4`.")
    return key.strip(), parse_yaml(f"[{text}]", f"`--vary {option}`")


def grid(axes: Sequence[tuple[str, Sequence[Any]]]) -> list[Settings]:
    """Every combination of the axes' values. A key may leave out `stages.` before a stage's name."""
    keys = [key if key.partition(".")[0] in RecipeConfig.recipe_keys() else f"stages.{key}" for key, _ in axes]
    if len(set(keys)) < len(keys) or "name" in keys:
        raise UsageError("A sweep varies each key once, and keeps the recipe's `name`.")
    if not 0 < (count := math.prod(len(values) for _, values in axes)) <= MAX_POINTS or not axes:
        raise UsageError(
            f"A sweep needs something to vary, in up to {MAX_POINTS} points. This has {count * bool(axes):,}."
        )
    return [dict(zip(keys, values, strict=True)) for values in product(*(values for _, values in axes))]


@dataclass(frozen=True)
class Point:
    tag: str
    settings: Settings
    plan: Plan


@dataclass(frozen=True)
class Sweep:
    """Its points are all planned before any runs, so that a mistake in one costs nothing."""

    points: list[Point]
    by: str  # `min` or `max`, and STAGE.METRIC.
    until: str | None

    @classmethod
    def plan(
        cls,
        load: Callable[[list[str]], Recipe],
        points: Sequence[Settings],
        by: str,
        until: str | None,
        store: Store,
        submitted: bool = False,
    ) -> Self:
        """`load` parses the recipe with some further overrides."""
        planned: dict[str, Point] = {}
        checks = Checks()
        for settings in points:
            recipe = load([f"{key}={dump_yaml(value)}" for key, value in settings.items()]).until(until)
            known = [f"{name}.{metric}" for name, stage in recipe.stages.items() for metric in stage.metrics()]
            open_ended = tuple(f"{name}." for name, stage in recipe.stages.items() if stage.config.reports_any_metric())
            criterion = parse_criterion(
                by, known + [word for word in by.split() if word.startswith(open_ended)], of_stage=True
            )
            typed = {key: _as_parsed(recipe, key, value) for key, value in settings.items()}
            tag = _tag_of(typed)
            planned[tag] = Point(tag, typed, make_plan(recipe, store, checks=checks, submitted=submitted))
        check_points_differ([(point.settings, point.plan) for point in planned.values()], criterion.metric, store)
        return cls(list(planned.values()), f"{'max' if criterion.sign > 0 else 'min'} {criterion.metric}", until)

    def run(
        self, store: Store, watch: Watcher, address: str | None = None, submission: str | None = None
    ) -> "Leaderboard":
        """Raises Stopped if it is interrupted. Running it again then resumes every point."""
        sweep, points, jobs = uuid.uuid4().hex[:8], iter(self.points), dict[str, Job]()

        def start(plan: Plan) -> Job:
            place = SweepPoint(sweep=sweep, by=self.by, settings=dict((point := next(points)).settings))
            job = start_job(plan, store, self.until, point.tag, submission, place)
            return jobs.setdefault(job.run.id, job)

        plans = [point.plan for point in self.points]
        outcomes = run_plans(plans, start, lambda status: watch(jobs[status.run].tag or "", status), address)
        for outcome in outcomes:
            if isinstance(outcome.failure, Stopped):
                outcome.failure.exit_status = outcome.exit_status
                raise outcome.failure
        return Leaderboard.of([job.run for job in jobs.values()], store)


def _as_parsed(recipe: Recipe, key: str, value: Any) -> Any:
    """A number as the recipe understood it, since YAML reads `1e-4` as text, and does not know `10B`."""
    parsed: Any = recipe.document
    for name in key.split("."):
        parsed = parsed.get(name) if isinstance(parsed, dict) else None
    if isinstance(parsed, str) and re.fullmatch(r"[0-9.]+[eE][-+]?[0-9]+", parsed):
        return float(parsed)
    return parsed if isinstance(parsed, int | float) else value


def _tag_of(settings: Settings) -> str:
    """Such as `sft.lr-0.001_seed-1`. If that loses anything of the values, a hash of them follows."""
    shown = redacted(settings)
    texts = (value if isinstance(value, str) else json.dumps(value) for value in shown.values())
    whole = "_".join(f"{key.removeprefix('stages.')}-{text}" for key, text in zip(settings, texts, strict=True))
    tag = re.sub(r"[^A-Za-z0-9_.-]+", "-", whole)[:_MAX_TAG_LENGTH].strip("-.")
    return tag if tag == whole else f"{tag}-{digest_of(settings)[:6]}"


@dataclass(frozen=True)
class RankedPoint:
    run: Run
    tag: str
    settings: Settings
    status: RunStatus
    behind: Change | None = None  # How its metric differs from the best point's.
    is_best_again: bool = False  # Whether it has the first point's very model, and its value of the metric.

    @property
    def metrics(self) -> Metrics:
        stages = self.status.stages.items()
        return {
            f"{name}.{key}": value for name, stage in stages if stage.artifact for key, value in stage.metrics.items()
        }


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
        if not unranked.counts(best := points[0]):
            return unranked
        return cls([best, *(_compared(point, best, metric, store) for point in points[1:])], criterion)

    @classmethod
    def around(cls, run: Run, store: Store) -> Self | None:
        """The sweep that a run is a point of, if any."""
        if not (place := run.header().sweep):
            return None
        runs = (
            each
            for each in reversed(store.runs(run.name))
            if (header := each.header_if_intact()) and header.sweep and header.sweep.sweep == place.sweep
        )
        return cls.of(list(runs), store)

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
        others = [point for point in self.ranked[1:] if not point.is_best_again]
        return [each for each in others if not each.behind or (each.behind.low or 0) * (each.behind.high or 0) <= 0]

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
        if ties := [point.tag for point in self.ranked if point.is_best_again]:
            best += f" (tied with {', '.join(ties)}, which gave the very same model)"
        if key := self._incomparable_by():
            return (
                f"{best}, but that says little: with another `{key}` it is a loss on other tokens. "
                "Rank by `text.bits_per_byte`, on one file."
            )
        if not self.contenders:
            return (
                f"{best}. Training with another seed may vary by more than the intervals, which cover the data alone."
            )
        if all(not each.behind or each.behind.low is None for each in self.contenders):
            return f"{best}, but not clearly so: that metric has no interval. Most of an evaluation's metrics have one."
        return f"{best}, but not clearly so: it is within noise of {', '.join(each.tag for each in self.contenders)}."

    def _incomparable_by(self) -> str | None:
        """A varied key that may change the tokenizer, or the data, on which a loss per token is measured."""
        stage, _, metric = self.criterion.metric.partition(".")
        if not re.search(r"loss|perplexity", metric):
            return None
        on_own_data = "." not in metric or metric.startswith("held_out")
        corpora = [name for name, each in self.points[0].status.stages.items() if "bytes_per_token" in each.metrics]
        prefixes = (*(f"stages.{name}." for name in corpora), *[f"stages.{stage}.data"] * on_own_data)
        return next((key for key in self.points[0].settings if key.startswith(prefixes)), None)

    def as_json(self) -> dict[str, Any]:
        points = [
            {"tag": each.tag, "settings": each.settings, "state": each.status.state, "metrics": each.metrics}
            | ({"error": each.status.error} if each.status.error else {})
            for each in self.points
        ]
        return {"points": points, "best": self.best and self.best.tag}


def _compared(point: RankedPoint, best: RankedPoint, metric: str, store: Store) -> RankedPoint:
    """Return the point with its difference from the best, which is paired if an evaluation gave the metric."""
    if metric not in point.metrics:
        return point
    stage, own_metric = split_metric(metric, best.status.stages)
    best_digest, best_result = _measured(best.status.stages[stage], own_metric, store)
    digest, result = _measured(point.status.stages[stage], own_metric, store)
    is_same = digest is not None and digest == best_digest and point.metrics[metric] == best.metrics[metric]
    return replace(point, behind=changes(best_result, result).get(own_metric), is_best_again=is_same)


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
