"""The `evaluate` block, and the evaluation tasks that it can ask for: what each fits, needs and reports."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationInfo

from pipeline.config.inputs import InputSpec
from pipeline.config.sources import Data, Layout, Source
from pipeline.config.values import (
    BaseConfig,
    Count,
    ModelReference,
    NonNegative,
    NonNegativeInt,
    base_folder,
    one_or_more,
)
from pipeline.config.yaml_loader import parse_yaml
from pipeline.core.errors import UsageError
from pipeline.store.manifest import Product

# What tasks commonly report. Only running one tells for certain.
GATEABLE = ("acc", "acc_norm", "exact_match", "f1", "perplexity", "word_perplexity", "bits_per_byte")

LANGUAGE_MODELS: tuple[Product, ...] = ("base", "chat")
# Longer windows cost much and change little.
MAX_WINDOW = 4096
_SAMPLING = ("temperature", "max_new_tokens", "limit")

ROLES = {
    "judge": InputSpec(None, ("reward",)),
    "reference": InputSpec(None, LANGUAGE_MODELS),
    "versus": InputSpec(None, LANGUAGE_MODELS),
    "corpus": InputSpec(None, ("tokens",)),
}
NAMED_ROLES = ("judge", "reference", "versus")


def _task(task: str, info: ValidationInfo) -> str:
    if not task.endswith((".yaml", ".yml")):
        return task
    if not (path := base_folder(info) / Path(task).expanduser()).is_file():
        raise ValueError(f"there is no such file: {path}")
    return str(path)


Tasks = Annotated[
    list[Annotated[str, Field(min_length=1), AfterValidator(_task)]],
    one_or_more(str),
]


class Evaluate(BaseConfig):
    text: Data | None = None
    """Documents, for a language model's bits per byte and perplexity."""
    last_word: Data | None = None
    """Passages whose last word is to be predicted, as in LAMBADA."""
    choices: Data | None = None
    """Multiple choice, from `query`, `choices` and `gold`."""
    answers: Data | None = None
    """Questions with known answers, for the shares that a chat model gets right, gets wrong and declines."""
    rankings: Data | None = None
    """Ranked responses, for a reward model's accuracy and biases."""
    prompts: Data | None = None
    """Prompts, for a chat model's reward, KL, win rate, length and diversity."""
    memorisation: bool = False
    """Measure how often a passage of the corpus is continued verbatim."""
    overlap: bool = False
    """Measure how much of the other evaluations' data is in the corpus."""
    benchmarks: Tasks | None = None
    """Tasks of lm-evaluation-harness, by name or as YAML files."""

    every: Count | None = None
    """Also evaluate within a stage, every so many steps."""
    limit: Count | None = None
    """Take only so many rows of each set."""
    stride: Count | None = None
    """For `text`: how many tokens the window moves. By default its whole length."""
    answer_cue: str = "\nAnswer:"
    """For `choices`: what follows each query."""
    temperature: NonNegative | None = None
    """By default 0 for `answers`, which takes the likeliest token, and 1 for `prompts`."""
    max_new_tokens: Count = 256
    """For `answers` and `prompts`."""
    judge: ModelReference | None = None
    """For `prompts`: a reward model, a classifier, or a function `file.py:name`. After PPO, by default its reward."""
    reference: ModelReference | None = None
    """For `prompts`: the model that KL is measured from. After PPO, by default the one that it started from."""
    versus: ModelReference | None = None
    """For `prompts`: the model that the win rate is over. By default the reference."""
    corpus: Data | None = None
    """For `memorisation` and `overlap`: text files. By default the tokens that the model was pretrained on."""
    shots: NonNegativeInt | None = None
    """For `benchmarks`: worked examples before each question. By default the task's own number."""


def task_name(task: str) -> str:
    if not Path(task).is_absolute():
        return task
    named = re.search(r"^task:(.*)$", Path(task).read_text(errors="replace"), re.MULTILINE)
    if not named or not isinstance(name := parse_yaml(named[1], task), str):
        raise UsageError(f"{task} does not define one task: it has no line `task: NAME`.")
    return name


@dataclass(frozen=True)
class EvalTask:
    layout: Layout
    fits: tuple[Product, ...]
    rates: tuple[str, ...]  # Each has a confidence interval.
    figures: tuple[str, ...] = ()
    options: tuple[str, ...] = ("limit",)  # The keys of `evaluate` that bear on it.
    roles: tuple[str, ...] = ()  # The other models, or the corpus, that it can use.
    periodic: bool = True  # Whether `every` repeats it.
    revision: int = 1


