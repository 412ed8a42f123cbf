"""An evaluation: one task of an `evaluate` block, with its data, options and inputs, and the metrics it will report."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pipeline.config.evaluate_block import Evaluate
from pipeline.config.evaluation_tasks import EVALUATIONS, GENERATIVE, LANGUAGE_MODELS, TASKS_WITH_DATA, EvalTask
from pipeline.config.inputs import InputSpec
from pipeline.config.sources import EvaluationSource, RowOptions, Source
from pipeline.config.tools import ENVIRONMENT, ENVIRONMENT_REWARD, EPISODE_METRICS, ToolsConfig, is_tool_role
from pipeline.config.yaml_loader import parse_yaml
from pipeline.core.errors import UsageError
from pipeline.store.manifest import Product

# Metrics that lm-evaluation-harness tasks commonly report. A task's actual metrics are known only once it has run.
_HARNESS_METRICS = ("acc", "acc_norm", "exact_match", "f1", "perplexity", "word_perplexity", "bits_per_byte")
# A longer context window costs much more, and barely changes the metrics.
MAX_WINDOW = 4096
_TOOL_OPTIONS = ("max_turns", "tool_timeout")
# The recipe-level `evaluate` runs these on chat models only, since a base model is not instruction-tuned.
FOR_CHAT_MODELS = ("chat", "answers", "prompts")

ROLES = {
    "judge": InputSpec(None, ("reward",)),
    "reference": InputSpec(None, LANGUAGE_MODELS),
    "versus": InputSpec(None, LANGUAGE_MODELS),
    "corpus": InputSpec(None, ("tokens",)),
}
NAMED_ROLES = ("judge", "reference", "versus")
_REQUIRED_ROLES = {
    "reward": {"judge"},
    "unscored_share": {"judge"},
    "kl": {"reference"},
    "win_rate": {"judge", "versus"},
}


@dataclass(frozen=True)
class Evaluation:
    """An evaluation task with its data, options and inputs."""

    name: str
    data: list[Source]
    options: dict[str, Any]
    inputs: dict[str, str] = field(default_factory=dict)  # Keyed by role, like a stage's inputs.
    sets: dict[str, list[Source]] = field(default_factory=dict)  # The datasets that `overlap` searches the corpus for.

    @property
    def task(self) -> EvalTask:
        return EVALUATIONS[self.name]

    @property
    def benchmarks(self) -> list[str]:
        return self.options.get("benchmarks", [])

    @property
    def tool_inputs(self) -> dict[str, str]:
        return {role: name for role, name in self.inputs.items() if is_tool_role(role)}

    @property
    def tool_limits(self) -> ToolsConfig:
        return ToolsConfig(**{key: self.options.get(key) for key in _TOOL_OPTIONS})

    def has_baseline_on(self, start: Product) -> bool:
        """Whether a stage's starting model is measured too. A base model cannot call tools."""
        can_run = start == "chat" or not self.tool_inputs
        return self.task.has_baseline and start in self.task.fits and can_run

    def row_options(self) -> RowOptions:
        return RowOptions(self.options.get("chat_template_kwargs", {}), has_environment=ENVIRONMENT in self.inputs)

    @property
    def source_names(self) -> list[str]:
        """The sources that have metrics of their own. A lone source has none, since they would repeat the pooled."""
        return list(self._named_sources) if len(self.data) > 1 else []

    @property
    def metrics(self) -> list[str]:
        """The full names of the metrics that it will report, pooled and then for each source."""
        pooled = self._pooled_metrics
        return pooled + [self._of_source(metric, name) for name in self.source_names for metric in pooled]

    @property
    def aliases(self) -> dict[str, str]:
        """Map the metrics of a lone source, by its name, to the pooled metrics that are reported for it."""
        if self.source_names:
            return {}
        pooled = self._pooled_metrics
        return {self._of_source(metric, name): metric for name in self._named_sources for metric in pooled}

    def by_source(self, metric: str) -> dict[str, EvaluationSource]:
        """Return the metrics that this one pools, each with its source. Empty if it pools none."""
        if metric not in self._pooled_metrics:
            return {}
        return {self._of_source(metric, name): self._named_sources[name] for name in self.source_names}

    def _of_source(self, metric: str, source_name: str) -> str:
        return metric.replace(".", f".{source_name}.", 1)

    @property
    def _named_sources(self) -> dict[str, EvaluationSource]:
        return {str(source.name): source for source in self.data if isinstance(source, EvaluationSource)}

    @property
    def _pooled_metrics(self) -> list[str]:
        """They include the bounds of confidence intervals."""
        rates = self._measurable([*self.task.rates, *self.sets])
        figures = self._measurable(self.task.figures)
        if self.tool_inputs:
            figures += EPISODE_METRICS
        if ENVIRONMENT in self.inputs:
            figures.append(ENVIRONMENT_REWARD)
        rates += [f"pass@{k}" for k in pass_at_ks(self.options.get("samples", 1))]
        for task in map(task_name, self.benchmarks):
            rates += [f"{task}.{metric}" for metric in _HARNESS_METRICS]
        metrics = [*(name + suffix for name in rates for suffix in ("", ".low", ".high")), *figures]
        return [f"{self.name}.{metric}" for metric in metrics]

    def _measurable(self, metrics: Iterable[str]) -> list[str]:
        """Those of the metrics whose judge or reference it has."""
        return [name for name in metrics if _REQUIRED_ROLES.get(name, set()) <= self.inputs.keys()]

    def with_sources(self, transform: Callable[[Source], Source]) -> Self:
        sets = {name: list(map(transform, data)) for name, data in self.sets.items()}
        return replace(self, data=list(map(transform, self.data)), sets=sets)

    @property
    def sources(self) -> list[list[Source]]:
        return [self.data, *self.sets.values()]


