"""Arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

StoreOption = Annotated[
    str | None, Option("--store", metavar="URI", help="The store. By default BATON_STORE, or else ./baton-store.")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON value.")]
ArtifactArgument = Annotated[str, Argument(help="NAME/STAGE, with :vN, :latest or :TAG, and @STEP for a checkpoint.")]
ModelArgument = Annotated[str, Argument(help="An artifact, a checkpoint, a folder or a Hub model.")]
