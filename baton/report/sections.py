"""Builds the report's tables and charts, for one run or several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any

from baton.formatting import format_change, format_count, format_number, format_with_intervals, verdict
from baton.report.charts import Chart, Point, chart
from baton.report.runs import RunView, StageView
from jobs.sweep import Ranking
from pipeline.config.rewards import REWARD_METRIC
from pipeline.core.urls import redact_url
from pipeline.store.lineage import flatten_dict
from pipeline.store.manifest import BEST_STEP, Metrics
from pipeline.store.rollouts import KeptRollout

_TRAINING_CURVES = ("loss", "accuracy", "score", "kl", "length", "diversity", "tokens_per_second")
_STAGE_METRICS = ("loss", "held_out_loss", "accuracy", "score", "kl", BEST_STEP, "tokens_per_second")
# Evaluation metrics that are plotted if the evaluation was repeated during a stage.
_EVALUATION_CURVES = ("loss", "bits_per_byte", "accuracy", "right", "reward", "win_rate", "diversity", "rate")
_MAX_FILES_SHOWN = 4
_MAX_CHARACTERS = 600


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[str]]


def columns(runs: Sequence[RunView]) -> list[tuple[str, StageView]]:
    """Return a (heading, stage) pair per table column, in stage order. Runs with the same result share a column."""
    groups: dict[tuple[str, str], tuple[list[str], StageView]] = {}
    for name in _stage_names(runs):
        for run in runs:
            for stage in (stage for stage in run.stages if stage.name == name):
                result_key = stage.status.fingerprint and f"{stage.status.fingerprint} {stage.status.metrics}"
                groups.setdefault((name, result_key or run.label), ([], stage))[0].append(run.label)
    return [
        (stage.name if len(labels) == len(runs) else f"{stage.name} ({', '.join(labels)})", stage)
        for labels, stage in groups.values()
    ]


def _stage_names(runs: Sequence[RunView]) -> list[str]:
    return list(dict.fromkeys(stage.name for run in runs for stage in run.stages))


def metrics_table(runs: Sequence[RunView]) -> Table:
    formatted = [(heading, format_with_intervals(stage.status.metrics)) for heading, stage in columns(runs)]
    names = dict.fromkeys(name for _, values in formatted for name in values)
    shown = [name for name in names if "." in name] + [name for name in _STAGE_METRICS if name in names]
    formatted = [(heading, values) for heading, values in formatted if values.keys() & shown]
    rows = [[name, *(values.get(name, "") for _, values in formatted)] for name in shown]
    return Table(["metric", *(heading for heading, _ in formatted)], rows)


def curves(runs: Sequence[RunView]) -> Iterator[tuple[str, list[Chart]]]:
    """Yield each stage's name and its charts, with one series per run."""
    for name in _stage_names(runs):
        histories = [next((_with_final_loss(stage) for stage in run.stages if stage.name == name), []) for run in runs]

        def series(x_key: str, y_key: str, histories: Any = histories) -> list[list[Point]]:
            return [
                [(step[x_key], step[y_key]) for step in history if x_key in step and y_key in step]
                for history in histories
            ]

        keys = dict.fromkeys(key for history in histories for step in history for key in step)
        plotted = [*_TRAINING_CURVES, *(key for key in keys if key.partition(".")[2] in _EVALUATION_CURVES)]
        parts = [key for key in keys if key.startswith(REWARD_METRIC)]
        plotted += parts if len(parts) > 1 else []
        charts = [chart("reward against KL", "KL, in nats per completion", series("kl", "score"), joined=False)]
        charts += [
            chart(key, "step", series("step", key), held_out=series("step", f"held_out_{key}"))
            for key in dict.fromkeys(plotted)
        ]
        if non_empty := list(filter(None, charts)):
            yield name, non_empty


def _with_final_loss(stage: StageView) -> list[Metrics]:
    """Pretraining measures its held-out loss once, after the last step."""
    final = {key: value for key, value in stage.status.metrics.items() if key == "held_out_loss"}
    return [*stage.history[:-1], final | stage.history[-1]] if stage.history else []


def summary(runs: Sequence[RunView]) -> list[tuple[str, list[str], list[str]]]:
    """For each stage: its heading, what it changed, and its warnings."""
    stages = [
        (heading, _what_changed(stage), [notice for notice in stage.status.notices if notice.startswith("Warning")])
        for heading, stage in columns(runs)
    ]
    return [each for each in stages if each[1] or each[2]]