EVALUATIONS = {
    "text": EvalTask(
        "text", LANGUAGE_MODELS, (), ("bits_per_byte", "perplexity", "word_perplexity"), ("stride", "limit")
    ),
    "last_word": EvalTask("text", LANGUAGE_MODELS, ("accuracy",), ("perplexity",)),
    "choices": EvalTask("choices", LANGUAGE_MODELS, ("accuracy", "accuracy_norm"), options=("answer_cue", "limit")),
    "answers": EvalTask("answers", LANGUAGE_MODELS, ("right", "wrong", "declined"), options=_SAMPLING),
    "rankings": EvalTask(
        "ranked",
        ("reward",),
        ("accuracy", "prefers_empty", "prefers_repeated", "prefers_longer"),
        ("margin", "rank_correlation", "calibration_error", "length_bias"),
    ),
    "prompts": EvalTask(
        "prompts",
        LANGUAGE_MODELS,
        ("win_rate", "eos_share"),
        ("reward", "kl", "length", "repetition", "diversity"),
        _SAMPLING,
        ("judge", "reference", "versus"),
    ),
    "memorisation": EvalTask("text", LANGUAGE_MODELS, ("rate",), roles=("corpus",)),
    "overlap": EvalTask("text", LANGUAGE_MODELS, (), options=(), roles=("corpus",), periodic=False),
    "benchmarks": EvalTask("text", LANGUAGE_MODELS, (), options=("benchmarks", "shots", "limit"), periodic=False),
}
# A recipe's own `evaluate` asks these of chat models alone, as a base model has not been taught to reply.
GENERATIVE = ("answers", "prompts")
_WITH_ROWS = ("text", "last_word", "choices", "answers", "rankings", "prompts")
_NEEDS = {"reward": {"judge"}, "kl": {"reference"}, "win_rate": {"judge", "versus"}}


@dataclass(frozen=True)
class Evaluation:
    name: str
    data: list[Source]
    options: dict[str, Any]
    inputs: dict[str, str] = field(default_factory=dict)  # By role, as a stage's are.
    sets: dict[str, list[Source]] = field(default_factory=dict)  # What `overlap` looks for in the corpus.

    @property
    def task(self) -> EvalTask:
        return EVALUATIONS[self.name]

    @property
    def benchmarks(self) -> list[str]:
        return self.options.get("benchmarks", [])

    @property
    def metrics(self) -> list[str]:
        rates, figures = (
            [name for name in names if _NEEDS.get(name, set()) <= self.inputs.keys()]
            for names in ((*self.task.rates, *self.sets), self.task.figures)
        )
        for task in map(task_name, self.benchmarks):
            rates += [f"{task}.{metric}" for metric in GATEABLE]
        own = [*(name + end for name in rates for end in ("", ".low", ".high")), *figures]
        return [f"{self.name}.{metric}" for metric in own]

    def with_sources(self, change: Callable[[Source], Source]) -> Self:
        sets = {name: list(map(change, data)) for name, data in self.sets.items()}
        return replace(self, data=list(map(change, self.data)), sets=sets)

    @property
    def sources(self) -> list[list[Source]]:
        return [self.data, *self.sets.values()]


def evaluations_for(product: Product, wanted: Evaluate, inputs: Mapping[str, str] | None = None) -> list[Evaluation]:
    """Those that fit the product. `inputs` has the judge, the reference and so on, where there are any."""
    found, inputs = [], dict(inputs or {})
    if "reference" in inputs:
        inputs.setdefault("versus", inputs["reference"])
    for name, task in EVALUATIONS.items():
        if product not in task.fits or not getattr(wanted, name):
            continue
        own = {role: source for role, source in inputs.items() if role in task.roles}
        data = getattr(wanted, name) if name in _WITH_ROWS else []
        if "corpus" in task.roles:
            data, own = (wanted.corpus, {}) if wanted.corpus else ([], own)
            if not data and not own:
                raise UsageError(f"`{name}` needs a corpus, and this model was not pretrained here. Give `corpus`.")
        sets = {each: getattr(wanted, each) for each in _WITH_ROWS if name == "overlap" and getattr(wanted, each)}
        if name == "overlap" and not sets:
            raise UsageError("`overlap` looks for the other evaluations' data in the corpus, and there is none.")
        found.append(Evaluation(name, data, {key: getattr(wanted, key) for key in task.options}, own, sets))
    return found


def stride_within(stride: int | None, context: int) -> int:
    if (stride or 0) > (window := min(context, MAX_WINDOW)):
        raise UsageError(f"A `stride` of {stride} would skip tokens, as the window is {window}. Lower it.")
    return stride or window


def check_harness(wanted: Evaluate) -> None:
    if wanted.benchmarks and not find_spec("lm_eval"):
        raise UsageError("`benchmarks` needs lm-evaluation-harness. Install `baton-lm[benchmarks]`.")
