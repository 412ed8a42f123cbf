"""Terminal output for plans, run statuses, `baton doctor` reports and lineage trees."""

import json
from collections.abc import Callable
from dataclasses import asdict
from itertools import groupby
from textwrap import indent
from typing import Any

from rich.tree import Tree

from baton.cli.console import echo, out, sanitise, table
from baton.formatting import (
    format_bytes,
    format_change,
    format_count,
    format_duration,
    format_first_few,
    format_metrics,
    format_number,
    is_worth_showing,
    verdict,
)
from baton.states import run_state, stage_state
from baton.transcripts import rollout_transcript
from jobs.plan.estimates import estimates
from jobs.plan.plan import Plan, PlannedStage
from pipeline.config.rewards import REWARD_METRIC
from pipeline.data.sources import files_of
from pipeline.data.stats import DataStats
from pipeline.evaluation.measurements import without_evaluations
from pipeline.store import Store
from pipeline.store.lineage import details_in
from pipeline.store.manifest import Metrics
from pipeline.store.rollouts import KeptRollout
from pipeline.store.runs import RunStatus
from pipeline.training.ladder import ZERO_STAGES

_SUMMARY_METRICS = (
    "documents",
    "prompts",
    "groups",
    "loss",
    "score",
    "reward",
    "kl",
    "held_out_teacher_kl",
    "best_step",
    "tokens_per_second",
)
_DETAIL_METRICS = ("word_perplexity", "margin", "rank_correlation", "calibration_error", "repetition")
_MAX_FILES_SHOWN = 8


def plan_as_json(plan: Plan) -> dict[str, Any]:
    costs = estimates(plan)
    stages = {
        planned.stage.name: _stage_as_json(planned) | asdict(costs[planned.stage.name]) for planned in plan.stages
    }
    return {"name": plan.recipe.name, "stages": stages, "warnings": plan.warnings}


def _stage_as_json(planned: PlannedStage) -> dict[str, Any]:
    data_bytes = None
    if not planned.unreachable_data:
        data_bytes = sum(file.size for file in files_of(planned.stage.config.sources()))
    return {
        "action": planned.action,
        "reason": planned.reason,
        "notices": list(planned.notices),
        "artifact": planned.version,
        "inputs": planned.stage.inputs,
        "data_bytes": data_bytes,
    }


def print_plan(plan: Plan) -> None:
    stages = plan_as_json(plan)["stages"]
    actions = [_action_row(name, stage) for name, stage in stages.items()]
    out.print(table(("stage", "action", "why", "data", "tokens", "parameters", "stores"), actions))
    stored = sum(stage["stored_bytes"] or 0 for stage in stages.values())
    if stored:
        echo(f"\nThe run will store about {format_bytes(stored)}, with its checkpoints.")
        unknown = [name for name, stage in stages.items() if stage["stored_bytes"] is None]
        if unknown:
            echo(f"That leaves out {', '.join(unknown)}, whose size is not known beforehand.")
    costs = [_cost_row(name, stage) for name, stage in stages.items() if stage["memory_bytes"]]
    if costs:
        echo("\nEstimates. Memory is per worker, and * marks the ZeRO stage that would run.\n")
        zero_headers = (f"ZeRO {zero}" for zero in ZERO_STAGES)
        out.print(table(("stage", "workers", "FLOPs", "time", *zero_headers, "checkpoint"), costs))
        echo("")
    for name, stage in stages.items():
        if stage["settings"]:
            epochs = {f"epochs of {source}": count for source, count in (stage["epochs"] or {}).items()}
            shown = stage["settings"] if stage["sources"] else stage["settings"] | epochs
            echo(f"{name}: {format_metrics(shown, ', ')}")
        if stage["layout_reason"]:
            echo(f"{name}: {stage['layout_reason']}")
        if stage["rollout_workers"]:
            echo(f"{name}: {_describe_roles(stage)}")
        for line in stage["sources"]:
            echo(f"{name}: {line}")
    for name, stage in stages.items():
        for notice in stage["notices"]:
            echo(f"\n{name}: {notice}", "yellow")
    stage_warnings = [f"{name}: {warning}" for name, stage in stages.items() for warning in stage["warnings"]]
    for warning in plan.warnings + stage_warnings:
        echo(f"\nWarning: {warning}", "yellow")