def _what_changed(stage: StageView) -> list[str]:
    metrics, lines = stage.status.metrics, []
    for name, change in stage.status.baseline.items():
        if change.low is not None or name.startswith("benchmarks."):
            ends = f"{format_number(change.start)} to {format_number(metrics[name])}"
            lines.append(
                ", ".join(
                    filter(None, (f"{name}: {ends}", f"a change of {format_change(change)}", verdict(name, change)))
                )
            )
    window = max(1, len(stage.history) // 10)
    for key in ("score", "length") if "score" in metrics else ("loss",):
        if len(values := [step[key] for step in stage.history if key in step]) > 1:
            ends = " to ".join(format_number(fmean(each)) for each in (values[:window], values[-window:]))
            lines.append(f"{key} in training: {ends}")
    return lines


def rollouts_table(runs: Sequence[RunView]) -> Table:
    def reward(rollout: KeptRollout) -> str:
        parts = (
            f"\n{name} {'none' if part is None else format_number(part)}" for name, part in rollout.rewards.items()
        )
        return format_number(rollout.reward) + ("".join(parts) if len(rollout.rewards) > 1 else "")

    rows = [
        [f"{heading}, step {each.step}", shortened(each.prompt), shortened(each.completion), reward(each)]
        for heading, stage in columns(runs)
        for each in stage.rollouts
    ]
    return Table(["stage", "prompt", "completion", "reward"], rows)


def shortened(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else f"… {text[-_MAX_CHARACTERS:]}"


def sweep_table(ranking: Ranking) -> Table:
    metric, keys = ranking.criterion.metric, list(ranking.points[0].settings)
    rows = [
        [
            point.tag,
            *(str(_for_display(point.settings[key])) for key in keys),
            point.status.state,
            format_with_intervals(point.metrics, digits=4).get(metric, ""),
            "the best" if point is ranking.best else format_change(point.behind) if point.behind else "",
        ]
        for point in ranking.points
    ]
    return Table(["tag", *keys, "state", metric, "from the best (95% interval)"], rows)


def differing_settings(runs: Sequence[RunView]) -> Table:
    """Only the stages that every run has stored work of are compared."""
    ran = set.intersection(*({stage.name for stage in run.stages if stage.details} for run in runs))
    flat = [dict(flatten_dict(_for_display(run.settings(ran)))) for run in runs]
    keys = dict.fromkeys(key for settings in flat for key in settings)
    rows = [[key, *(settings.get(key, "default") for settings in flat)] for key in keys]
    return Table(["setting", *(run.label for run in runs)], [row for row in rows if len(set(row[1:])) > 1])


def _for_display(value: Any) -> Any:
    """Simplify settings for display, and strip credentials from URLs, since reports get shared."""
    if isinstance(value, dict):
        if value.keys() == {"source"}:
            return _for_display(value["source"])
        return {key: _for_display(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return _for_display(value[0]) if len(value) == 1 else list(map(_for_display, value))
    return redact_url(value) if isinstance(value, str) else value


def data_stats_table(runs: Sequence[RunView]) -> Table:
    rows = []
    for heading, stage in columns(runs):
        if (stats := stage.details.get("account")) and (snapshot := stage.artifact or stage.checkpoint):
            names = [PurePosixPath(file.name).name for file in snapshot.manifest.origin.data]
            more = f" and {len(names) - _MAX_FILES_SHOWN} more" if len(names) > _MAX_FILES_SHOWN else ""
            counts = [format_number(stats[key]) for key in ("read", "kept", "cut")]
            reasons = [
                ", ".join(f"{n:,} ({reason})" for reason, n in stats[key].items()) for key in ("mended", "dropped")
            ]
            rows.append(
                [heading, ", ".join(names[:_MAX_FILES_SHOWN]) + more, *counts, *(text or "0" for text in reasons)]
            )
    return Table(["stage", "files", "read", "kept", "truncated", "repaired", "dropped"], rows)


def lineage_facts(stage: StageView) -> list[str]:
    snapshot, status = stage.artifact or stage.checkpoint, stage.status
    facts = [f"{role}: {source.name}" for role, source in snapshot.manifest.origin.inputs.items()] if snapshot else []
    if parameters := stage.details.get("parameters"):
        facts.append(f"{format_count(parameters)} parameters")
    if status.step and stage.history:
        facts.append(f"{status.step:,} steps" if stage.artifact else f"step {status.step:,} of {status.steps or 0:,}")
    return facts + ([f"{format_count(status.metrics['tokens'])} tokens"] if "documents" in status.metrics else [])
