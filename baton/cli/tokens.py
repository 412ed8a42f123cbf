"""Commands that look inside a model."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, TypedDict

from rich.columns import Columns
from typer import Argument, Option

from baton.cli.console import harmless, out, print_json, table, tell
from baton.cli.options import JsonOption, ModelArgument, PrecisionOption, Raw, StoreOption, Temperature, TopK, TopP
from pipeline.core.errors import UsageError
from pipeline.store import Store
from pipeline.store.inputs import find_input, find_language_model

_BAR_CELLS = 12
_EIGHTHS = " ▏▎▍▌▋▊▉"


def tokens(
    model: ModelArgument,
    text: Annotated[str, Argument(help="The text to split.")],
    chat: Annotated[bool, Option("--chat", help="As a user's message, inside the chat template.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a text's fragments and their ids.

    Example: baton tokens demo/tokenize "The fox eats figs."
    """
    folder = find_input(model, Store.at(store)).folder(weights=False)
    from pipeline.generation.detokenizer import TokenBytes
    from pipeline.generation.generator import check_unicode, encode_text
    from pipeline.models.spec import ModelSpec

    spec = ModelSpec(folder, "chat")
    if chat and not spec.chat.tokenizer.chat_template:
        raise UsageError(f"`{model}` has no chat template. Leave out `--chat`.")
    ids = list(encode_text(spec, text, raw=False).ids) if chat else spec.chat.raw(check_unicode(text), framed=False)
    fragments = list(map(TokenBytes(spec.chat.tokenizer.backend_tokenizer).text, ids))
    if as_json:
        print_json({"ids": ids, "tokens": fragments})
    else:
        print_tokens(ids, fragments)


def next(
    models: Annotated[list[str], Argument(help="An artifact, a checkpoint, a folder or a Hub model. Or several.")],
    text: Annotated[str, Argument(help="The user's message, or the text to continue.")],
    raw: Raw = False,
    temperature: Temperature = 1.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    count: Annotated[int, Option("--count", "-n", min=1, help="How many tokens to show.")] = 10,
    precision: PrecisionOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the likeliest next tokens, before and after temperature, top-k and top-p.

    Example: baton next demo/sft demo/ppo "Where does the fox live?" --top-p 0.9
    """
    found = {name: find_language_model(name, Store.at(store)) for name in models}
    from pipeline.generation.detokenizer import TokenBytes
    from pipeline.generation.generator import TextGenerator, encode_text
    from pipeline.generation.sampling import SamplingParams

    sampling = SamplingParams(temperature, top_k, top_p) if temperature else SamplingParams(top_p=0)
    candidates = {}
    for name, source in found.items():
        generator = TextGenerator.load(source, precision)
        token_bytes = TokenBytes(generator.spec.chat.tokenizer.backend_tokenizer)
        logits = generator.next_logits(encode_text(generator.spec, text, raw))
        before, after = logits.softmax(-1)[0], sampling.distribution(logits).exp()[0]
        candidates[name] = [
            Candidate(id=i, token=token_bytes.text(i), before=float(before[i]), after=float(after[i]))
            for i in before.argsort(descending=True, stable=True)[:count].tolist()
        ]
    if as_json:
        print_json(candidates)
    else:
        print_candidates(candidates, shaped=sampling != SamplingParams())


class Candidate(TypedDict):
    id: int
    token: str
    before: float
    after: float


def _quoted(fragment: str) -> str:
    """So that spaces and line breaks can be seen."""
    return json.dumps(fragment, ensure_ascii=False).replace("\\\\x", "\\x")


def _bar(share: float) -> str:
    cells, rest = divmod(round(share * _BAR_CELLS * 8), 8)
    return f"{share:6.1%} {'█' * cells}{_EIGHTHS[rest]}" if share else "     -"


def print_tokens(ids: Sequence[int], fragments: Sequence[str]) -> None:
    out.print(table(("id", "token"), zip(map(str, ids), map(_quoted, fragments), strict=True)))
    tell(f"\n{len(ids)} tokens")


def print_candidates(candidates: Mapping[str, Sequence[Candidate]], shaped: bool) -> None:
    """`shaped` is whether any rule of sampling tells before from after."""
    tables = []
    for name, listed in candidates.items():
        rows = [(_quoted(each["token"]), _bar(each["before"]), _bar(each["after"])) for each in listed]
        drawn = table(
            ("token", "before", "after") if shaped else ("token", "probability"), (r[: 2 + shaped] for r in rows)
        )
        drawn.title, drawn.title_justify = harmless(name), "left"
        tables.append(drawn)
    out.print(Columns(tables, padding=(1, 4)))
