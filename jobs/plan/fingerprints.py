"""Working out a stage's fingerprint, from its settings and the content of all that it reads."""

from collections.abc import Mapping
from dataclasses import replace

from pipeline.config.branch import BRANCH, BRANCH_POINT
from pipeline.config.corpus import MIXTURE_SETTING, CorpusSources, Phases
from pipeline.config.evaluation import task_name
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.sources import data_role
from pipeline.data.preferences import rankings_file, scored_files
from pipeline.data.sources import files_of
from pipeline.evaluation.results import files_of_task, pin_evaluations
from pipeline.io.files import DataFile
from pipeline.io.integrity import Watch
from pipeline.io.paths import AnyPath
from pipeline.planning.branches import BranchPoint, check_origin, replay_notices
from pipeline.planning.fingerprints import TEST_BENCHMARKS, Fingerprinted, grading_settings
from pipeline.store import Store
from pipeline.store.digests import content_digest, data_ref, pin_file
from pipeline.store.inputs import Input, Stored, Unmade, unverified_paths
from pipeline.store.manifest import Origin
from pipeline.store.migrations import weights_in_corpus
from stages import kind_of
from stages.upgrades import choose_work, unpaired_warnings


def fingerprint_stage(
    stage: StageSpec,
    recipe: Recipe,
    sources: Mapping[str, Input],
    store: Store,
    rankings: AnyPath | None,
    upgrade: bool,
) -> Fingerprinted:
    """Fingerprint a stage. Unless `upgrade` is set, it keeps any work that an earlier release did on it.

    `sources` holds the stage's inputs by their names in the recipe. `rankings` is where human rankings are pinned.
    """
    watch = Watch.of(unverified_paths(sources[name] for name in stage.sources()))
    files = files_of(stage.config.sources()) + stored_rankings(stage, sources, store, rankings)
    files = [pin_file(file, store.root) for file in sorted(files, key=lambda file: file.source)]
    evaluations = pin_evaluations(stage, store, sources)
    test_sets = {
        task: [pin_file(file, store.root) for file in files_of(data)] for task, data in stage.test_sets.items()
    }
    stage = with_corpus_sources(stage, sources)

    settings = stage.config.fingerprinted_settings() | stage.config.implied_settings(stage.resources)
    if stage.weights():
        settings["weights"] = stage.weights()
    if test_sets:
        settings["decontaminate"] = [data_ref(file).digest for test_set in test_sets.values() for file in test_set]
    if stage.test_benchmarks:  # As for their results, a built-in task's name stands for its data.
        settings[TEST_BENCHMARKS] = {
            task_name(task): [content_digest(path, store.root) for path in files_of_task(task)]
            for task in stage.test_benchmarks
        }
    phases = mixture_of(stage, sources)
    if phases:
        settings[MIXTURE_SETTING] = [list(phase) for phase in phases]
    settings |= grading_settings(stage, sources, evaluations)

    origin = Origin(
        kind=stage.config.kind,
        revision=stage.config.revision,
        seed=recipe.seed_of(stage.name),
        settings=settings,
        data=[data_ref(file) for file in files],
        inputs={role: sources[name].input_ref(store) for role, name in stage.inputs.items()},
    )
    origin = kind_of(stage).fingerprint(stage, origin, store)
    notices = []
    if BRANCH in stage.inputs:
        origin = _branched(stage, origin, sources)
    else:
        notices = replay_notices(stage, origin, sources.get(stage.inputs.get("from", "")))
    current = Fingerprinted(stage, origin, sources, files, evaluations, watch, test_sets)
    chosen = choose_work(current, recipe, store, upgrade)
    return replace(chosen, notices=(*chosen.notices, *notices, *unpaired_warnings(current, store)))


def _branched(stage: StageSpec, origin: Origin, sources: Mapping[str, Input]) -> Origin:
    parent = sources[stage.inputs[BRANCH]]
    assert isinstance(parent, Stored)
    if not any(isinstance(sources[name], Unmade) for name in stage.inputs.values()):
        check_origin(stage, origin, parent)
    point = BranchPoint.at(parent, stage.inherited)
    return origin.model_copy(update={"settings": origin.settings | {BRANCH_POINT: point.model_dump(mode="json")}})


def with_corpus_sources(stage: StageSpec, sources: Mapping[str, Input]) -> StageSpec:
    """A corpus from outside the recipe has the names and weights that it was made with."""
    corpus = sources.get(stage.inputs.get("corpus", ""))
    if stage.corpus_sources or not isinstance(corpus, Stored):
        return stage
    return replace(stage, corpus_sources=CorpusSources.of(corpus.snapshot.manifest))


def mixture_of(stage: StageSpec, sources: Mapping[str, Input]) -> Phases:
    """The phases in which a stage draws from its corpus, but for any weights that the corpus's own files hold."""
    corpus_sources = stage.corpus_sources
    if not corpus_sources:
        return []
    corpus = sources.get(stage.inputs["corpus"])
    if isinstance(corpus, Stored) and weights_in_corpus(corpus.snapshot):
        corpus_sources = replace(corpus_sources, weights=None)
    return corpus_sources.phases(kind_of(stage).mixture(stage))


def stored_rankings(
    stage: StageSpec, sources: Mapping[str, Input], store: Store, pinned_in: AnyPath | None
) -> list[DataFile]:
    """List the stage's data that comes from a `sample` or `rank` stage."""
    for_scoring = stage.config.product == "reward"
    files = []
    for index in range(len(stage.config.sources())):
        source = sources.get(stage.inputs.get(data_role(index), ""))
        if not isinstance(source, Stored):
            continue
        if stage.config.layout == "chat":
            files += [replace(file, source=index) for file in scored_files(source.snapshot)]
        else:
            files.append(replace(rankings_file(source, store, pinned_in, for_scoring), source=index))
    return files
