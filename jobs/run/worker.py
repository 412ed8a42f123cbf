"""What each worker does for each stage: skip or run it, evaluate the artifact, and check its gates."""

import gc
import time
from collections.abc import Sequence
from contextlib import closing

import torch

from jobs.run.job import Job
from jobs.run.watchdog import watching
from pipeline.config.recipe import StageSpec
from pipeline.config.stage import TrainingConfig
from pipeline.config.user_code import UserCode
from pipeline.core import fallbacks
from pipeline.core.devices import is_out_of_memory
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import (
    OUT_OF_MEMORY_ADVICE,
    BatonError,
    InputChanged,
    MicroBatchTooLarge,
    UsageError,
    explain_os_errors,
)
from pipeline.core.secrets import remember
from pipeline.data.stats import DataStats
from pipeline.data.writer import RowWriter
from pipeline.evaluation.context import EvalModel
from pipeline.evaluation.evaluate import evaluate
from pipeline.evaluation.generative import with_policy_format
from pipeline.evaluation.results import Baseline, PinnedEvaluation, pin_evaluations
from pipeline.models.frozen import spec_of
from pipeline.models.spec import ModelSpec
from pipeline.store.code.files import PinnedFiles
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Metrics, Snapshot, raise_if_damaged
from pipeline.training.checkpoints import verify_checksums
from pipeline.training.context import StageRun
from pipeline.training.loggers import MetricLoggers
from pipeline.training.loop import Trainer
from stages import load_algorithm
from stages.trl.config import TRLConfig


def run_stages(job: Job, stages: Sequence[StageSpec], pg: ProcessGroup) -> None:
    remember(job.recipe.document)
    threads, remaining = torch.get_num_threads(), list(stages)
    while remaining:
        _free_memory(pg.device)
        try:
            with explain_os_errors():
                _run_stage(job, remaining[0], pg)
            remaining.pop(0)
        except MicroBatchTooLarge as error:
            if pg.size > 1:  # The other ranks are waiting in a collective, so the driver must restart them all.
                raise
            job = job.with_smaller_micro_batch(error)
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise BatonError(f"{remaining[0].name} ran out of memory. {OUT_OF_MEMORY_ADVICE}") from None
            if "use_deterministic_algorithms" in str(error):
                raise BatonError(
                    f"{remaining[0].name} needs an operation that torch cannot make deterministic: "
                    f"{str(error).split()[0]}. Set `resources.deterministic: false`."
                ) from None
            raise
        finally:
            torch.set_num_threads(threads)  # A resumed stage takes its checkpoint's number.


def _free_memory(device: torch.device) -> None:
    """Free the models that are no longer used, and start the count of the peak again."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _run_stage(job: Job, stage: StageSpec, pg: ProcessGroup) -> None:
    stage_run = pg.broadcast(lambda: job.start_stage(stage))
    notify = stage_run.progress.notify if pg.is_main else print
    with closing(stage_run.progress), fallbacks.reported_to(notify):
        while pg.broadcast(lambda: job.must_wait(stage_run)):
            time.sleep(job.run.poll_seconds)
        set_determinism(stage.resources.deterministic)
        with watching(stage_run, pg.rank), closing(MetricLoggers(stage_run, stage.logging)) as loggers:
            artifact = pg.broadcast(stage_run.work.open) or _make_artifact(stage_run, pg, loggers)
            # Pinned again, since their data may have changed during training.
            evaluations = pg.broadcast(lambda: pin_evaluations(stage, stage_run.store, stage_run.sources))
            if metrics := _evaluate(stage_run, evaluations, artifact, pg):
                loggers.log(metrics | {"step": artifact.manifest.step or 0})
            _evaluate_baseline(stage_run, evaluations, artifact, pg)

        def finish() -> None:
            with closing(stage_run.progress):  # Before any other rank can fail on a gate, and have Ray end this one.
                job.finish_stage(stage, artifact, evaluations, stage_run.progress)

        pg.broadcast(finish)


def _make_artifact(stage_run: StageRun, pg: ProcessGroup, loggers: MetricLoggers) -> Snapshot:
    for source in stage_run.inputs.values():
        if isinstance(source, Stored):
            raise_if_damaged(source.name, verify_checksums(source.snapshot, pg))
    config = stage_run.stage.config
    if config.code:
        _trace_own_stage(config.code, stage_run, pg)
    task_class = load_algorithm(config)
    if isinstance(config, TrainingConfig):
        return Trainer(task_class, stage_run, pg, loggers).train()
    if isinstance(config, TRLConfig):
        return task_class(stage_run, pg, loggers)
    return RowWriter(
        task_class(stage_run.context(pg)), config, stage_run.origin, stage_run.work, stage_run.progress, pg
    ).write()


def _trace_own_stage(code: UserCode, stage_run: StageRun, pg: ProcessGroup) -> None:
    """Its class was loaded with the recipe, before there was a fingerprint to check its files against."""
    files = pg.broadcast(lambda: PinnedFiles.of(code.project, stage_run.store.root))
    if code.digest(files) != stage_run.origin.settings["code"]:
        raise InputChanged.of(f"A file that {code.project.file} reads")
    code.loaded.tracer.check_against(files)


def _evaluate(
    stage_run: StageRun, evaluations: list[PinnedEvaluation], artifact: Snapshot, pg: ProcessGroup
) -> Metrics:
    """Run the missing evaluations on the committed files, so that what is measured is what the next stage gets."""
    digest = artifact.manifest.digest
    missing = pg.broadcast(
        lambda: [pinned for pinned in evaluations if not pinned.cached_result(stage_run.store, digest)]
    )
    if not missing:
        return {}
    _free_memory(pg.device)
    raise_if_damaged(f"The stored {stage_run.stage.name}", verify_checksums(artifact, pg))
    model = EvalModel(ModelSpec(artifact.folder, artifact.manifest.product), pg, stage_run.context(pg).inference_dtype)
    metrics: Metrics = {}
    for pinned in missing:
        result = evaluate(pinned, model)
        metrics |= result.metrics
        if pg.is_main:
            pinned.save(result, stage_run.store, digest)
            stats = DataStats.from_json(result.account)
            if stats.dropped or stats.truncated or stats.repaired or stats.notices:
                stage_run.progress.notify(f"evaluate.{pinned.evaluation.name} {stats}")
    return metrics


def _evaluate_baseline(
    stage_run: StageRun, evaluations: list[PinnedEvaluation], artifact: Snapshot, pg: ProcessGroup
) -> None:
    """Measure the starting model too. Often the stage before has done that already."""
    store = stage_run.store
    baseline = pg.broadcast(lambda: Baseline.of(stage_run.stage, evaluations, stage_run.sources, store))
    if not (baseline and (missing := pg.broadcast(lambda: baseline.missing(store)))):
        return
    _free_memory(pg.device)
    start = EvalModel(spec_of(baseline.model), pg, stage_run.context(pg).inference_dtype)
    for pinned in missing:
        own, model = pinned.for_baseline(), start
        if pinned.prompts_like_the_policy:
            model = start.with_spec(
                with_policy_format(start.spec, ModelSpec(artifact.folder, artifact.manifest.product))
            )
        try:
            result = evaluate(own, model)
        except UsageError as error:
            if pg.is_main:
                stage_run.progress.notify(f"`{own.evaluation.name}` has no baseline: {error!s:.200}")
        else:
            if pg.is_main:
                own.save(result, store, baseline.digest)


def set_determinism(enabled: bool) -> None:
    torch.use_deterministic_algorithms(enabled)
    # That would also fill every new tensor with NaN, which costs a pass over memory and changes no result.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
