"""Where an evaluation's result is cached. Nothing here imports torch, so that a plan can ask."""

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
    """A digest of all that decides the result, but the model. `inputs` is keyed by the recipe's names for them."""
    data = [[data_ref(file, store.root).digest for file in files_of(each)] for each in evaluation.sources]
    others = {role: inputs[source].input_ref(store).digest for role, source in evaluation.inputs.items()}
    tasks = [content_digest(path, store.root) for task in evaluation.benchmarks for path in _task_files(task)]
    digest = digest_of([evaluation.task.revision, evaluation.options, data, list(evaluation.sets), others, tasks])
    return f"{evaluation.name}-{digest[:32]}"


def evaluation_path(evaluation: Evaluation, store: Store, model_digest: str, inputs: Mapping[str, Input]) -> AnyPath:
    return result_path(store.root, model_digest, evaluation_key(evaluation, store, inputs))


def missing_evaluations(
    stage: StageSpec, artifact: Snapshot, store: Store, inputs: Mapping[str, Input]
) -> list[Evaluation]:
    digest = artifact.manifest.digest
    return [each for each in stage.evaluations if not stored_result(evaluation_path(each, store, digest, inputs))]


def _task_files(task: str) -> Iterator[Path]:
    """A harness task's YAML and the files that it names: includes beside it, and data in the working directory."""
    if (path := Path(task)).is_absolute():
        words = re.findall(r"[\w./~-]{1,200}\.\w+", path.read_text(errors="replace"))
        named = (folder / word for word in words for folder in (path.parent, Path.cwd()))
        yield from (each for each in dict.fromkeys((path, *named)) if each.is_file())
