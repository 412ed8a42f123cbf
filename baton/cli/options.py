"""Arguments that several commands share."""

import math
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

StoreOption = Annotated[
    str | None, Option("--store", metavar="URI", help="The store. By default BATON_STORE, or else ./baton-store.")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON value.")]
ArtifactArgument = Annotated[str, Argument(help="NAME/STAGE, with :vN, :latest or :TAG, and @STEP for a checkpoint.")]
ModelArgument = Annotated[str, Argument(help="An artifact, a checkpoint, a folder or a Hub model.")]
PrecisionOption = Annotated[Literal["fp32", "bf16"] | None, Option(help="By default fp32 on CPU, and bf16 on a GPU.")]
Port = Annotated[int, Option(min=0, max=65535, help="Zero takes any that is free.")]
Host = Annotated[str, Option(help="Any address but loopback needs an API key.")]
Key = Annotated[
    str | None, Option(envvar="BATON_API_KEY", help="Prefer the variable, as other users can read a command line.")
]


def finite(value: float | None) -> float | None:
    """A range lets `nan` through."""
    if value is not None and not math.isfinite(value):
        raise BadParameter(f"{value} is not a finite number.")
    return value


Raw = Annotated[bool, Option("--raw", help="Skip the chat template, as for a base model.")]
Temperature = Annotated[float, Option(min=0, callback=finite, help="Zero takes the likeliest token.")]
TopK = Annotated[int, Option(min=0, help="Sample among so many tokens. Zero is all.")]
TopP = Annotated[float, Option(min=0, max=1, callback=finite, help="Sample among the tokens that make up this share.")]
