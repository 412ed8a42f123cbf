"""Cache keys and paths of evaluation results. This module imports no torch, so that `baton plan` can use it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from pipeline.config.evaluation import Evaluation
from pipeline.config.recipe import StageSpec
from pipeline.core.paths import AnyPath
from pipeline.data.sources import files_of
from pipeline.store import Store
from pipeline.store.digests import content_digest, data_ref
from pipeline.store.inputs import Input
from pipeline.store.manifest import Snapshot
from pipeline.store.records import digest_of
from pipeline.store.results import result_path, stored_result


def evaluation_key(evaluation: Evaluation, store: Store, inputs: Mapping[str, Input]) -> str:
    """Digest everything that determines the result, except the model. `inputs` is keyed by the names in the recipe."""
    data = [[data_ref(file, store.root).digest for file in files_of(source)] for source in evaluation.sources]
    input_digests = {role: inputs[source].input_ref(store).digest for role, source in evaluation.inputs.items()}
    tasks = [content_digest(path, store.root) for task in evaluation.benchmarks for path in _task_files(task)]
    digest = digest_of(
        [evaluation.task.revision, evaluation.options, data, list(evaluation.sets), input_digests, tasks]
    )
    return f"{evaluation.name}-{digest[:32]}"


def evaluation_path(evaluation: Evaluation, store: Store, model_digest: str, inputs: Mapping[str, Input]) -> AnyPath:
    return result_path(store.root, model_digest, evaluation_key(evaluation, store, inputs))


def missing_evaluations(
    stage: StageSpec, artifact: Snapshot, store: Store, inputs: Mapping[str, Input]
) -> list[Evaluation]:
    """Return the stage's evaluations that have no cached result for this artifact."""
    digest = artifact.manifest.digest
    return [
        evaluation
        for evaluation in stage.evaluations
        if not stored_result(evaluation_path(evaluation, store, digest, inputs))
    ]


def _task_files(task: str) -> Iterator[Path]:
    """Yield a harness task's YAML and the files it refers to: includes beside it, and data in the working directory."""
    if (path := Path(task)).is_absolute():
        names = re.findall(r"[\w./~-]{1,200}\.\w+", path.read_text(errors="replace"))
        candidates = (folder / name for name in names for folder in (path.parent, Path.cwd()))
        yield from (file for file in dict.fromkeys((path, *candidates)) if file.is_file())
