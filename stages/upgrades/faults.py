"""The faults of earlier releases. Each is a function from stored work to what is wrong with it, or to None."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pipeline.config.recipe import Recipe
from pipeline.core.errors import Damaged, UsageError
from pipeline.io.urls import is_remote
from pipeline.planning.fingerprints import Fingerprinted
from pipeline.store import Store
from pipeline.store.ancestry import starting_models
from pipeline.store.inputs import Folder, HubModel, Input, Stored
from pipeline.store.manifest import InputRef, Snapshot
from pipeline.store.names import ArtifactRef
from pipeline.store.work import REMOVED
from stages.upgrades import data, grading, models, rates, replies
from stages.upgrades.work import StoredStage, StoredWork

Work = TypeVar("Work", bound=StoredWork)

# The store alone shows these, so they are also looked for in another recipe's artifacts.
FAULTS: list[Callable[[StoredWork], str | None]] = [
    models.misloaded_source,
    models.ignored_positions,
    models.lost_buffers,
    models.unmerged_experts,
    rates.rate_for_new_model,
    grading.too_few_scores,
    grading.misread_answers,
    replies.unparsed_channels,
]
# These need the stage's recipe.
STAGE_FAULTS: list[Callable[[StoredStage], str | None]] = [
    models.ignored_text_config,
    data.misread_rows,
    data.ignored_weights,
    data.dropped_copies,
    data.ignored_benchmarks,
    data.missed_contamination,
    data.misapplied_filter,
    grading.ignored_columns,
    grading.scored_without_prompts,
    grading.misgraded_best_step,
    grading.best_step_by_shared_limit,
    grading.samples_without_answers,
    replies.lost_tool_calls,
]

# Faults that the store does not show, by kind and revision. Such work is reused, with this as a warning.
_PROMPTS = "Tools and tool calls were written as plain text, and a template could leave out a turn."
_PAIRS = f"Reasoning was thrown away, and pairs with tied or reversed scores counted as wins. {_PROMPTS}"
POSSIBLE_FAULTS = {
    ("sft", 1): f"Reasoning was thrown away, and replies marked as bad or as context were trained on. {_PROMPTS}",
    ("reward", 1): _PAIRS,
    ("dpo", 1): _PAIRS,
    ("ppo", 1): _PROMPTS,
    ("grpo", 1): _PROMPTS,
    ("sample", 1): _PROMPTS,
    ("rank", 1): (
        "Any truncated completions were not marked, so DPO gave them a stop token, "
        "and the stage succeeded however few completions were scored."
    ),
}


class Faulty(UsageError):
    """A run would build on stored work that has a fault."""


def stage_fault(snapshot: Snapshot, current: Fingerprinted, recipe: Recipe, store: Store) -> str | None:
    """Say what is wrong with this work of the stage."""
    start = current.sources.get(current.stage.inputs.get("from", ""))
    work = StoredStage(snapshot, store, start, current, recipe)
    return _first_fault(FAULTS, work) or _first_fault(STAGE_FAULTS, work)


def check_input(name: str, source: Stored, store: Store) -> None:
    """Stop at another recipe's artifact if it has a fault or descends from one, unless `name` pins its version."""
    if not ArtifactRef.parse(name) or _is_pinned(name):
        return
    pending = [(name, source.snapshot)]
    while pending:
        description, snapshot = pending.pop()
        fault = own_fault(snapshot, store)
        if fault:
            raise Faulty(
                f"An earlier version of Baton trained {description} wrongly: {fault}. "
                f"Run its recipe with `--upgrade`, or name `{source.name}` to build on it as it is."
            )
        for start in starting_models(snapshot.manifest.origin.inputs):
            parent = store.open_input(start) or store.removed_input(start)
            if parent:
                pending.append((f"{start.name}, which {name} descends from,", parent))


def own_fault(snapshot: Snapshot, store: Store) -> str | None:
    """Say what the store alone shows to be wrong with a result. `baton rm` records that, as it may take its files."""
    if snapshot.location.parent.name == REMOVED:
        return snapshot.manifest.details.fault
    start = snapshot.manifest.origin.inputs.get("from")
    return _first_fault(FAULTS, StoredWork(snapshot, store, _published_model(start))) if start else None


def check_rankings(current: Fingerprinted, store: Store) -> None:
    """Stop training on rankings whose truncated completions are not marked, unless their version is pinned."""
    if current.origin.kind not in ("dpo", "sft"):
        return
    for name in current.stage.inputs.values():
        source = current.sources[name]
        if (
            isinstance(source, Stored)
            and not _is_pinned(name)
            and data.has_unmarked_truncations(source.snapshot, store)
        ):
            raise Faulty(
                f"An earlier version of Baton did not mark the truncated completions in {source.name}, so "
                f"{current.stage.name} would learn to stop after them. Run the recipe that ranked them with "
                f"`--upgrade`, or name `{source.name}` as the data to train on it as it is."
            )


def unpaired_warnings(current: Fingerprinted, store: Store) -> list[str]:
    """Warn rejection sampling of the prompts that an earlier `rank` did not score."""
    if current.origin.kind != "sft":
        return []
    sources = [current.sources[name] for name in current.stage.inputs.values()]
    return [
        f"Warning: an earlier version of Baton left out of {source.name} any prompt whose completions were all alike. "
        "To train on those too, run the recipe that ranked them with `--upgrade`."
        for source in sources
        if isinstance(source, Stored) and data.lacks_unpaired_prompts(source.snapshot, store)
    ]


def check_splits(current: Fingerprinted, recipe: Recipe, store: Store) -> None:
    """Stop a stage that has no work only because its last version also read the files of other splits."""
    left_out = {name for file in current.files for name in file.left_out}
    if not left_out:
        return
    versions = store.version_index(recipe.name, current.stage.name)
    last = None
    with suppress(Damaged):
        last = store.artifact(versions, max(versions.numbers(), default=0))
    if not last or StoredWork(last, store, None).first_reader_stats is None:
        return
    trained_on = sorted(left_out & {file.name for file in last.manifest.origin.data})
    if trained_on:
        raise Faulty(
            f"An earlier version of Baton trained {current.stage.name} on every split of its data, such as "
            f"{trained_on[0]}. `baton run --upgrade` retrains it on one split. "
            "To keep it as it is, give the source `split: all`."
        )


def _first_fault(checks: Iterable[Callable[[Work], str | None]], work: Work) -> str | None:
    for check in checks:
        fault = check(work)
        if fault:
            return fault
    return None


def _is_pinned(name: str) -> bool:
    reference = ArtifactRef.parse(name)
    return reference is not None and (reference.label not in (None, "latest") or reference.step is not None)


def _published_model(start: InputRef) -> Input | None:
    """The folder or Hub model that `start` refers to, or None if it is from the store."""
    if start.fingerprint:
        return None
    is_folder = Path(start.name).is_absolute() or is_remote(start.name)
    return Folder(start.name) if is_folder else HubModel(start.name, start.digest)
