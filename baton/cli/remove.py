"""The command that removes a version, a checkpoint or an unfinished stage."""

from collections.abc import Iterator
from typing import Annotated

from typer import Option, confirm

from baton.cli.console import echo, log, print_json
from baton.cli.options import ArtifactArgument, JsonOption, StoreOption
from baton.cli.store import existing_store, has_terminal
from baton.formatting import format_bytes
from pipeline.core.errors import UsageError
from pipeline.store.names import ArtifactRef
from pipeline.store.removal import Removal, carry_out, plan_removal
from pipeline.store.work import ARTIFACT


def rm(
    artifact: ArtifactArgument,
    yes: Annotated[bool, Option("--yes", "-y", help="Remove without asking.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would go, but remove nothing.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove a version, an unfinished stage or one checkpoint. Shows what depends on it, and asks first.

    Example: baton rm demo/ppo:v1
    """
    from stages.upgrades.faults import own_fault

    opened = existing_store(store)
    reference = ArtifactRef.of(artifact)
    removal = plan_removal(opened, reference)
    size = removal.size  # It is measured on first use, which must be before the files go.
    show_line = log if as_json else echo
    for line in _describe(removal):
        show_line(line)
    if not dry_run:
        if not yes:
            _ask(removal)
        carry_out(opened, reference, removal, own_fault)
        show_line(f"Removed {removal.name}.")
    if as_json:
        outcome = {
            "artifact": str(removal.name),
            "size": size,
            "tags": list(map(str, removal.tags)),
            "kept_for": removal.kept_for,
            "shared_with": removal.shared_with,
            "dependents": removal.dependents,
            "removed": not dry_run,
        }
        print_json(outcome)


def _ask(removal: Removal) -> None:
    if not has_terminal():
        raise UsageError(f"There is no terminal to ask on, so {removal.name} stays. Pass `--yes` to remove it.")
    confirm(f"Remove {removal.name}?", err=True, abort=True)


def _describe(removal: Removal) -> Iterator[str]:
    name = removal.name
    yield f"Removing {name} frees {format_bytes(removal.size)}."
    if not removal.version and ARTIFACT in removal.slots:
        yield "Its training had ended, and the result goes with it. Running its recipe would give that a version."
    if name.step is None and removal.checkpoint_steps:
        yield f"Its checkpoints go with it: {', '.join(map(str, removal.checkpoint_steps))}."
    if removal.tags:
        yield f"Its tags go with it: {', '.join(map(str, removal.tags))}."
    if removal.kept_for:
        yield f"What these also name stays: {', '.join(removal.kept_for)}."
    if removal.shared_with:
        yield f"These have the same work, and lose it too: {', '.join(removal.shared_with)}."
    if removal.is_current:
        yield f"{name.name}/{name.stage} means this version, and will mean none until its recipe runs again."
    if not removal.dependents:
        yield f"Nothing{' else' if removal.shared_with else ''} in the store depends on it."
        return
    yield f"These depend on it. They stay, but a recipe that names {name} will not run:"
    for dependent in removal.dependents:
        yield f"  {dependent}"
