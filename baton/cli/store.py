"""Commands that inspect, verify, garbage-collect and export the store's artifacts."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, confirm

from baton.cli.console import echo, log, print_json
from baton.cli.options import ArtifactArgument, JsonOption, StoreOption
from baton.cli.tables import print_lineage, print_rollouts
from baton.formatting import format_bytes
from pipeline.core.errors import Damaged, UsageError
from pipeline.evaluation.measurements import measurements_of
from pipeline.evaluation.outdated import outdated_metrics
from pipeline.io.files import HUB
from pipeline.store import Store
from pipeline.store.gc import find_garbage, remove_garbage
from pipeline.store.lineage import lineage
from pipeline.store.manifest import Snapshot
from pipeline.store.names import ArtifactRef
from pipeline.store.rollouts import kept_steps, read_step
from pipeline.store.verify import discard_damaged, verify_store

OUTDATED_NOTE = "An outdated metric is from an earlier, faulty grader. `baton run` or `baton eval` measures it again."


def existing_store(uri: str | None) -> Store:
    store = Store.at(uri)
    if not store.root.exists():
        raise UsageError(f"There is no store at {store.root}. Give `--store`, or set BATON_STORE.")
    return store


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _open(text: str, store: Store) -> tuple[str, Snapshot]:
    resolved, snapshot = store.open(ArtifactRef.of(text))
    return str(resolved), snapshot


def evaluations_as_json(store: Store, model_digest: str) -> list[dict[str, Any]]:
    measurements = measurements_of(store, model_digest)
    return [{"measured_on": measurement.label, "metrics": measurement.result.metrics} for measurement in measurements]


def show(
    artifact: ArtifactArgument,
    recipe: Annotated[bool, Option("--recipe", help="Print a recipe that makes it again, with its ancestors.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show an artifact's lineage. It includes settings, data digests, library versions and hardware.

    Example: baton show demo/ppo:v1
    """
    opened = existing_store(store)
    name, snapshot = _open(artifact, opened)
    if recipe:
        _print_recipe(name, snapshot, opened, as_json)
        return
    root = lineage(name, snapshot, opened)
    stages = list(_stages_in(root))
    for stage in stages:
        input_names = [source["name"] for source in stage["inputs"].values()]
        stage["outdated_metrics"] = outdated_metrics(opened, stage["digest"], input_names)
        stage["evaluations"] = evaluations_as_json(opened, stage["digest"])
    if as_json:
        print_json(root)
        return
    print_lineage(root)
    if any(stage["outdated_metrics"] for stage in stages):
        log(OUTDATED_NOTE)


def _print_recipe(name: str, snapshot: Snapshot, store: Store, as_json: bool) -> None:
    from jobs.plan.recipe_text import INEXACT
    from jobs.plan.reproduction import recipe_text

    text = recipe_text(name, snapshot, store)
    if INEXACT in text:
        log(f"Warning: {INEXACT}. The recipe's comments say why.")
    if as_json:
        print_json({"artifact": name, "recipe": text})
    else:
        sys.stdout.write(text)


