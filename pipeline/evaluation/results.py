"""The cache of evaluation results. This module imports no torch, so that `baton plan` can use it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Self

from pipeline.config.evaluation import Evaluation
from pipeline.config.recipe import StageSpec
from pipeline.config.tools import ENVIRONMENT
from pipeline.core.errors import UsageError
from pipeline.core.hardware import local_gpus
from pipeline.data.misreads import reading_fault
from pipeline.data.sources import files_of
from pipeline.evaluation.parsed_rows import ParsedRows, readers_digest
from pipeline.grading import GRADER_REVISION
from pipeline.io.files import DataFile
from pipeline.io.integrity import Watch
from pipeline.store import Store
from pipeline.store.classifiers import is_pair_model
from pipeline.store.digests import content_digest, data_ref, pin_file
from pipeline.store.inputs import Builtin, Input, Judge, unverified_paths
from pipeline.store.records import digest_of
from pipeline.store.results import BASELINE_SUFFIX, EvalResult, Provenance, result_path, stored_result

_COMPARED_ROLES = {"reference", "versus"}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


@dataclass(frozen=True)
class PinnedEvaluation:
    """An evaluation whose data and inputs are pinned by their digests, with the cache key that those give it."""

    evaluation: Evaluation
    files: list[DataFile]
    sets: dict[str, list[DataFile]]  # The files of `evaluation.sets`.
    inputs: dict[str, Input]  # Keyed by role.
    identity: str  # A digest of what is measured: the data, the options and the inputs.
    key: str  # The identity, plus how it is measured. With the model's digest, it addresses the cached result.
    watch: Watch
    precision: str | None  # The precision that it would run in. None if that depends on a cluster's hardware.
    on_gpu: bool
    needs_pairing: bool = False  # Results without per-example values can't be paired, so they are recomputed.
    gated: frozenset[str] = frozenset()  # The metrics of this evaluation that a gate checks.

    @classmethod
    def of(
        cls, evaluation: Evaluation, store: Store, sources: Mapping[str, Input], precision: str | None = None
    ) -> Self:
        """`sources` is keyed by the names in the recipe. No `precision` means this machine's default."""
        inputs = {role: sources[source] for role, source in evaluation.inputs.items()}
        task_files = [path for task in evaluation.benchmarks for path in files_of_task(task)]
        watch = Watch.of([*unverified_paths(inputs.values()), *task_files])
        files, *set_files = [[pin_file(file, store.root) for file in files_of(data)] for data in evaluation.sources]
        measured = [
            evaluation.task.revision,
            evaluation.options,
            [[data_ref(file).digest for file in group] for group in (files, *set_files)],
            list(evaluation.sets),
            {role: source.input_ref(store).digest for role, source in inputs.items()},
            [content_digest(path, store.root) for path in task_files],
        ]
        method = _method(evaluation, inputs.get("judge"), files, precision)
        identity = f"{evaluation.name}-{digest_of(measured)[:32]}"
        key = f"{evaluation.name}-{digest_of([measured, method])[:32]}" if method else identity
        sets = dict(zip(evaluation.sets, set_files, strict=True))
        on_gpu = _has_gpu()
        default_precision = "bf16" if on_gpu else "fp32"
        return cls(evaluation, files, sets, inputs, identity, key, watch, precision or default_precision, on_gpu)

    def for_baseline(self) -> Self:
        """This evaluation, for a stage's starting model. That is the reference and opponent, so those roles go."""
        inputs = {role: source for role, source in self.inputs.items() if role not in _COMPARED_ROLES}
        return replace(self, inputs=inputs, key=self.key + BASELINE_SUFFIX, gated=frozenset())

    @property
    def prompts_like_the_policy(self) -> bool:
        """Whether a base model must be given the prompts in the format of the model that it is compared with."""
        return bool(self.inputs.keys() & _COMPARED_ROLES) or self.evaluation.name == "answers"

    def cached_result(self, store: Store, model_digest: str) -> EvalResult | None:
        result = stored_result(result_path(store.root, model_digest, self.key))
        if result and self._is_reusable(result) and self._has_same_rows(result):
            return result
        return None

    def provenance(self, store: Store) -> Provenance:
        return Provenance(
            data=[data_ref(file) for files in (self.files, *self.sets.values()) for file in files],
            sources=[source.model_dump(mode="json", exclude_unset=True) for source in self.evaluation.data],
            options=self.evaluation.options,
            inputs={role: source.input_ref(store) for role, source in self.inputs.items()},
            versions=_versions(self.evaluation, self.inputs.get("judge")),
            rows=self._rows.digest if self._rows else None,
            readers=readers_digest(),
        )

    def save(self, result: EvalResult, store: Store, model_digest: str) -> None:
        provenance = self.provenance(store)
        self.watch.check()
        result.model_copy(update={"provenance": provenance}).replace(result_path(store.root, model_digest, self.key))

    def _is_reusable(self, result: EvalResult) -> bool:
        if result.precision:
            return self._has_same_precision(result)
        # The result is from an early release.
        if self.needs_pairing and not result.by_example:
            return False
        _, scored = result.by_example.get("prompts.reward", ([], []))
        if not all(scored):  # Its mean reward silently left out the unscored completions.
            return False
        return self.gated <= result.metrics.keys()

    def _has_same_precision(self, result: EvalResult) -> bool:
        """The key has only a precision that the user set. The default differs between a CPU and a GPU."""
        if self.precision is None or result.precision == _DTYPES[self.precision]:
            return True
        # A GPU without bf16 defaults to fp32, and measuring again would give fp32 again.
        return self.on_gpu and bool(result.on_gpu)

    def _has_same_rows(self, result: EvalResult) -> bool:
        if result.provenance and result.provenance.readers == readers_digest():
            return True
        if not result.provenance and reading_fault(result.account, self.files, self.evaluation.task.layout):
            return False
        try:
            rows = self._rows
        except UsageError:  # The data is unreadable, which the evaluation's own check will report.
            return False
        if not rows:
            return True
        if result.provenance:
            return rows.digest == result.provenance.rows
        return rows.agree_with(result.account)

    @cached_property
    def _rows(self) -> ParsedRows | None:
        """None if the evaluation has no files, or if they are a corpus, which is too large to parse for this."""
        has_rows = self.files and "corpus" not in self.evaluation.task.roles
        return ParsedRows.of(self.evaluation, self.files) if has_rows else None


