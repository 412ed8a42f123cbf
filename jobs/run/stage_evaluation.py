"""Evaluating a stage's artifact, and the model that it started from, on the workers."""

import gc

import torch

from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.data.stats import DataStats
from pipeline.evaluation.context import EvalModel
from pipeline.evaluation.evaluate import evaluate
from pipeline.evaluation.generative import with_policy_format
from pipeline.evaluation.results import Baseline, PinnedEvaluation
from pipeline.models.frozen import spec_of
from pipeline.models.spec import ModelSpec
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


def evaluate_baseline(
    stage_run: StageRun, evaluations: list[PinnedEvaluation], artifact: Snapshot, pg: ProcessGroup
) -> None:
    """Measure the starting model too. Often the stage before has done that already."""
    store = stage_run.store
    baseline = pg.broadcast(lambda: Baseline.of(stage_run.stage, evaluations, stage_run.sources, store))
    if not baseline:
        return
    missing = pg.broadcast(lambda: baseline.missing(store))
    if not missing:
        return
    free_memory(pg.device)
    start = EvalModel(spec_of(baseline.model), pg, stage_run.context(pg).inference_dtype)
    for pinned in missing:
        model = start
        if pinned.prompts_like_the_policy:
            model = start.with_spec(with_policy_format(start.spec, _spec_of_artifact(artifact)))
        for_baseline = pinned.for_baseline()
        try:
            result = evaluate(for_baseline, model)
        except UsageError as error:
            if pg.is_main:
                stage_run.progress.notify(f"`{for_baseline.evaluation.name}` has no baseline: {error!s:.200}")
        else:
            if pg.is_main:
                for_baseline.save(result, store, baseline.digest)


def free_memory(device: torch.device) -> None:
    """Free the models that are no longer used, and start the count of the peak again."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _spec_of_artifact(artifact: Snapshot) -> ModelSpec:
    return ModelSpec(artifact.folder, artifact.manifest.product)
