"""The command that lists what a store holds."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from typer import Argument, Option

from baton.artifacts import artifact_of
from baton.cli.console import echo, log, out, print_json, table
from baton.cli.options import JsonOption, StoreOption
from baton.cli.store import OUTDATED_NOTE, evaluations_as_json
from baton.cli.tables import metric_lines, summary_metrics
from baton.formatting import format_bytes
from pipeline.io.paths import sizes
from pipeline.store import Store
from pipeline.store.manifest import Metrics
from pipeline.store.names import ArtifactRef
from pipeline.store.unfinished import unfinished_stages
from pipeline.store.work import WorkDir, lease_holder


def ls(
    name: Annotated[str | None, Argument(help="List only the artifacts of NAME or NAME/STAGE.")] = None,
    unfinished: Annotated[bool, Option("--unfinished", help="List only the stages that have not finished.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the artifacts and the unfinished stages, with their sizes.

    Example: baton ls demo
    """
    listing = _Listing(Store.at(store), name)
    if as_json:
        print_json(listing.unfinished() if unfinished else listing.artifacts())
        return
    artifacts = [] if unfinished else listing.artifacts()
    stages = listing.unfinished()
    if not artifacts and not stages:
        what = "unfinished stages" if unfinished else "artifacts"
        log(f"The store {listing.store.root} has no {what}{f' of `{name}`' if name else ''}.")
        return
    if artifacts:
        headers = ("artifact", "tags", "created (UTC)", "size", "stored", "checkpoints", "metrics")
        out.print(table(headers, map(_artifact_row, artifacts)))
    if artifacts and stages:
        echo("")
    if stages:
        out.print(table(("unfinished", "state", "saved (UTC)", "stored", "checkpoints"), map(_unfinished_row, stages)))
    log(f"They take {format_bytes(sum(listing.stored.values()))} in all. `stored` includes a stage's checkpoints.")
    if any(entry["current"] for entry in artifacts):
        log("* The version that its recipe last used, which NAME/STAGE means.")
    if any(entry["outdated_metrics"] for entry in artifacts):
        log(OUTDATED_NOTE)


@dataclass
class _Listing:
    """The entries of `ls`, as it prints them in JSON."""

    store: Store
    name: str | None
    stored: dict[str, int] = field(default_factory=dict)  # Bytes by fingerprint, which several names may share.

    def artifacts(self) -> list[dict[str, Any]]:
        store = self.store
        current = set()
        for index in store.version_indexes():
            current_number = store.current_version(index)
            if current_number:
                current.add(index.reference(current_number))
        listed = dict(store.artifacts(warn=log))
        tags = {}
        for reference, snapshot, names in store.tagged():
            listed[reference] = snapshot  # A checkpoint is listed only if it has a tag.
            tags[reference] = names
        entries = []
        for reference, snapshot in sorted(listed.items(), key=lambda pair: pair[1].manifest.created):
            if not self._includes(reference):
                continue
            artifact = artifact_of(str(reference), snapshot, store)
            work = store.work(snapshot.fingerprint)
            entry = {
                "artifact": artifact.name,
                "kind": artifact.kind,
                "current": reference in current,
                "tags": tags.get(reference, []),
                "created": snapshot.manifest.created.isoformat(timespec="seconds"),
                "size": snapshot.size,
                "stored_size": self._stored_size(work),
                "path": str(snapshot.directory),
                "checkpoints": work.checkpoint_steps(),
                "metrics": artifact.metrics,
                "outdated_metrics": artifact.outdated_metrics,
                "evaluations": evaluations_as_json(store, snapshot.manifest.digest),
            }
            entries.append(entry)
        return entries

    def unfinished(self) -> list[dict[str, Any]]:
        entries = []
        for stage in unfinished_stages(self.store):
            if not self._includes(stage.name):
                continue
            last = stage.work.furthest_intact()
            entry = {
                "name": str(stage.name),
                "running": lease_holder(stage.work) is not None,
                "saved": last.manifest.created.isoformat(timespec="seconds") if last else None,
                "stored_size": self._stored_size(stage.work),
                "checkpoints": stage.work.checkpoint_steps(),
            }
            entries.append(entry)
        return entries

    def _includes(self, reference: ArtifactRef) -> bool:
        return self.name in (None, reference.name, f"{reference.name}/{reference.stage}")

    def _stored_size(self, work: WorkDir) -> int:
        if work.fingerprint not in self.stored:
            self.stored[work.fingerprint] = sum(sizes(work.root).values())
        return self.stored[work.fingerprint]


def _to_the_minute(time: str) -> str:
    return time[:16].replace("T", " ")


def _unfinished_row(entry: dict) -> tuple[str, ...]:
    return (
        entry["name"],
        "running" if entry["running"] else "stopped",
        _to_the_minute(entry["saved"] or ""),
        format_bytes(entry["stored_size"]),
        " ".join(map(str, entry["checkpoints"])),
    )


def _artifact_row(entry: dict) -> tuple[str, ...]:
    steps = " ".join(map(str, entry["checkpoints"]))
    return (
        entry["artifact"] + (" *" if entry["current"] else ""),
        " ".join(entry["tags"]),
        _to_the_minute(entry["created"]),
        format_bytes(entry["size"]),
        format_bytes(entry["stored_size"]),
        steps,
        "\n".join(metric_lines(entry, "\n", _listed_metrics)),
    )


def _listed_metrics(metrics: Metrics) -> Metrics:
    return {key: value for key, value in summary_metrics(metrics).items() if not key.endswith("_per_second")}
