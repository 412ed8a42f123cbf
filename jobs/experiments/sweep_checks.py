"""Refusing a sweep that would compare an artifact with itself, as when it varies what is in no fingerprint."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jobs.plan.fingerprints import fingerprint_stage
from jobs.plan.plan import Plan
from pipeline.core.errors import UsageError
from pipeline.store import Store
from pipeline.store.inputs import Unmade


def split_metric(metric: str, stages: Iterable[str]) -> tuple[str, str]:
    """Split STAGE.METRIC, in which either part may have dots."""
    stage = max((name for name in stages if metric.startswith(f"{name}.")), key=len)
    return stage, metric.removeprefix(f"{stage}.")


def check_points_differ(points: Sequence[tuple[Mapping[str, Any], Plan]], metric: str, store: Store) -> None:
    """Raise if two points, each given by its settings and plan, would have `metric` from one measurement."""
    seen: dict[tuple[str, ...], Mapping[str, Any]] = {}
    for settings, plan in points:
        other = seen.setdefault(_measurement(plan, metric, store), settings)
        if other is not settings:
            stage, _ = split_metric(metric, plan.recipe.stages)
            keys = [key for key, value in settings.items() if value != other[key]]
            advice = f"Vary what changes {stage} or its inputs, or rank by the metric of another stage."
            if any("resources" in key.split(".") for key in keys):
                advice = "`resources` are in no fingerprint. To compare them, run each with a `--store` of its own."
            raise UsageError(
                f"Two points that differ in {' and '.join(f'`{key}`' for key in keys)} would share one artifact of "
                f"{stage}, so {metric} would be compared with itself. {advice}"
            )


def _measurement(plan: Plan, metric: str, store: Store) -> tuple[str, ...]:
    """Identify the stage that has the metric, and any evaluation that gives it.

    Earlier stages count as unmade even if they are cached, so a sweep that was once accepted can always be resumed.
    """
    last, own_metric = split_metric(metric, plan.recipe.stages)
    sources = dict(plan.external_inputs)
    for stage in plan.recipe.until(last).stages.values():
        found = fingerprint_stage(stage, plan.recipe, sources, store, rankings=None, upgrade=True)
        sources[stage.name] = Unmade(stage.name, found.origin.fingerprint(), stage.config.product)
    evaluations = [pinned.key for pinned in found.evaluations if own_metric in pinned.evaluation.metrics]
    return found.origin.fingerprint(), *evaluations
