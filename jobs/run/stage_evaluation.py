"""Evaluating a stage's artifact, and the models that it is compared with, on the workers."""

import gc
from dataclasses import replace

import torch

from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.data.stats import DataStats
from pipeline.evaluation.baselines import Baseline, baselines_of
from pipeline.evaluation.context import EvalModel
from pipeline.evaluation.evaluate import evaluate
from pipeline.evaluation.generative import with_policy_format
from pipeline.evaluation.results import PinnedEvaluation
from pipeline.models.frozen import spec_of
from pipeline.models.spec import ModelSpec
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Metrics, Snapshot, raise_if_damaged
from pipeline.training.checkpoint_store import verify_checksums
from pipeline.training.context import StageRun


def evaluate_artifact(
    stage_run: StageRun, evaluations: list[PinnedEvaluation], artifact: Snapshot, pg: ProcessGroup
) -> Metrics:
    """Run the missing evaluations on the committed files, so that what is measured is what the next stage gets."""
    store = stage_run.store
    digest = artifact.manifest.digest
    missing = pg.broadcast(lambda: [pinned for pinned in evaluations if not pinned.cached_result(store, digest)])
    if not missing:
        return {}
    free_memory(pg.device)
    raise_if_damaged(f"The stored {stage_run.stage.name}", verify_checksums(artifact, pg))
    model = EvalModel(_spec_of_artifact(artifact), pg, stage_run.context(pg).inference_dtype)
    metrics: Metrics = {}
    for pinned in missing:
        result = evaluate(pinned, model)
        metrics |= result.metrics
        if pg.is_main:
            pinned.save(result, store, digest)
            stats = DataStats.from_stored(result.account)
            if stats.dropped or stats.truncated or stats.repaired or stats.notices:
                stage_run.progress.notify(f"evaluate.{pinned.evaluation.name} {stats}")
    return metrics


def evaluate_baselines(
    stage_run: StageRun, evaluations: list[PinnedEvaluation], artifact: Snapshot, pg: ProcessGroup
) -> None:
    """Measure the starting model, and the versions that gates name. Often their own runs have done that already."""
    baselines = pg.broadcast(lambda: baselines_of(stage_run.stage, evaluations, stage_run.sources, stage_run.store))
    for baseline in baselines.values():
        _evaluate_baseline(stage_run, baseline, artifact, pg)


def _evaluate_baseline(stage_run: StageRun, baseline: Baseline, artifact: Snapshot, pg: ProcessGroup) -> None:
    store = stage_run.store
    missing = pg.broadcast(lambda: baseline.missing(store))
    if not missing:
        return
    free_memory(pg.device)
    if isinstance(baseline.model, Stored) and not baseline.is_start:
        raise_if_damaged(baseline.model.name, verify_checksums(baseline.model.snapshot, pg))
    loaded = EvalModel(spec_of(baseline.model), pg, stage_run.context(pg).inference_dtype)
    for pinned in missing:
        model = loaded
        if baseline.is_start and pinned.prompts_like_the_policy:
            model = loaded.with_spec(with_policy_format(loaded.spec, _spec_of_artifact(artifact)))
        measured = baseline.to_measure(pinned)
        try:
            result = evaluate(without_foreign_reference(measured, model.spec), model)
        except UsageError as error:
            if pg.is_main:
                name = measured.evaluation.name
                stage_run.progress.notify(f"`{name}` has no baseline on {baseline.model.name}: {error!s:.200}")
        else:
            if pg.is_main:
                measured.save(result, store, baseline.digest)


def without_foreign_reference(pinned: PinnedEvaluation, spec: ModelSpec) -> PinnedEvaluation:
    """A version with another vocabulary has no KL from the reference, but has all the other metrics."""
    reference = pinned.inputs.get("reference")
    if not reference or spec_of(reference).chat.tokenizer.get_vocab() == spec.chat.tokenizer.get_vocab():
        return pinned
    return replace(pinned, inputs={role: source for role, source in pinned.inputs.items() if role != "reference"})


def free_memory(device: torch.device) -> None:
    """Free the models that are no longer used, and start the count of the peak again."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _spec_of_artifact(artifact: Snapshot) -> ModelSpec:
    return ModelSpec(artifact.folder, artifact.manifest.product)
