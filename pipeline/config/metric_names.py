"""Metrics that have two names, and names that could mean two metrics.

A lone source's metrics are reported only under the pooled names. Its own names are resolved to those when a gate,
`best` or `--by` is parsed, so these mean the same once a second source is added.
"""

from collections.abc import Iterable

from pipeline.config.gates import START, Gate
from pipeline.config.recipe import StageSpec
from pipeline.core.errors import UsageError


def aliases_of(stage: StageSpec, prefix: str = "") -> dict[str, str]:
    """Map the names of the lone sources' metrics to the names that the stage reports them under."""
    return {
        prefix + alias: prefix + metric
        for evaluation in stage.evaluations
        for alias, metric in evaluation.aliases.items()
    }


def gate_aliases(stage: StageSpec, earlier: Iterable[StageSpec]) -> dict[str, str]:
    """The aliases that a stage's gates may use. A name that an earlier stage's metric has is none."""
    aliases = aliases_of(stage) | aliases_of(stage, START)
    for other in earlier:
        aliases |= aliases_of(other, f"{other.name}.")
        for metric in other.metrics():
            aliases.pop(f"{other.name}.{metric}", None)
    return aliases


def check_unambiguous(gate: Gate, stage: StageSpec, earlier: Iterable[StageSpec]) -> None:
    """Raise if a name is both EVALUATION.SOURCE.METRIC and STAGE.METRIC, as `chat.chat.loss` can be."""
    own: set[str] = set()
    for evaluation in stage.evaluations:
        prefixes = tuple(f"{evaluation.name}.{name}." for name in evaluation.source_names)
        own |= {name for name in evaluation.metrics if name in (gate.metric, gate.other) and name.startswith(prefixes)}
    for other in earlier:
        ambiguous = own & {f"{other.name}.{metric}" for metric in other.metrics()}
        if ambiguous:
            raise UsageError(
                f"`{ambiguous.pop()}` is a metric of one of this stage's evaluation sources, and of the stage "
                f"{other.name}. Give the source another `name`"
            )
