"""Commands that name versions, and copy them to other stores."""

from typing import Annotated

from typer import Argument, Option

from baton.cli.console import echo, print_json
from baton.cli.options import ArtifactArgument, JsonOption, StoreOption
from pipeline.store import Store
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
