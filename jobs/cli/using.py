"""Commands that use a model."""

import secrets
import sys
from typing import Annotated, Literal

from typer import Argument, Option

from jobs.cli.options import JsonOption, ModelArgument, StoreOption
from jobs.display.console import harmless, print_json
from pipeline.errors import UsageError
from pipeline.inputs import find_input
from pipeline.store import Store


def generate(
    model: ModelArgument,
    prompt: Annotated[str, Argument(help="The user's message, or the text to continue.")],
    raw: Annotated[bool, Option("--raw", help="Skip the chat template, as for a base model.")] = False,
    temperature: Annotated[float, Option(min=0, help="Zero takes the likeliest token.")] = 1.0,
    top_k: Annotated[int, Option(min=0, help="Sample among so many tokens. Zero is all.")] = 0,
    top_p: Annotated[float, Option(min=0, max=1, help="Sample among the tokens that make up this probability.")] = 1.0,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 128,
    seed: Annotated[int | None, Option(help="Makes the sample repeatable.")] = None,
    precision: Annotated[Literal["fp32", "bf16"] | None, Option(help="By default fp32 on CPU.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a model's reply to a prompt, or its continuation of it.

    Example: baton generate demo/ppo "Where does the fox live?"
    """
    found = find_input(model, Store.at(store))
    if found.product() not in ("base", "chat"):
        raise UsageError(f"`{model}` does not generate text. Name a pretrained, SFT or PPO model.")
    from pipeline.generation.sampling import Sampling
    from pipeline.generation.speaker import Speaker

    sampling = Sampling(temperature, top_k or None, top_p)
    key = secrets.randbits(32) if seed is None else seed
    text = Speaker.load(found, precision).respond(prompt, raw, sampling, max_tokens, key)
    if as_json:
        print_json({"text": text})
    else:
        print(harmless(text) if sys.stdout.isatty() else text)