def _stages_in(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Walk a lineage, skipping the inputs that are not in the store."""
    if "kind" in node:
        yield node
        for source in node["inputs"].values():
            yield from _stages_in(source)


def verify(
    artifact: Annotated[str | None, Argument(help="Verify only this artifact or checkpoint.")] = None,
    discard: Annotated[
        bool, Option("--discard", help="Discard damaged items, so that the next run rebuilds them.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every checksum. Exits with status 1 if anything is damaged.

    Example: baton verify
    """
    opened = existing_store(store)
    manifest = opened.manifest_of(ArtifactRef.of(artifact)) if artifact else None
    findings = list(verify_store(opened, manifest))
    damaged = [finding for finding in findings if finding.faults]
    if discard:
        for finding in damaged:
            discard_damaged(finding)
    if as_json:
        entries = [{"name": finding.name, "faults": finding.faults} for finding in damaged]
        print_json({"checked": len(findings), "damaged": entries, "discarded": discard})
    else:
        state = "damaged, and is discarded" if discard else "damaged"
        for finding in damaged:
            echo(f"{finding.name} is {state}: {'; '.join(finding.faults)}")
        echo(f"Checked {len(findings)}: {len(damaged) or 'none'} damaged.")
    if damaged and not discard:
        raise Damaged("Restore the damaged files from a backup, or run `baton verify --discard` and rerun the recipe.")


def gc(
    yes: Annotated[bool, Option("--yes", "-y", help="Remove without asking.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the files, but remove nothing.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove unneeded checkpoints and stray files. Asks first. Artifacts and tagged checkpoints are never removed.

    Example: baton gc --yes
    """
    opened = existing_store(store)
    garbage = list(find_garbage(opened))
    show_line = log if as_json else echo
    for item in garbage:
        show_line(f"{format_bytes(item.size):>9}  {item.what}")
    total = format_bytes(sum(item.size for item in garbage))
    confirmed = yes and not dry_run
    if garbage and not yes and not dry_run and has_terminal():
        confirmed = confirm(f"Remove {total}?", err=True)
    removed = remove_garbage(opened, garbage) if confirmed else []
    if as_json:
        print_json([{"what": item.what, "size": item.size, "removed": item in removed} for item in garbage])
    if removed:
        show_line(f"Removed {format_bytes(sum(item.size for item in removed))}.")
    elif garbage:
        show_line(f"Nothing was removed. `baton gc --yes` would free {total}.")
    else:
        show_line("There is nothing to remove.")


def export(
    artifact: ArtifactArgument,
    folder: Annotated[str, Argument(help="A new or empty folder, or hf://OWNER/NAME to upload to the Hub.")],
    precision: Annotated[Literal["fp32", "bf16", "fp16"], Option(help="The dtype of the exported weights.")] = "fp32",
    public: Annotated[bool, Option("--public", help="Allow a public repository. By default it is private.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Export a model as a Hugging Face folder. Its model card is generated from its lineage.

    Example: baton export demo/ppo ./my-model --precision bf16
    """
    from jobs.plan.reproduction import recipe_text
    from pipeline.models.export import export_model
    from pipeline.models.upload import upload_model

    opened = existing_store(store)
    name, snapshot = _open(artifact, opened)
    recipe = recipe_text(name, snapshot, opened, published=True)
    if folder.startswith(HUB):
        path = upload_model(name, snapshot, opened, folder.removeprefix(HUB), precision, public, recipe)
    else:
        export_model(name, snapshot, opened, Path(folder), precision, recipe)
        path = str(Path(folder).absolute())
    if as_json:
        print_json({"artifact": name, "path": path})
    else:
        echo(path)


def rollouts(
    stage: Annotated[
        str, Argument(help="NAME/STAGE of a PPO or GRPO stage, which may be running, or a version of it.")
    ],
    step: Annotated[
        int | None, Option(min=1, help="Default: the latest step or, with --json, every kept step.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show an RL stage's completions, with their rewards and advantages.

    Example: baton rollouts demo/ppo --step 1
    """
    reference = ArtifactRef.of(stage)
    work = existing_store(store).work_of(reference)
    step = step or reference.step
    steps = kept_steps(work)
    if not steps:
        raise UsageError(f"{stage} has no rollouts. PPO and GRPO keep them, once their first step has ended.")
    if step and step not in steps:
        nearest = min(steps, key=lambda kept: abs(kept - step))
        raise UsageError(f"The rollouts of step {step} are not kept. The nearest are those of step {nearest}.")
    if as_json:
        chosen = [step] if step else steps
        print_json([rollout.model_dump() for number in chosen for rollout in read_step(work, number)])
    else:
        shown = step or steps[-1]
        log(f"Step {shown}. Steps from {steps[0]} to {steps[-1]} are kept.")
        print_rollouts(read_step(work, shown))