def _action_row(name: str, stage: dict[str, Any]) -> list[str]:
    reason = stage["reason"] + (f" ({stage['artifact']})" if stage["artifact"] else "")
    sizes = (
        _format_if_known(format_bytes, stage["data_bytes"]),
        _format_if_known(format_count, stage["tokens"]),
        _format_if_known(format_count, stage["parameters"]),
        _format_if_known(format_bytes, stage["stored_bytes"]),
    )
    return [name, stage["action"], reason, *sizes]


def _cost_row(name: str, stage: dict[str, Any]) -> list[str]:
    memory = (
        format_bytes(nbytes) + ("*" if zero == stage["zero"] else "") for zero, nbytes in stage["memory_bytes"].items()
    )
    rollout_workers = f" + {stage['rollout_workers']['workers']}" if stage["rollout_workers"] else ""
    return [
        name,
        f"{stage['workers']}{rollout_workers} {stage['hardware']}",
        _format_if_known("{:.1e}".format, stage["flops"]),
        _format_if_known(format_duration, stage["seconds"]),
        *memory,
        format_bytes(stage["checkpoint_bytes"]),
    ]


def _describe_roles(stage: dict[str, Any]) -> str:
    rollouts = stage["rollout_workers"]
    host = f", with {format_bytes(rollouts['host_bytes'])} more on its host," if rollouts["host_bytes"] else ""
    text = (
        f"Each rollout worker needs at least {format_bytes(rollouts['memory_bytes'])}{host} "
        f"and samples {rollouts['decode_batch']} full-length completions at once."
    )
    if stage["seconds"]:
        sampling = format_duration(rollouts["seconds"])
        text += f" Sampling takes {sampling}, and training {format_duration(stage['trainer_seconds'])}."
    return text


def _format_if_known(formatter: Callable[[float], str], value: float | None) -> str:
    return formatter(value) if value else ""


def summary_metrics(metrics: Metrics) -> Metrics:
    """Select the metrics for a summary: a few of the stage's own, and most evaluation metrics (named `task.metric`)."""
    evaluated = {
        key: value for key, value in metrics.items() if "." in key and key.rpartition(".")[2] not in _DETAIL_METRICS
    }
    rewards = [key for key in evaluated if key.startswith(REWARD_METRIC)]
    if len(rewards) == 1:
        del evaluated[rewards[0]]  # With a single reward, it duplicates `score`.
    return {key: metrics[key] for key in _SUMMARY_METRICS if key in metrics} | evaluated


def metric_lines(entry: dict[str, Any], separator: str, select: Callable[[Metrics], Metrics] = dict) -> list[str]:
    """Format an artifact's own metrics, and then each evaluation's under the name of its data."""
    outdated = entry["outdated_metrics"]
    lines = [format_metrics(select(without_evaluations(entry["metrics"])), separator, outdated)]
    for evaluation in entry["evaluations"]:
        metrics = format_metrics(select(evaluation["metrics"]), separator, outdated)
        lines.append(f"on {evaluation['measured_on']}:{separator}{metrics}")
    return [line for line in lines if line]


def print_status(status: RunStatus, store: Store) -> None:
    rows = [_status_row(status, name) for name in status.stages]
    out.print(table(("stage", "state", "artifact", "step", "time", "metrics"), rows))
    _print_changes(status)
    _print_samples(status, store)
    echo(f"\n{status.name}: {run_state(status)}")


def _status_row(status: RunStatus, name: str) -> list[str]:
    stage = status.stages[name]
    state = f"{stage.state} ({stage.phase})" if stage.phase else stage_state(status, name)
    if stage.step is None:
        step = ""
    elif stage.finished:
        step = str(stage.step)
    else:
        step = f"{stage.step}/{stage.steps or '?'}"
    elapsed = _format_if_known(format_duration, stage.seconds)
    return [name, state, stage.artifact or "", step, elapsed, format_metrics(summary_metrics(stage.metrics), "\n")]


