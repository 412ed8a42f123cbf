"""What a stored metric was measured on, so that it is shown with its data, and only beside its like."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

from pipeline.config.branch import BEST_BEFORE, BRANCH
from pipeline.config.evaluate_block import Evaluate
from pipeline.config.evaluation_tasks import EVALUATIONS
from pipeline.io.files import HUB
from pipeline.io.urls import is_remote
from pipeline.store import Store
from pipeline.store.manifest import InputRef, Manifest, Metrics
from pipeline.store.records import digest_of
from pipeline.store.results import EvalResult, results_by_key

_MAX_FILES_NAMED = 3
_STARTING_POINTS = ("from", BRANCH, BEST_BEFORE)
_COUNTS = ("documents", "prompts", "groups", "best_step", "tokens_per_second", "length")


@dataclass(frozen=True)
class Basis:
    """What a metric depends on besides the model. Two values can be compared only if their bases are equal."""

    identity: str
    label: str = field(compare=False)


@dataclass(frozen=True)
class Measurement:
    """An evaluation's result. Two with the same key have the same data, options, judge and reference."""

    key: str
    result: EvalResult

    @property
    def task(self) -> str:
        return self.key.partition("-")[0]

    @property
    def label(self) -> str:
        """Its data, with the inputs and the options that are not the defaults."""
        provenance = self.result.provenance
        if not provenance:
            return f"unrecorded data ({self.key.split('-')[1][:6]})"
        parts = _describe(provenance.data, provenance.inputs)
        for name, value in provenance.options.items():
            option = Evaluate.model_fields.get(name)
            if option and value != option.default:
                parts.append(f"{name} {value!r}")
        return ", ".join(parts)


def measurements_of(store: Store, model_digest: str) -> list[Measurement]:
    """Return a model's evaluations, oldest first. One that was repeated, as by a corrected grader, counts once."""
    measurements = [Measurement(key, result) for key, result in results_by_key(store.root, model_digest).items()]
    # A report's sample replies are cached among the results.
    evaluated = [measurement for measurement in measurements if measurement.task in EVALUATIONS]
    return list({(measurement.task, measurement.label): measurement for measurement in evaluated}.values())


def without_evaluations(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if not is_evaluated(name)}


def is_evaluated(metric: str) -> bool:
    task, dot, _ = metric.partition(".")
    return bool(dot) and task in EVALUATIONS


def training_basis(metric: str, manifest: Manifest) -> Basis:
    """A training metric is on the stage's own data, rewards and tokenizer."""
    if metric in _COUNTS:
        return Basis("", "")
    origin = manifest.origin
    inputs = {role: source for role, source in origin.inputs.items() if role not in _STARTING_POINTS}
    is_relative_to_start = metric == "kl" or origin.kind == "dpo"
    if is_relative_to_start and "from" in origin.inputs:
        inputs.setdefault("reference", origin.inputs["from"])
    identity = [origin.kind, [file.digest for file in origin.data], {role: inputs[role].digest for role in inputs}]
    parts = _describe(origin.data, inputs)
    for setting in ("weights", "reward_weights"):
        if setting in origin.settings:
            identity.append(origin.settings[setting])
            parts.append(f"{setting} {origin.settings[setting]}")
    tokenizer = manifest.files.get("tokenizer.json")
    if tokenizer and "loss" in metric:
        identity.append(tokenizer.sha256)
        parts.append(f"tokenizer {tokenizer.sha256[:6]}")
    return Basis(digest_of(identity), ", ".join(parts))


def _describe(data: list[InputRef], inputs: dict[str, InputRef]) -> list[str]:
    """A name may stand for other content another day, so each has the start of its digest."""
    parts = []
    if data:
        names = [_short_name(file.name) for file in data[:_MAX_FILES_NAMED]]
        if len(data) > _MAX_FILES_NAMED:
            names.append(f"{len(data) - _MAX_FILES_NAMED} more")
        parts.append(f"{' + '.join(names)} ({digest_of([file.digest for file in data])[:6]})")
    for role, source in inputs.items():
        is_version = source.fingerprint and source.step is None
        name = source.name if is_version else f"{_short_name(source.name)} ({source.digest[:6]})"
        parts.append(f"{role} {name}")
    return parts


def _short_name(name: str) -> str:
    is_path = name.startswith("/") or is_remote(name)
    return PurePosixPath(name).name if is_path and not name.startswith(HUB) else name