def evaluations_for(product: Product, config: Evaluate, inputs: Mapping[str, str] | None = None) -> list[Evaluation]:
    """Return the requested evaluations that apply to `product`. `inputs` maps roles such as `judge` to their names."""
    inputs = dict(inputs or {})
    if "reference" in inputs:
        inputs.setdefault("versus", inputs["reference"])
    requested = [name for name, task in EVALUATIONS.items() if product in task.fits and getattr(config, name)]
    return [_evaluation(name, config, inputs) for name in requested]


def _evaluation(name: str, config: Evaluate, inputs: Mapping[str, str]) -> Evaluation:
    task = EVALUATIONS[name]
    task_inputs = {role: source for role, source in inputs.items() if role in task.roles}
    data = getattr(config, name) if name in TASKS_WITH_DATA else []
    if "corpus" in task.roles and config.corpus:
        data = config.corpus
        task_inputs = {}
    elif "corpus" in task.roles and not task_inputs:
        raise UsageError(f"`{name}` needs a corpus, and this model was not pretrained here. Give `corpus`.")

    sets = {}
    if name == "overlap":
        sets = {other: getattr(config, other) for other in TASKS_WITH_DATA if getattr(config, other)}
        if not sets:
            raise UsageError("`overlap` looks for the other evaluations' data in the corpus, and there is none.")

    options = {key: getattr(config, key) for key in task.options}
    if name == "answers" and config.samples > 1:
        options["samples"] = config.samples
    if name == "overlap" and config.environment:
        options["has_environment"] = True
    if name in GENERATIVE and config.has_tools:
        task_inputs |= config.tool_inputs()
        options |= {key: getattr(config, key) for key in _TOOL_OPTIONS}
    if config.chat_template_kwargs and task.layout not in ("text", "choices"):
        options["chat_template_kwargs"] = config.chat_template_kwargs
    return Evaluation(name, data, options, task_inputs, sets)


def task_name(task: str) -> str:
    """Return a harness task's name, reading it from the file if `task` is a YAML path."""
    if not Path(task).is_absolute():
        return task
    match = re.search(r"^task:(.*)$", Path(task).read_text(errors="replace"), re.MULTILINE)
    name = parse_yaml(match[1], task) if match else None
    if not isinstance(name, str):
        raise UsageError(f"{task} does not define one task: it has no line `task: NAME`.")
    return name


def pass_at_ks(samples: int) -> list[int]:
    """The values of k to report: the powers of two below the number of samples, and that number."""
    if samples <= 1:
        return []
    powers = [2**exponent for exponent in range((samples - 1).bit_length())]
    return [*powers, samples]


def resolve_stride(stride: int | None, context: int) -> int:
    """Return the sliding window's stride, and check that it does not exceed the window."""
    window = min(context, MAX_WINDOW)
    if stride and stride > window:
        raise UsageError(f"A `stride` of {stride} would skip tokens, as the window is {window}. Lower it.")
    return stride or window


def check_harness(config: Evaluate) -> None:
    """Check that lm-evaluation-harness is installed, if `benchmarks` needs it."""
    if config.benchmarks and not find_spec("lm_eval"):
        raise UsageError("`benchmarks` needs lm-evaluation-harness. Install `baton-lm[benchmarks]`.")
