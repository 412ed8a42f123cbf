"""The Python API for evaluating a model and generating from it. Both load it in the calling process."""

import json
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from baton.artifacts import Artifact
from baton.cli.console import log
from jobs.plan.recipes import as_plain
from jobs.run.evaluate import evaluate_model
from pipeline.core.errors import UsageError, explain_os_errors
from pipeline.store import Store
from pipeline.store.inputs import find_language_model

Model = Artifact | str | Path


def evaluate(
    model: Model,
    *,
    store: str | Path | None = None,
    precision: str | None = None,
    output: str | Path | None = None,
    progress: bool = True,
    **options: Any,
) -> dict[str, float]:
    """Return what `baton eval --json` prints. The options are the keys of a recipe's `evaluate`, such as `text`."""
    block = json.loads(
        json.dumps(options, default=lambda value: value.name if isinstance(value, Artifact) else as_plain(value))
    )
    with explain_os_errors():
        say = log if progress else lambda _: None
        return evaluate_model(
            _name(model), block, _store(model, store), _checked(precision), say, Path(output) if output else None
        )


def generate(
    model: Model,
    prompts: str | Sequence[str],
    *,
    store: str | Path | None = None,
    raw: bool = False,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    samples: int = 1,
    max_tokens: int = 128,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    precision: str | None = None,
) -> list[str]:
    """Return `samples` completions of each prompt, in order, as `baton generate` does."""
    from pipeline.generation.generator import GenerationParams, TextGenerator, encode_text
    from pipeline.generation.sampling import SamplingParams

    if not (
        temperature >= 0 and top_k >= 0 and 0 <= top_p <= 1 and repetition_penalty > 0 and min(samples, max_tokens) > 0
    ):
        raise UsageError("A sampling option is out of range. `baton generate --help` gives the ranges.")
    sampling, stops = (
        SamplingParams(temperature, top_k, top_p, repetition_penalty),
        (stop,) if isinstance(stop, str) else tuple(stop),
    )
    params = GenerationParams(sampling, max_tokens, secrets.randbits(32) if seed is None else seed, stops, samples)
    generator = TextGenerator.load(find_language_model(_name(model), _store(model, store)), _checked(precision))
    texts = [prompts] if isinstance(prompts, str) else prompts
    encoded = [encode_text(generator.spec, text, raw, args=chat_template_kwargs or {}) for text in texts]
    return generator.generate(generator.requests(encoded, params))


def _name(model: Model) -> str:
    return model.name if isinstance(model, Artifact) else str(model)


def _store(model: Model, store: str | Path | None) -> Store:
    return Store.at(model.store if isinstance(model, Artifact) and model.store else store)


def _checked(precision: str | None) -> str | None:
    if precision not in (None, "fp32", "bf16"):
        raise UsageError(f"`precision` must be fp32 or bf16, and is {precision!r}.")
    return precision
