"""Commands that read and tidy the store."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, confirm

from baton.cli.console import out, print_json, say, table, tell
from baton.cli.options import ArtifactArgument, JsonOption, StoreOption
from baton.cli.tables import headlines, print_lineage
from baton.formatting import figure, figures, size
from pipeline.core.errors import Damaged, UsageError
from pipeline.store import Store
from pipeline.store.gc import find_garbage, remove_garbage
from pipeline.store.lineage import differences, lineage
from pipeline.store.manifest import Snapshot
from pipeline.store.names import ArtifactRef
from pipeline.store.results import stored_metrics
from pipeline.store.verify import discard_damaged, verify_store


def _existing(uri: str | None) -> Store:
    if not (store := Store.at(uri)).root.exists():
        raise UsageError(f"There is no store at {store.root}. Give `--store`, or set BATON_STORE.")
    return store


def _open(text: str, store: Store) -> tuple[str, Snapshot]:
    exact, snapshot = store.open(ArtifactRef.of(text))
    return str(exact), snapshot


def ls(
    name: Annotated[str | None, Argument(help="Only this recipe's, or NAME/STAGE's.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the artifacts.

    Example: baton ls demo
    """
    opened = Store.at(store)
    found = [
        {
            "artifact": str(reference),
            "kind": artifact.manifest.origin.kind,
            "tags": [tag for tag, number in series.tags().items() if series.reference(number) == reference],
            "created": artifact.manifest.created.isoformat(timespec="seconds"),
            "size": artifact.size,
            "path": str(artifact.place),
            "checkpoints": opened.work(artifact.fingerprint).checkpoint_steps(),
            "metrics": artifact.manifest.metrics | stored_metrics(opened.root, artifact.manifest.digest),
        }
        for reference, artifact in sorted(opened.artifacts(), key=lambda pair: pair[1].manifest.created)
        if name in (None, reference.name, f"{reference.name}/{reference.stage}")
        for series in [opened.series(reference.name, reference.stage)]
    ]
    if as_json:
        print_json(found)
    elif found:
        out.print(table(("artifact", "tags", "created (UTC)", "size", "checkpoints", "metrics"), map(_listed, found)))
    else:
        say(f"The store {opened.root} has no artifacts" + (f" of `{name}`." if name else "."))


def _listed(each: dict) -> tuple[str, ...]:
    created, steps = each["created"][:16].replace("T", " "), " ".join(map(str, each["checkpoints"]))
    metrics = {key: value for key, value in headlines(each["metrics"]).items() if not key.endswith("_per_second")}
    return each["artifact"], " ".join(each["tags"]), created, size(each["size"]), steps, figures(metrics, "\n")


def show(artifact: ArtifactArgument, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """Draw an artifact's lineage, with settings, data digests, library versions and hardware.

    Example: baton show demo/ppo:v1
    """
    opened = _existing(store)
    (print_json if as_json else print_lineage)(lineage(*_open(artifact, opened), opened))


def diff(a: ArtifactArgument, b: ArtifactArgument, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """Say which settings and inputs differ between two artifacts, and how their metrics compare.

    Example: baton diff demo/ppo:v1 demo/ppo:v2
    """
    opened = _existing(store)
    (name_a, one), (name_b, other) = _open(a, opened), _open(b, opened)
    found = differences(one.manifest.origin, other.manifest.origin)
    if not found and one.manifest.step != other.manifest.step:
        found = [f"step: {one.manifest.step} -> {other.manifest.step}"]
    first, second = (each.manifest.metrics | stored_metrics(opened.root, each.manifest.digest) for each in (one, other))
    metrics = {key: [first[key], second[key]] for key in headlines(first) if key in second}
    if as_json:
        print_json({"a": name_a, "b": name_b, "differences": found, "metrics": metrics})
        return
    tell("\n".join(found) or "The same settings and inputs made both.")
    if metrics:
        tell("")
        out.print(table(("metric", name_a, name_b), ((key, *map(figure, pair)) for key, pair in metrics.items())))


def verify(
    artifact: Annotated[str | None, Argument(help="Only this artifact or checkpoint.")] = None,
    discard: Annotated[bool, Option("--discard", help="Take what is damaged out of use, to be made anew.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every checksum. Exits 1 if anything is damaged.

    Example: baton verify
    """
    opened = _existing(store)
    findings = list(verify_store(opened, opened.manifest_of(ArtifactRef.of(artifact)) if artifact else None))
    damaged = [finding for finding in findings if finding.faults]
    for finding in damaged if discard else ():
        discard_damaged(finding)
    if as_json:
        listed = [{"name": finding.name, "faults": finding.faults} for finding in damaged]
        print_json({"checked": len(findings), "damaged": listed, "discarded": discard})
    else:
        for finding in damaged:
            tell(f"{finding.name} is damaged{', and is discarded' if discard else ''}: {'; '.join(finding.faults)}")
        tell(f"Checked {len(findings)}: {len(damaged) or 'none'} damaged.")
    if damaged and not discard:
        raise Damaged("Restore what is damaged from a copy, or run `baton verify --discard` to have it made anew.")


def gc(
    yes: Annotated[bool, Option("--yes", "-y", help="Remove without asking.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the checkpoints and stray files that nothing needs, and then remove them if told to. Artifacts stay.

    Example: baton gc --yes
    """
    opened = _existing(store)
    listed = list(find_garbage(opened))
    write = say if as_json else tell
    for item in listed:
        write(f"{size(item.size):>9}  {item.what}")
    total = size(sum(item.size for item in listed))
    asking = bool(listed) and sys.stdin.isatty()
    agreed = not dry_run and (yes or (asking and confirm(f"Remove {total}?", err=True)))
    removed = remove_garbage(opened, listed) if agreed else []
    if as_json:
        print_json([{"what": item.what, "size": item.size, "removed": item in removed} for item in listed])
    if removed:
        write(f"Removed {size(sum(item.size for item in removed))}.")
    else:
        write(f"Nothing was removed. `baton gc --yes` would free {total}." if listed else "There is nothing to remove.")


def export(
    artifact: ArtifactArgument,
    folder: Annotated[Path, Argument(help="A new or empty folder.")],
    precision: Annotated[Literal["fp32", "bf16", "fp16"], Option(help="Of the weights.")] = "fp32",
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a Hugging Face folder, with a model card made from the lineage.

    Example: baton export demo/ppo ./my-model --precision bf16
    """
    from pipeline.models.export import export_model

    opened = _existing(store)
    name, snapshot = _open(artifact, opened)
    export_model(name, snapshot, opened, folder, precision)
    if as_json:
        print_json({"artifact": name, "path": str(folder.absolute())})
    else:
        tell(str(folder.absolute()))
