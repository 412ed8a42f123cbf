"""Commands that have a model write."""

import secrets
from typing import Annotated

from typer import Argument, Option

from baton.cli.console import print_json, write
from baton.cli.options import (
    JsonOption,
    ModelArgument,
    PrecisionOption,
    Raw,
    StoreOption,
    Temperature,
    TopK,
    TopP,
    finite,
)
from pipeline.store import Store
from pipeline.store.inputs import find_language_model

MaxTokens = Annotated[int, Option(min=1, help="The most tokens in a reply.")]
Penalty = Annotated[
    float, Option(min=0.01, max=100, callback=finite, help="Above 1, tokens so far become less likely.")
]
Seed = Annotated[int | None, Option(help="Makes the samples repeatable.")]
Stops = Annotated[list[str] | None, Option(metavar="TEXT", help="End a reply before this text. May be repeated.")]

_BETWEEN_REPLIES = "\n---\n"


def generate(
    model: ModelArgument,
    prompts: Annotated[list[str], Argument(help="The user's message, or the text to continue. Several make a batch.")],
    raw: Raw = False,
    temperature: Annotated[
        float | None,
        Option(min=0, callback=finite, help="Zero takes the likeliest token. By default 1, or 0 with beams."),
    ] = None,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    repetition_penalty: Penalty = 1.0,
    beams: Annotated[int | None, Option(min=1, help="Search for the likeliest reply with so many beams.")] = None,
    samples: Annotated[int, Option("--samples", "-n", min=1, help="Replies to each prompt.")] = 1,
    max_tokens: MaxTokens = 128,
    stop: Stops = None,
    seed: Seed = None,
    precision: PrecisionOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a model's reply to a prompt, or its continuation of it.

    Example: baton generate demo/ppo "Where does the fox live?"
    """
    found = find_language_model(model, Store.at(store))
    from pipeline.core.devices import default_device, inference_dtype
    from pipeline.generation.generator import GenerationParams, TextGenerator, encode_text, generate_with_transformers
    from pipeline.generation.sampling import SamplingParams
    from pipeline.models.frozen import load_for_inference, spec_of

    sampling = SamplingParams(
        float(not beams) if temperature is None else temperature, top_k, top_p, repetition_penalty
    )
    params = GenerationParams(sampling, max_tokens, _seed(seed), tuple(stop or ()), samples)
    spec = spec_of(found)
    cues = [encode_text(spec, prompt, raw) for prompt in prompts]
    if (beams or 1) > 1 or spec.config.is_encoder_decoder:
        device = default_device()
        stock = spec.transformers_model(inference_dtype(device, precision), device)
        texts = generate_with_transformers(spec, stock, cues, params, beams or 1)
    else:
        generator = TextGenerator(spec, load_for_inference(spec, precision).model)
        lines = generator.requests(cues, params)
        if len(lines) == 1 and not as_json:
            for [piece] in generator.stream(lines):
                write(piece)
            write("\n")
            return
        texts = generator.generate(lines)
    if as_json:
        print_json({"text": texts[0], "texts": texts})
    else:
        write(_BETWEEN_REPLIES.join(texts) + "\n")


def chat(
    models: Annotated[list[str], Argument(help="An artifact, a checkpoint, a folder or a Hub model. Or several.")],
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    temperature: Temperature = 0.7,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    repetition_penalty: Penalty = 1.0,
    max_tokens: MaxTokens = 512,
    stop: Stops = None,
    seed: Seed = None,
    precision: PrecisionOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Talk to a model, or to several at once. /reset starts anew, and /quit or Ctrl-D ends.

    Example: baton chat demo/sft demo/ppo
    """
    found = {name: find_language_model(name, Store.at(store)) for name in models}
    from baton.cli.chat import Dialogue, converse
    from pipeline.data.rows import Message
    from pipeline.generation.generator import GenerationParams, TextGenerator
    from pipeline.generation.sampling import SamplingParams

    params = GenerationParams(
        SamplingParams(temperature, top_k, top_p, repetition_penalty), max_tokens, _seed(seed), tuple(stop or ())
    )
    opening = [Message(role="system", content=system)] if system else []
    dialogues = {name: Dialogue(TextGenerator.load(each, precision), params, opening) for name, each in found.items()}
    converse(dialogues, as_json)
    if as_json:
        print_json({name: each.system + each.turns for name, each in dialogues.items()})


def _seed(given: int | None) -> int:
    return secrets.randbits(32) if given is None else given
