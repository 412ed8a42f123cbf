"""A pretraining corpus in a recipe: its named sources, their filters, and the mixture that is drawn from them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from pipeline.config.conditions import RULE_SETS, Condition
from pipeline.config.sources import Source, SourceName
from pipeline.config.values import BaseConfig, NonNegative, Text, number_repeats, one_or_more, resolve_reference
from pipeline.core.errors import UsageError, suggest
from pipeline.core.secrets import redact_url
from pipeline.store.manifest import Manifest
from pipeline.store.migrations import corpus_source_names
from pipeline.store.names import BUILTIN, FUNCTION

MIXTURE_SETTING = "mixture"  # Its key in an origin's settings.


def _check_filter(text: str, info: ValidationInfo) -> str:
    if FUNCTION.fullmatch(text):
        return resolve_reference(text, info)
    name = text.lower().removeprefix(BUILTIN)
    if name in RULE_SETS:
        return name
    Condition.parse(text)
    return text


Filters = Annotated[list[Annotated[str, AfterValidator(_check_filter)]], one_or_more(str)]


class FilterBlock(BaseConfig):
    filter: Filters = Field([])
    """Keep only the documents that pass these: `file.py:name`, a condition, `gopher`, `c4` or `fineweb`."""


class CorpusSource(FilterBlock, Source):
    name: SourceName | None = None
    """What the mixture and the metrics call it. Defaults to the name of its file, folder or dataset."""


def default_names(sources: Sequence[Source]) -> list[str]:
    """Name each source after the last part of its path that is not a glob. Repeated names are numbered."""
    names = []
    for source in sources:
        parts = [part for part in PurePosixPath(redact_url(source.source)).parts if not re.search(r"[*?]", part)]
        stem = parts[-1].lstrip(".").partition(".")[0]
        names.append(re.sub(r"[^\w-]", "_", stem)[:50] or "source")
    return number_repeats(names)


def _check_start(at: Any) -> int | str:
    is_percentage = isinstance(at, str) and re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)?%", at)
    if at == "decay" or is_percentage or (type(at) is int and at >= 0):
        return at
    raise ValueError(f"expected a number of steps, a share of them such as 80%, or `decay`, and found {at!r:.80}")


class MixturePhase(BaseConfig):
    at: Annotated[int | str, BeforeValidator(_check_start)] = 0
    """When it begins: after this many steps, after a share of them such as `80%`, or with the `decay`."""
    weights: dict[Text, NonNegative]
    """The sources' relative weights, by name. A source that is left out is not drawn from."""


def _as_phases(raw: Any) -> Any:
    """A mapping of weights is one phase."""
    items = raw if isinstance(raw, list) else [raw]
    phases = []
    for item in items:
        is_weights = isinstance(item, dict) and not {"weights", "at"} & item.keys()
        phases.append({"weights": item} if is_weights else item)
    return phases


def _check_distinct_starts(mixture: list[MixturePhase]) -> list[MixturePhase]:
    for earlier, later in pairwise(mixture):
        if earlier.at == later.at:
            weights = ", ".join(f"{name}: {weight:g}" for name, weight in (earlier.weights | later.weights).items())
            raise ValueError(
                f"a list is a list of phases, and two of these begin at `{later.at}`, so only the last would be "
                f"used. To mix the sources, write `mixture: {{{weights}}}`. For a later phase, write "
                "`{at: 80%, weights: {...}}`"
            )
    return mixture


_Weights = dict[str, float]
Mixture = Annotated[
    list[MixturePhase],
    BeforeValidator(_as_phases, json_schema_input_type=_Weights | list[MixturePhase | _Weights]),
    AfterValidator(_check_distinct_starts),
]
# A mixture as it is fingerprinted: each phase's `at`, and its weights in the order of the sources.
Phases = list[tuple[int | str, list[float]]]


@dataclass(frozen=True)
class CorpusSources:
    """The names and weights of a corpus's sources. They are no part of its tokens, so they are free to change."""

    names: list[str]
    weights: list[float] | None = None  # None means that the sources are pooled.

    @classmethod
    def of(cls, corpus: Manifest) -> Self:
        """Those that a stored corpus was made with."""
        return cls(corpus_source_names(corpus), corpus.details.weights)

    def phases(self, mixture: Sequence[MixturePhase]) -> Phases:
        """Resolve a stage's `mixture`. Until its first phase, the sources' own weights hold."""
        unknown = {name for phase in mixture for name in phase.weights} - set(self.names)
        if unknown:
            name = min(unknown)
            raise UsageError(
                f"`mixture` names `{name}`, and the corpus has no such source. {suggest(name, self.names)}"
            )
        if not all(any(phase.weights.values()) for phase in mixture):
            raise UsageError("each phase of `mixture` needs a source with a weight above 0")
        phases: Phases = [(phase.at, [phase.weights.get(name, 0.0) for name in self.names]) for phase in mixture]
        begins_at_once = bool(mixture) and mixture[0].at == 0
        if self.weights and not begins_at_once:
            phases.insert(0, (0, self.weights))
        return phases


def quotas(total: float, weights: Sequence[float], available: Sequence[float]) -> list[float]:
    """Split `total` in proportion to `weights`. A source's shortfall is redistributed to the others."""
    amounts = [0.0] * len(weights)
    weight_left = sum(weights)
    for source in sorted(range(len(weights)), key=lambda source: available[source] / weights[source]):
        amounts[source] = min(available[source], total * weights[source] / weight_left)
        total -= amounts[source]
        weight_left -= weights[source]
    return amounts


def _first_step(at: int | str, steps: int, last_undecayed: int) -> int:
    if isinstance(at, int):
        return at
    return last_undecayed if at == "decay" else round(steps * float(at.removesuffix("%")) / 100)


def first_steps(phases: Phases, steps: int, last_undecayed: int) -> list[tuple[int, list[float]]]:
    """Give each phase's start as the number of steps before it."""
    return [(_first_step(at, steps, last_undecayed), weights) for at, weights in phases]


def check_phase_order(mixture: Sequence[MixturePhase], steps: int, last_undecayed: int) -> None:
    """Raise unless each phase lasts for at least one step."""
    starts = [_first_step(phase.at, steps, last_undecayed) for phase in mixture]
    if any(start >= end for start, end in pairwise([*starts, steps])):
        raise UsageError(
            f"The phases of `mixture` must begin in order, each at a step of its own within the {steps:,} steps. "
            f"They begin after {starts}."
        )
