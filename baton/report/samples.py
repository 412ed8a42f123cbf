"""Sample completions of the same prompts from each of a run's models. They are cached in the store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from pydantic import ValidationError

from baton.report.runs import RunView, StageView
from pipeline.config.evaluation import Evaluate
from pipeline.config.sources import RowOptions
from pipeline.core.errors import BatonError, UsageError
from pipeline.data.layouts import read_rows
from pipeline.data.rows import Prompt
from pipeline.data.sources import files_of
from pipeline.data.stats import DataStats
from pipeline.store import Store
from pipeline.store.inputs import Stored
from pipeline.store.records import digest_of
from pipeline.store.results import EvalResult, result_path, stored_result
from stages import KINDS

_MAX_ROWS_READ = 200
_MAX_TOKENS, _TEMPERATURE = 96, 0.7


def recipe_prompts(run: RunView, count: int) -> list[Prompt]:
    """Return up to `count` of the recipe's prompts: held-out ones if any, or else those of the last stage with some.

    Data that cannot be read is skipped, since files may have moved after the run.
    """
    for data in _prompt_sources(run) if count else ():
        with suppress(ValidationError, UsageError):
            options = RowOptions(run.header.recipe.get("chat_template_kwargs", {}))
            rows = read_rows(files_of(Evaluate(prompts=data).prompts or []), "prompts", DataStats(), options)
            distinct = list({repr(row): row for row in islice(rows, _MAX_ROWS_READ)}.values())
            if distinct:
                return distinct[:count]
    return []


def _prompt_sources(run: RunView) -> Iterator[list]:
    """Yield the recipe's sources of prompts, in order of preference."""
    blocks = [stage.recipe_block for stage in reversed(run.stages)]
    for evaluate in (block.get("evaluate", {}) for block in (*blocks, run.header.recipe)):
        yield from filter(None, (evaluate.get("prompts"), evaluate.get("answers")))
    for block in blocks:
        if (kind := KINDS.get(block["kind"])) and kind.config.layout in ("prompts", "chat"):
            yield block["data"]


def is_language_model(stage: StageView) -> bool:
    return stage.artifact is not None and stage.artifact.manifest.product in ("base", "chat")


def replies_of(stage: StageView, prompts: Sequence[Prompt], store: Store, log: Callable[[str], None]) -> list[str]:
    """Return the stage's completion of each prompt, loading its model only on a cache miss."""
    assert stage.artifact
    asked = [[row.prompt, row.template_args] if row.template_args else row.prompt for row in prompts]
    key = f"replies-{digest_of([asked, _MAX_TOKENS, _TEMPERATURE])[:32]}"
    cache_path = result_path(store.root, stage.artifact.manifest.digest, key)
    if not (result := stored_result(cache_path)):
        source = Stored(stage.status.artifact or stage.name, stage.artifact)
        log(f"{source.name}: answering {len(prompts)} prompts")
        try:
            result = EvalResult(metrics={}, replies=_generate(source, prompts))
        except BatonError as error:
            return [f"({error})"] * len(prompts)
        with suppress(OSError):  # The store may be read-only.
            result.replace(cache_path)
    return result.replies


def _generate(source: Stored, prompts: Sequence[Prompt]) -> list[str]:
    """Generate a completion per prompt, with the same seed for every model. A base model continues the last message."""
    from pipeline.generation.generator import GenerationParams, TextGenerator, encode_chat, encode_text
    from pipeline.generation.sampling import SamplingParams

    generator, replies = TextGenerator.load(source, None), []
    for seed, prompt in enumerate(prompts):
        try:
            if generator.spec.product == "base":
                encoded = encode_text(generator.spec, prompt.prompt[-1]["content"], raw=True)
            else:
                encoded = encode_chat(generator.spec, prompt.prompt, args=prompt.template_args)
            replies += generator.generate(
                generator.requests([encoded], GenerationParams(SamplingParams(_TEMPERATURE), _MAX_TOKENS, seed))
            )
        except UsageError as error:
            replies.append(f"({error})")
    return replies
