"""A sweep: one run for each point of a grid of settings. The runs share what stages they can."""

import json
import math
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from jobs.experiments.leaderboard import Leaderboard
from jobs.experiments.sweep_checks import check_points_differ
from jobs.plan.plan import Plan, make_plan
from jobs.run.job import Job, start_job
from jobs.run.supervisor import run_plans
from pipeline.config.gates import Criterion, parse_criterion
from pipeline.config.metric_names import aliases_of
from pipeline.config.recipe import Recipe, RecipeConfig
from pipeline.config.yaml_loader import dump_yaml, parse_yaml
from pipeline.core.errors import Stopped, UsageError
from pipeline.core.secrets import redacted
from pipeline.planning.checks import Checks
from pipeline.store import Store
from pipeline.store.records import digest_of
from pipeline.store.runs import RunStatus, SweepPoint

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
    count = math.prod(len(values) for _, values in axes) if axes else 0
    if not 0 < count <= MAX_POINTS:
        raise UsageError(f"A sweep needs something to vary, in up to {MAX_POINTS} points. This has {count:,}.")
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
            criterion = _criterion(by, recipe)
            typed = {key: _as_parsed(recipe, key, value) for key, value in settings.items()}
            tag = _tag_of(typed)
            planned[tag] = Point(tag, typed, make_plan(recipe, store, checks=checks, submitted=submitted))
        check_points_differ([(point.settings, point.plan) for point in planned.values()], criterion.metric, store)
        direction = "max" if criterion.sign > 0 else "min"
        return cls(list(planned.values()), f"{direction} {criterion.metric}", until)

    def run(
        self, store: Store, watch: Watcher, address: str | None = None, submission: str | None = None
    ) -> Leaderboard:
        """Raises Stopped if it is interrupted. Running it again then resumes every point."""
        sweep_id = uuid.uuid4().hex[:8]
        jobs: dict[str, Job] = {}  # By their runs' ids.

        def start(plan: Plan) -> Job:
            point = self.points[len(jobs)]
            membership = SweepPoint(sweep=sweep_id, by=self.by, settings=dict(point.settings))
            job = start_job(plan, store, self.until, point.tag, submission, membership)
            jobs[job.run.id] = job
            return job

        plans = [point.plan for point in self.points]
        outcomes = run_plans(plans, start, lambda status: watch(jobs[status.run].tag or "", status), address)
        for outcome in outcomes:
            if isinstance(outcome.failure, Stopped):
                outcome.failure.exit_status = outcome.exit_status
                raise outcome.failure
        return Leaderboard.of([job.run for job in jobs.values()], store)


def _criterion(by: str, recipe: Recipe) -> Criterion:
    """Parse `--by`. A stage that cannot list its metrics beforehand is taken to have the one that is named."""
    known = []
    aliases: dict[str, str] = {}
    for name, stage in recipe.stages.items():
        known += [f"{name}.{metric}" for metric in stage.metrics()]
        aliases |= aliases_of(stage, f"{name}.")
        if stage.config.reports_any_metric():
            known += [word for word in by.split() if word.startswith(f"{name}.")]
    return parse_criterion(by, known, of_stage=True, aliases=aliases)


def _as_parsed(recipe: Recipe, key: str, value: Any) -> Any:
    """A number or a flag as the recipe understood it, since YAML alone reads `10B` and `no` as text."""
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