def pin_evaluations(stage: StageSpec, store: Store, sources: Mapping[str, Input]) -> list[PinnedEvaluation]:
    resources = stage.resources
    requested = resources.precision
    on_gpu = False
    precision = None
    if resources.device == "cpu":  # A CPU evaluates in fp32, whatever it trains in.
        requested = None
        precision = "fp32"
    elif stage.evaluations and (resources.on_gpus or _has_gpu()):
        on_gpu = True
        precision = requested or "bf16"
    return [
        replace(
            PinnedEvaluation.of(evaluation, store, sources, requested),
            precision=precision,
            on_gpu=on_gpu,
            needs_pairing=any(gate.uses_baseline for gate in stage.gates),
            gated=frozenset(gate.metric for gate in stage.gates if gate.metric in evaluation.metrics),
        )
        for evaluation in stage.evaluations
    ]


def _has_gpu() -> bool:
    """Whether this process can see a GPU. It does not import torch, which a cached evaluation never needs."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and bool(local_gpus())


def _method(
    evaluation: Evaluation, judge: Input | None, files: Sequence[DataFile], precision: str | None
) -> dict[str, object]:
    """What else a result depends on. Unlike `identity`, it is no part of any stage's fingerprint."""
    reads_columns = judge or ENVIRONMENT in evaluation.inputs
    method = {
        "versions": _versions(evaluation, judge),
        "precision": precision,
        "sources": evaluation.source_names,
        "judge_url": judge.url if isinstance(judge, Judge) else None,  # Two servers may use one name for two models.
        "pair_judge": is_pair_model(judge),
        "reward_columns": reads_columns and [file.reward_columns for file in files if file.reward_columns],
    }
    return {name: value for name, value in method.items() if value}


def _versions(evaluation: Evaluation, judge: Input | None) -> dict[str, str]:
    if evaluation.benchmarks:
        return {"lm_eval": version("lm_eval")}
    if evaluation.name == "answers" or isinstance(judge, Builtin):
        return {"grader": str(GRADER_REVISION), "math_verify": version("math_verify")}
    return {}


def files_of_task(task: str) -> list[Path]:
    """A harness task's YAML and the files it refers to: includes and code beside it, and data in the working folder."""
    files = [Path(task)] if Path(task).is_absolute() else []
    for path in files:  # The list grows during the loop, so that included files are searched too.
        if path.suffix not in (".yaml", ".yml", ""):
            continue
        text = path.read_text(errors="replace")
        names = re.findall(r"[\w./~-]{1,200}\.\w+", text) + re.findall(r"^include: *([\w./-]+)", text, re.MULTILINE)
        names += [module.replace(".", "/") + ".py" for module in re.findall(r"!function +['\"]?([\w.]+)\.\w+", text)]
        candidates = dict.fromkeys((folder / name).resolve() for name in names for folder in (path.parent, Path.cwd()))
        files += [file for file in candidates if file.is_file() and file not in files]
    return files
