"""What a recipe would run, as tables and as JSON."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from rich.tree import Tree

from baton.cli.console import harmless, out, table, tell
from baton.formatting import count, duration, figures, size
from jobs.estimates import ZERO_STAGES, estimates
from jobs.plan import Plan, Planned
from pipeline.data.sources import files_of
from pipeline.data.stats import DataStats
from pipeline.store import Store
from pipeline.store.manifest import Metrics
from pipeline.store.runs import RunStatus

_HEADLINES = ("documents", "prompts", "groups", "loss", "score", "kl", "best_step", "tokens_per_second")
_DETAILS = ("word_perplexity", "margin", "rank_correlation", "calibration_error", "repetition")
_FILES_SHOWN = 8


def plan_as_json(plan: Plan) -> dict[str, Any]:
    costs = estimates(plan)
    stages = {each.stage.name: _planned(each) | asdict(costs[each.stage.name]) for each in plan.stages}
    return {"name": plan.recipe.name, "stages": stages, "warnings": plan.warnings}


def _planned(planned: Planned) -> dict[str, Any]:
    return {
        "action": planned.action,
        "reason": planned.reason,
        "artifact": planned.version,
        "inputs": planned.stage.inputs,
        "data_bytes": None
        if planned.unreached
        else sum(file.size for file in files_of(planned.stage.config.sources())),
    }


def print_plan(plan: Plan) -> None:
    stages = plan_as_json(plan)["stages"]
    out.print(table(("stage", "action", "why", "data", "tokens", "parameters"), map(_what, stages.items())))
    if costs := [_cost(name, stage) for name, stage in stages.items() if stage["memory_bytes"]]:
        tell("\nEstimates. Memory is for each worker, and * marks the ZeRO stage that would run.\n")
        zeros = (f"ZeRO {zero}" for zero in ZERO_STAGES)
        out.print(table(("stage", "workers", "FLOPs", "time", *zeros, "checkpoint"), costs))
    for warning in plan.warnings + [f"{name}: {each}" for name, stage in stages.items() for each in stage["warnings"]]:
        tell(f"\nWarning: {warning}", "yellow")


def _what(named: tuple[str, dict[str, Any]]) -> list[str]:
    name, stage = named
    why = stage["reason"] + (f" ({stage['artifact']})" if stage["artifact"] else "")
    sizes = _known(size, stage["data_bytes"]), _known(count, stage["tokens"]), _known(count, stage["parameters"])
    return [name, stage["action"], why, *sizes]


def _cost(name: str, stage: dict[str, Any]) -> list[str]:
    memory = (size(each) + "*" * (zero == stage["zero"]) for zero, each in stage["memory_bytes"].items())
    work = _known("{:.1e}".format, stage["flops"]), _known(duration, stage["seconds"])
    return [name, f"{stage['workers']} {stage['hardware']}", *work, *memory, size(stage["checkpoint_bytes"])]


def _known(written: Callable[[float], str], value: float | None) -> str:
    return written(value) if value else ""


def headlines(metrics: Metrics) -> Metrics:
    """Most evaluations, whose names have a dot, and a few figures of the stage's own."""
    evaluated = {key: value for key, value in metrics.items() if "." in key and key.split(".")[1] not in _DETAILS}
    return {key: metrics[key] for key in _HEADLINES if key in metrics} | evaluated


def print_status(status: RunStatus, store: Store) -> None:
    rows = [
        (
            name,
            stage.state,
            stage.artifact or "",
            "" if stage.step is None else str(stage.step) if stage.finished else f"{stage.step}/{stage.steps or '?'}",
            duration(stage.seconds) if stage.seconds else "",
            figures(headlines(stage.metrics), "\n"),
        )
        for name, stage in status.stages.items()
    ]
    out.print(table(("stage", "state", "artifact", "step", "time", "metrics"), rows))
    for name, stage in status.stages.items():
        artifact = store.work(stage.fingerprint).open() if stage.artifact and stage.fingerprint else None
        if artifact and (samples := artifact.manifest.details.get("samples")):
            tell("")
            rows_of_samples = [[each[key][:300] for key in ("prompt", "before", "after")] for each in samples]
            out.print(table(("prompt", f"before {name}", f"after {name}"), rows_of_samples))
    tell(f"\n{status.name}: {status.state}")


def print_findings(findings: dict[str, Any]) -> None:
    nodes, collective = findings["nodes"], findings["collective"]
    out.print(table(("node", "CPUs", "GPUs"), ([str(value) for value in node.values()] for node in nodes)))
    tell(f"\nEvery node reaches {findings['store']}, and has {_pairs(findings['versions'])}")
    tell(f"A collective among {collective['workers']} workers worked, over {collective['backend']}.")


def print_lineage(top: dict[str, Any]) -> None:
    out.print(_branch(Tree(top["name"]), top, set()))


def _branch(tree: Tree, stage: dict[str, Any], drawn: set[str]) -> Tree:
    drawn.add(stage["digest"])
    tree.add(harmless("\n".join(_facts(stage))))
    for role, earlier in stage.get("inputs", {}).items():
        label = harmless(f"{role}: {earlier['name']}")
        if earlier["digest"] in drawn:
            tree.add(f"{label} (above)")
        else:
            _branch(tree.add(label), earlier, drawn)
    return tree


def _facts(stage: dict[str, Any]) -> list[str]:
    if "kind" not in stage:
        return [f"digest    {stage['digest']}"]
    environment = stage.get("environment", {})
    facts = {
        "made": f"{stage['created']} by {stage['kind']}, seed {stage['seed']}, step {stage['step']}",
        "path": f"{stage['path']} ({size(stage['size'])})",
        "digest": stage["digest"],
        "settings": _pairs(stage["settings"]),
        "data": "  ".join(f"{file['name']} {file['digest'][:12]}" for file in stage["data"][:_FILES_SHOWN])
        + (f"  and {len(stage['data']) - _FILES_SHOWN} more" if len(stage["data"]) > _FILES_SHOWN else ""),
        "rows": str(DataStats.from_json(stage["account"])) if "account" in stage else "",
        "labels": stage.get("labels", ""),
        "metrics": figures(stage["metrics"]),
        "versions": _pairs(environment.get("versions", {})),
        "hardware": f"{environment.get('hardware', '')}  {_pairs(stage.get('setup', {}))}",
    }
    return [f"{name:10}{text}" for name, text in facts.items() if text.strip()]


def _pairs(block: dict[str, Any]) -> str:
    return "  ".join(
        f"{key} {value if isinstance(value, str) else json.dumps(value)}"
        for key, value in block.items()
        if value is not None
    )
