"""The report's tables and charts, from one run or several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from baton.formatting import count, figure, with_intervals
from baton.report.charts import Chart, Point, chart
from baton.report.runs import RunView, StageView
from pipeline.core.urls import without_secrets
from pipeline.store.lineage import leaves
from pipeline.store.manifest import BEST_STEP

_CURVES = ("loss", "accuracy", "score", "kl", "length", "diversity", "tokens_per_second")
_OWN_FIGURES = ("loss", "held_out_loss", "accuracy", "score", "kl", BEST_STEP, "tokens_per_second")
# Of an evaluation that was repeated within a stage.
_EVALUATED_CURVES = ("bits_per_byte", "accuracy", "right", "reward", "win_rate", "diversity", "rate")
_FILES_NAMED = 4


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[str]]


def columns(runs: Sequence[RunView]) -> list[tuple[str, StageView]]:
    """Stage by stage, each with a heading. A result that several runs share comes once."""
    found: dict[tuple[str, str], tuple[list[str], StageView]] = {}
    for name in _stage_names(runs):
        for run in runs:
            for stage in (stage for stage in run.stages if stage.name == name):
                same = stage.status.fingerprint and f"{stage.status.fingerprint} {stage.status.metrics}"
                found.setdefault((name, same or run.label), ([], stage))[0].append(run.label)
    return [
        (stage.name if len(labels) == len(runs) else f"{stage.name} ({', '.join(labels)})", stage)
        for labels, stage in found.values()
    ]


def _stage_names(runs: Sequence[RunView]) -> list[str]:
    return list(dict.fromkeys(stage.name for run in runs for stage in run.stages))


def metrics_table(runs: Sequence[RunView]) -> Table:
    written = [(heading, with_intervals(stage.status.metrics)) for heading, stage in columns(runs)]
    names = dict.fromkeys(name for _, figures in written for name in figures)
    shown = [name for name in names if "." in name] + [name for name in _OWN_FIGURES if name in names]
    written = [(heading, figures) for heading, figures in written if figures.keys() & shown]
    rows = [[name, *(figures.get(name, "") for _, figures in written)] for name in shown]
    return Table(["metric", *(heading for heading, _ in written)], rows)


def curves(runs: Sequence[RunView]) -> Iterator[tuple[str, list[Chart]]]:
    for name in _stage_names(runs):
        histories = [next((stage.history for stage in run.stages if stage.name == name), []) for run in runs]

        def series(across: str, up: str, histories: Any = histories) -> list[list[Point]]:
            return [[(step[across], step[up]) for step in each if across in step and up in step] for each in histories]

        keys = dict.fromkeys(key for history in histories for step in history for key in step)
        drawn = [*_CURVES, *(key for key in keys if key.partition(".")[2] in _EVALUATED_CURVES)]
        charts = [chart("reward against KL", "kl, in nats a reply", series("kl", "score"), joined=False)]
        if found := list(filter(None, charts + [chart(key, "step", series("step", key)) for key in drawn])):
            yield name, found


def differing_settings(runs: Sequence[RunView]) -> Table:
    flat = [dict(leaves(_shown(run.settings()))) for run in runs]
    keys = dict.fromkeys(key for each in flat for key in each)
    rows = [[key, *(each.get(key, "default") for each in flat)] for key in keys]
    return Table(["setting", *(run.label for run in runs)], [row for row in rows if len(set(row[1:])) > 1])


def _shown(value: Any) -> Any:
    """A report gets passed around, and a data URL may carry a password."""
    if isinstance(value, dict):
        if value.keys() == {"source"}:
            return _shown(value["source"])
        return {key: _shown(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return _shown(value[0]) if len(value) == 1 else list(map(_shown, value))
    return without_secrets(value) if isinstance(value, str) else value


def accounts(runs: Sequence[RunView]) -> Table:
    rows = []
    for heading, stage in columns(runs):
        if (account := stage.details.get("account")) and (snapshot := stage.artifact or stage.checkpoint):
            names = [PurePosixPath(file.name).name for file in snapshot.manifest.origin.data]
            more = f" and {len(names) - _FILES_NAMED} more" if len(names) > _FILES_NAMED else ""
            counts = [figure(account[key]) for key in ("read", "kept", "cut")]
            reasons = [", ".join(f"{n:,} ({why})" for why, n in account[key].items()) for key in ("mended", "dropped")]
            rows.append([heading, ", ".join(names[:_FILES_NAMED]) + more, *counts, *(each or "0" for each in reasons)])
    return Table(["stage", "files", "read", "kept", "cut short", "mended", "dropped"], rows)


def lineage_facts(stage: StageView) -> list[str]:
    snapshot, status = stage.artifact or stage.checkpoint, stage.status
    facts = [f"{role}: {each.name}" for role, each in snapshot.manifest.origin.inputs.items()] if snapshot else []
    if parameters := stage.details.get("parameters"):
        facts.append(f"{count(parameters)} parameters")
    if status.step and stage.history:
        facts.append(f"{status.step:,} steps" if stage.artifact else f"step {status.step:,} of {status.steps or 0:,}")
    return facts + ([f"{count(status.metrics['tokens'])} tokens"] if "documents" in status.metrics else [])
