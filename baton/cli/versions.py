"""Commands that name versions, and copy them to other stores."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, BadParameter, Option

from baton.cli.console import echo, log, print_json
from baton.cli.options import ArtifactArgument, JsonOption, StoreOption
from baton.formatting import format_bytes
from pipeline.store import Store
from pipeline.store.copy import copy_version
from pipeline.store.names import ArtifactRef
from pipeline.store.tags import delete_tag, set_tag


def tag(
    artifact: ArtifactArgument,
    tag: Annotated[str, Argument(help="Its name from then on is NAME/STAGE:TAG.")],
    delete: Annotated[bool, Option("--delete", help="Delete this tag of NAME/STAGE instead.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Name a version or a checkpoint. A tagged checkpoint is kept by `gc`, and by the run that is making it.

    Example: baton tag demo/pretrain:v1 jan
    """
    opened = Store.at(store)
    reference = ArtifactRef.of(artifact)
    name = str(ArtifactRef(reference.name, reference.stage, tag))
    previous: str | None
    if delete:
        target = None
        previous = delete_tag(opened, reference, tag)
        message = f"{name} is deleted."
    else:
        resolved, previous = set_tag(opened, reference, tag)
        target = str(resolved)
        message = f"{name} names {target}."
    if as_json:
        print_json({"tag": name, "artifact": target, "previous": previous})
    else:
        echo(f"{message} It named {previous} before." if previous else message)


def copy(
    artifact: ArtifactArgument,
    to: Annotated[str, Option("--to", metavar="STORE", help="A folder or a bucket. It may hold other work.")],
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a version to another store, with its ancestors and evaluations. Repeat it to go on after a kill.

    Example: baton copy demo/ppo:v1 --to s3://models/store
    """
    if not to:  # Otherwise an unset shell variable would mean the default store.
        raise BadParameter("name a folder or a bucket.", param_hint="--to")
    destination = Store.at(to)
    notices = []

    def notify(notice: str) -> None:
        notices.append(notice)
        log(notice, "yellow")

    items = []
    for item in copy_version(ArtifactRef.of(artifact), Store.at(store), destination, notify):
        items.append(item)
        outcome = f"copied {format_bytes(item.written)}" if item.written else "already there"
        log(f"{item.destination}: {outcome}, verified.")
    name = next(item.destination for item in items if item.requested)
    if as_json:
        entries = [asdict(item) for item in items]
        print_json({"artifact": name, "store": str(destination.root), "items": entries, "notices": notices})
    else:
        echo(f"{artifact} is {name} in {destination.root}.")
