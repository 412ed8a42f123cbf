"""Arguments and options that several commands share."""

import json
import math
import secrets
from contextlib import suppress
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

StoreOption = Annotated[
    str | None, Option("--store", metavar="URI", help="The artifact store. Default: $BATON_STORE or ./baton-store.")
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as a single JSON value.")]
ArtifactArgument = Annotated[
    str, Argument(help="NAME/STAGE, optionally with :vN, :latest or :TAG, and @STEP for a checkpoint.")
]
ModelArgument = Annotated[str, Argument(help="An artifact, a checkpoint, a folder or a Hub model.")]
ModelsArgument = Annotated[list[str], Argument(help="One or more artifacts, checkpoints, folders or Hub models.")]
PrecisionOption = Annotated[Literal["fp32", "bf16"] | None, Option(help="Default: fp32 on CPU, bf16 on GPU.")]
Port = Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 picks a free port.")]
Host = Annotated[str, Option(help="The address to listen on. Any address other than loopback needs an API key.")]
ApiKey = Annotated[
    str | None,
    Option(envvar="BATON_API_KEY", help="Prefer the environment variable: other users can read a command line."),
]


def finite(value: float | None) -> float | None:
    """Reject NaN and infinity. Typer's range check lets NaN through."""
    if value is not None and not math.isfinite(value):
        raise BadParameter(f"{value} is not a finite number.")
    return value


Raw = Annotated[bool, Option("--raw", help="Skip the chat template, as for a base model.")]
Temperature = Annotated[float, Option(min=0, callback=finite, help="The sampling temperature. 0 is greedy decoding.")]
TopK = Annotated[int, Option(min=0, help="Top-k sampling. 0 disables it.")]
TopP = Annotated[float, Option(min=0, max=1, callback=finite, help="Top-p (nucleus) sampling. 1 disables it.")]


def seed_or_random(seed: int | None) -> int:
    return secrets.randbits(32) if seed is None else seed


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, dict) and "tools" not in value:
            return value
    raise BadParameter("""it must be a JSON object without `tools`, such as '{"enable_thinking": false}'.""")


TemplateKwargs = Annotated[
    dict | None, Option(parser=_json_object, metavar="JSON", help="Variables for the chat template, as a JSON object.")
]
