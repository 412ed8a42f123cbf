"""Working out a stage's fingerprint, and under which revision the store already has work for it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from jobs.plan.data_faults import check_not_trained_on_other_splits, data_fault, first_shard
from jobs.plan.filter_faults import filter_fault
from jobs.plan.regrading import earlier_origin, grading_fault, grading_settings
from pipeline.config.corpus import MIXTURE_SETTING, CorpusSources, Phases
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.sources import data_role
from pipeline.core.errors import Damaged
from pipeline.data.preferences import rankings_file
from pipeline.data.shard_files import MIXTURE, tokens_by_source
from pipeline.data.sources import files_of
from pipeline.evaluation.results import PinnedEvaluation, pin_evaluations
from pipeline.io.files import DataFile
from pipeline.io.integrity import Watch
from pipeline.io.paths import AnyPath
from pipeline.models.corrections import CORRECTED, Faulty, fault_of
from pipeline.store import Store
from pipeline.store.code.files import PinnedFiles
from pipeline.store.digests import data_ref, pin_file
from pipeline.store.inputs import Input, Stored, unverified_paths
from pipeline.store.manifest import Origin
from pipeline.store.work import checkpoint_slot
from stages.pretrain.config import PretrainConfig


@dataclass(frozen=True)
class Fingerprinted:
    """A stage at the revision that it will run as, tied to the present content of all that it reads."""

    stage: StageSpec
    origin: Origin
    files: list[DataFile]
    evaluations: list[PinnedEvaluation]
    watch: Watch
    test_sets: dict[str, list[DataFile]]


def fingerprint_stage(
    stage: StageSpec,
    recipe: Recipe,
    sources: Mapping[str, Input],
    store: Store,
    rankings: AnyPath | None,
    upgrade: bool,
) -> Fingerprinted:
    """Choose the newest revision that has work in the store, and otherwise, or with `upgrade`, the current one.

    `sources` holds the stage's inputs by their names in the recipe. `rankings` is where human rankings are pinned.
    """
    watch = Watch.of(unverified_paths(sources[name] for name in stage.sources()))
    files = files_of(stage.config.sources()) + stored_rankings(stage, sources, store, rankings)
    files = [pin_file(file, store.root) for file in sorted(files, key=lambda file: file.source)]
    evaluations = pin_evaluations(stage, store, sources)
    inputs = {role: sources[name].input_ref(store) for role, name in stage.inputs.items()}
    data, code = list(map(data_ref, files)), stage.config.code

    stage = with_corpus_sources(stage, sources)
    test_sets = {
        task: [pin_file(file, store.root) for file in files_of(each)] for task, each in stage.test_sets.items()
    }

    others: dict[str, object] = {"weights": weights} if (weights := stage.weights()) else {}
    if test_sets:
        others["decontaminate"] = [data_ref(file).digest for files in test_sets.values() for file in files]
    if phases := mixture_of(stage, sources):
        others[MIXTURE_SETTING] = [list(phase) for phase in phases]
    if stage.best:  # An evaluation then picks the checkpoint that becomes the artifact.
        deciding = [pinned.identity for pinned in evaluations if stage.best.metric in pinned.evaluation.metrics]
        others["best_by"] = {"every": stage.every, "evaluation": deciding}
    others |= grading_settings(stage, sources, evaluations)
    if code:
        others["code"] = code.digest(PinnedFiles.of(code.project, store.root))

    def as_revision(stage: StageSpec) -> Fingerprinted:
        kind = f"own:{code.name}" if code else stage.config.kind
        settings = stage.fingerprinted_settings() | others
        # Tokenizing draws nothing at random, and the weights matter to it only where they split `max_tokens`.
        is_corpus = stage.config.product == "tokens" and stage.revision > 1
        if is_corpus and "max_tokens" not in settings:
            settings.pop("weights", None)
        origin = Origin(
            kind=kind,
            revision=stage.revision,
            seed=0 if is_corpus else recipe.seed,
            settings=settings,
            data=data,
            inputs=inputs,
        )
        # Rotating a token retrains nothing. Earlier releases fingerprinted it, and their work stays valid.
        if origin != origin.without_credentials() and not store.work(origin.fingerprint()).slots():
            origin = origin.without_credentials()
        return Fingerprinted(stage, origin, files, evaluations, watch, test_sets)

    current, *earlier = map(as_revision, stage.revisions())
    found = current if upgrade or not earlier else _newest_begun([current, *earlier], recipe, store)
    if not upgrade and not store.work(found.origin.fingerprint()).slots():
        check_not_trained_on_other_splits(stage, recipe.name, files, store)
        found = _before_corrected_grading([current, *earlier], sources, store) or found
    fault = _stored_fault(found, recipe, sources, store)
    if not fault:
        return found
    settings = current.origin.settings | {CORRECTED: True}
    corrected = replace(current, origin=current.origin.model_copy(update={"settings": settings}))
    if upgrade or store.work(corrected.origin.fingerprint()).slots():
        return corrected
    raise Faulty(fault)


def _newest_begun(revisions: list[Fingerprinted], recipe: Recipe, store: Store) -> Fingerprinted:
    begun = [(each, work) for each in revisions if (work := store.work(each.origin.fingerprint())).slots()]
    if len(begun) > 1 and begun[0][1].open():  # Another recipe's upgrade must not make this one retrain.
        versions = store.version_index(recipe.name, revisions[0].stage.name)
        begun = [(each, work) for each, work in begun if (made := work.open()) and versions.find(made)] or begun
    return begun[0][0] if begun else revisions[0]


def _before_corrected_grading(
    revisions: list[Fingerprinted], sources: Mapping[str, Input], store: Store
) -> Fingerprinted | None:
    for found in revisions:
        origin = earlier_origin(found.origin, found.stage, sources, store)
        if origin:
            return replace(found, origin=origin)
    return None


def _stored_fault(found: Fingerprinted, recipe: Recipe, sources: Mapping[str, Input], store: Store) -> str | None:
    """If the work that the stage would go on with has a fault, say so, and what the user can do."""
    stage = found.stage
    work = store.work(found.origin.fingerprint())
    snapshot = work.open()
    if not snapshot:
        with suppress(Damaged):  # Resuming passes over it.
            snapshot = work.open(checkpoint_slot(max(work.checkpoint_steps(), default=0)))
    snapshot = snapshot or first_shard(work)
    if not snapshot:
        return None
    fault = fault_of(snapshot, sources[stage.inputs["from"]]) if "from" in stage.inputs else None
    fault = fault or data_fault(stage, found.files, found.test_sets, snapshot) or filter_fault(stage, sources, snapshot)
    fault = fault or grading_fault(snapshot, stage, found.evaluations, recipe, sources, store)
    if not fault:
        return None
    message = f"An earlier version of Baton trained {stage.name} wrongly: {fault}. `baton run --upgrade` makes it anew."
    versions = store.version_index(recipe.name, stage.name)
    if number := versions.find(snapshot):
        message += f" To build on it as it is, remove the stage, and name `{versions.reference(number)}` in its place."
    return message


def with_corpus_sources(stage: StageSpec, sources: Mapping[str, Input]) -> StageSpec:
    """A corpus from outside the recipe has the names and weights that it was made with."""
    corpus = sources.get(stage.inputs.get("corpus", ""))
    if stage.corpus_sources or not isinstance(corpus, Stored):
        return stage
    count = len(tokens_by_source(corpus.snapshot))
    return replace(stage, corpus_sources=CorpusSources.of(corpus.snapshot.manifest.details, count))


def mixture_of(stage: StageSpec, sources: Mapping[str, Input]) -> Phases:
    """The phases in which a stage draws from its corpus, but for any weights that the corpus's own files hold."""
    if not (known := stage.corpus_sources):
        return []
    corpus = sources.get(stage.inputs["corpus"])
    if isinstance(corpus, Stored) and MIXTURE in corpus.snapshot.manifest.files:
        known = replace(known, weights=None)
    return known.phases(stage.config.mixture if isinstance(stage.config, PretrainConfig) else [])


def stored_rankings(
    stage: StageSpec, sources: Mapping[str, Input], store: Store, pinned_in: AnyPath | None
) -> list[DataFile]:
    """List the stage's data that comes from a `sample` or `rank` stage."""
    inputs = (sources.get(stage.inputs.get(data_role(index), "")) for index in range(len(stage.config.sources())))
    for_scoring = stage.config.product == "reward"
    return [
        replace(rankings_file(source, store, pinned_in, for_scoring), source=index)
        for index, source in enumerate(inputs)
        if isinstance(source, Stored)
    ]


def revision_notices(stage: StageSpec, recipe: Recipe) -> list[str]:
    """Tell the user that the stage goes on with what an earlier revision made, and what was wrong with that."""
    if not stage.earlier_revision:
        return []
    notices = [
        f"Reusing what revision {stage.revision} of this stage made. "
        f"`baton run --upgrade` makes it anew, by revision {stage.config.revision}."
    ]
    touched = ", ".join([stage.name, *recipe.downstream_of(stage.name)])
    for number, change in stage.later_revisions().items():
        if change.corrects:
            notices.append(
                f"Warning: revision {number} corrects a wrong result. {change.corrects} It affects {touched}."
            )
    return notices