def _print_changes(status: RunStatus) -> None:
    """Print how each stage's evaluations differ from those of its starting model."""
    rows = []
    for name, stage in status.stages.items():
        metrics = summary_metrics(stage.metrics)
        for metric, change in stage.baseline.items():
            if metric in metrics and is_worth_showing(metric, change):
                start = format_number(change.start)
                end = format_number(metrics[metric])
                rows.append((name, metric, start, end, format_change(change), verdict(metric, change)))
    if rows:
        echo("")
        out.print(table(("stage", "metric", "start", "end", "change (95% interval)", ""), rows))


def _print_samples(status: RunStatus, store: Store) -> None:
    """Print the completions that a stage sampled before and after its training."""
    for name, stage in status.stages.items():
        if not stage.artifact or not stage.fingerprint:
            continue
        artifact = store.work(stage.fingerprint).open()
        samples = artifact.manifest.details.samples if artifact else None
        if samples:
            echo("")
            rows = [[text[:300] for text in (sample.prompt, sample.before, sample.after)] for sample in samples]
            out.print(table(("prompt", f"before {name}", f"after {name}"), rows))


def print_rollouts(rollouts: list[KeptRollout]) -> None:
    """Print each prompt, followed by its completions from the best to the worst."""
    for prompt, group in groupby(rollouts, key=lambda rollout: rollout.prompt):
        echo(f"\n{prompt}", "bold")
        for rollout in sorted(group, key=lambda rollout: -rollout.advantage):
            parts = [f"{name} -" if value is None else f"{name} {value:.3g}" for name, value in rollout.rewards.items()]
            detail = f" ({', '.join(parts)})" if len(rollout.rewards) > 1 else ""
            echo(f"  reward {rollout.reward:.3g}{detail}, advantage {rollout.advantage:+.2f}", "dim")
            echo(indent(rollout_transcript(rollout) or rollout.completion, "    "))


def print_lineage(root: dict[str, Any]) -> None:
    out.print(_add_lineage(Tree(root["name"]), root, set()))


def _add_lineage(tree: Tree, stage: dict[str, Any], seen: set[str]) -> Tree:
    """Add a stage and, recursively, its inputs. Inputs whose digests are in `seen` are not expanded again."""
    seen.add(stage["digest"])
    tree.add(sanitise("\n".join(_lineage_facts(stage))))
    for role, upstream in stage.get("inputs", {}).items():
        label = sanitise(f"{role}: {upstream['name']}")
        if upstream["digest"] in seen:
            tree.add(f"{label} (above)")
        else:
            _add_lineage(tree.add(label), upstream, seen)
    return tree


def _lineage_facts(stage: dict[str, Any]) -> list[str]:
    if "kind" not in stage:  # An input that is not in the store.
        return [f"digest    {stage['digest']}"]
    files = [f"{file['name']} {file['digest'][:12]}" for file in stage["data"]]
    facts = {
        "tags": " ".join(stage.get("tags", [])),
        "made": f"{stage['created']} by {stage['kind']}, seed {stage['seed']}, step {stage['step']}",
        "path": f"{stage['path']} ({format_bytes(stage['size'])})" if stage["path"] else "removed",
        "digest": stage["digest"],
        "settings": _format_pairs(stage["settings"]),
        "data": format_first_few(files, _MAX_FILES_SHOWN, "  "),
    }
    details = details_in(stage)
    if details.account:
        facts["rows"] = str(DataStats.from_stored(details.account))
    if len(details.sources) > 1:
        for number, source in enumerate(details.sources, 1):
            stats = DataStats.from_stored(source)
            facts[f"source {number}"] = f"`{source.name}` has {source.tokens:,} tokens: {stats}"
    facts["labels"] = details.labels or ""
    facts["metrics"] = f"\n{'':10}".join(metric_lines(stage, "  "))
    reference = stage["inputs"].get("reference") or stage["inputs"].get("from")
    if reference and "kl" in stage["metrics"]:
        facts["kl"] = f"is measured from {reference['name']}"
    if details.environment:
        setup = details.setup.model_dump() if details.setup else {}
        facts["versions"] = _format_pairs(details.environment.versions)
        facts["hardware"] = f"{details.environment.hardware}  {_format_pairs(setup)}"
    return [f"{name:10}{text}" for name, text in facts.items() if text.strip()]


def _format_pairs(values: dict[str, Any]) -> str:
    return "  ".join(
        f"{key} {value if isinstance(value, str) else json.dumps(value)}"
        for key, value in values.items()
        if value is not None
    )
