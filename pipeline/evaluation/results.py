"""The cache of evaluation results. This module imports no torch, so that `baton plan` can use it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pipeline.config.evaluation import Evaluation
from pipeline.config.recipe import StageSpec
from pipeline.core.files import DataFile
from pipeline.core.integrity import Watch
from pipeline.data.sources import files_of
from pipeline.evaluation.comparisons import changes
from pipeline.store import Store
from pipeline.store.digests import content_digest, data_ref, pin_file
from pipeline.store.inputs import Input, unverified_paths
from pipeline.store.records import digest_of
from pipeline.store.results import BASELINE_SUFFIX, Change, EvalResult, result_path, stored_result

_COMPARED_ROLES = {"reference", "versus"}


@dataclass(frozen=True)
class PinnedEvaluation:
    """An evaluation tied to the present content of all that it reads, so that its result belongs under its key."""

    evaluation: Evaluation
    files: list[DataFile]
    sets: dict[str, list[DataFile]]  # The files of `evaluation.sets`.
    inputs: dict[str, Input]  # Keyed by role.
    key: str  # A digest of all that determines the result, except the model.
    watch: Watch
    for_interval: bool = False  # Then a result of an early release, which kept no values by example, does not serve.

    @classmethod
    def of(cls, evaluation: Evaluation, store: Store, sources: Mapping[str, Input]) -> Self:
        """`sources` is keyed by the names in the recipe."""
        inputs = {role: sources[source] for role, source in evaluation.inputs.items()}
        task_files = [path for task in evaluation.benchmarks for path in _task_files(task)]
        watch = Watch.of([*unverified_paths(inputs.values()), *task_files])
        files = [[pin_file(file, store.root) for file in files_of(data)] for data in evaluation.sources]
        digest = digest_of(
            [
                evaluation.task.revision,
                evaluation.options,
                [[data_ref(file).digest for file in own] for own in files],
                list(evaluation.sets),
                {role: source.input_ref(store).digest for role, source in inputs.items()},
                [content_digest(path, store.root) for path in task_files],
            ]
        )
        sets = dict(zip(evaluation.sets, files[1:], strict=True))
        return cls(evaluation, files[0], sets, inputs, f"{evaluation.name}-{digest[:32]}", watch)

    def for_baseline(self) -> Self:
        """The same for the model that a stage began with, which is itself the reference and the opponent."""
        inputs = {role: source for role, source in self.inputs.items() if role not in _COMPARED_ROLES}
        return replace(self, inputs=inputs, key=self.key + BASELINE_SUFFIX)

    @property
    def prompts_like_the_policy(self) -> bool:
        """Whether a base model must be given the prompts in the format of the model that it is compared with."""
        return bool(self.inputs.keys() & _COMPARED_ROLES) or self.evaluation.name == "answers"

    def cached_result(self, store: Store, model_digest: str) -> EvalResult | None:
        result = stored_result(result_path(store.root, model_digest, self.key))
        return None if result and self.for_interval and "by_example" not in result.model_fields_set else result

    def save(self, result: EvalResult, store: Store, model_digest: str) -> None:
        self.watch.check()
        result.replace(result_path(store.root, model_digest, self.key))


def pin_evaluations(stage: StageSpec, store: Store, sources: Mapping[str, Input]) -> list[PinnedEvaluation]:
    compared = any(gate.uses_baseline for gate in stage.gates)
    return [replace(PinnedEvaluation.of(each, store, sources), for_interval=compared) for each in stage.evaluations]


@dataclass(frozen=True)
class Baseline:
    """The model that a stage starts from, and those of the stage's evaluations that fit it."""

    model: Input
    digest: str
    evaluations: Sequence[PinnedEvaluation]

    @classmethod
    def of(
        cls, stage: StageSpec, pins: Sequence[PinnedEvaluation], sources: Mapping[str, Input], store: Store
    ) -> Self | None:
        if not (pins and (model := sources.get(stage.inputs.get("from", "")))):
            return None
        fitting = [
            pinned
            for pinned in pins
            if pinned.evaluation.task.has_baseline and model.product() in pinned.evaluation.task.fits
        ]
        return cls(model, model.input_ref(store).digest, fitting) if fitting else None

    def missing(self, store: Store) -> list[PinnedEvaluation]:
        return [pinned for pinned in self.evaluations if not self._result(pinned, store)]

    def _result(self, pinned: PinnedEvaluation, store: Store) -> EvalResult | None:
        """The model's own result serves if it was measured alike."""
        is_alike = not pinned.inputs.keys() & _COMPARED_ROLES and (
            self.model.product() == "chat" or not pinned.prompts_like_the_policy
        )
        own = pinned.cached_result(store, self.digest) if is_alike else None
        return own or pinned.for_baseline().cached_result(store, self.digest)

    def changes(self, store: Store, model_digest: str) -> dict[str, Change]:
        """Compare a model with the baseline, on the evaluations for which the store has both results."""
        found: dict[str, Change] = {}
        for pinned in self.evaluations:
            before = self._result(pinned, store)
            if before and (after := pinned.cached_result(store, model_digest)):
                found |= changes(before, after)
        return found


def _task_files(task: str) -> Iterator[Path]:
    """Yield a harness task's YAML and the files it refers to: includes beside it, and data in the working directory."""
    if (path := Path(task)).is_absolute():
        names = re.findall(r"[\w./~-]{1,200}\.\w+", path.read_text(errors="replace"))
        candidates = (folder / name for name in names for folder in (path.parent, Path.cwd()))
        yield from (file for file in dict.fromkeys((path, *candidates)) if file.is_file())
