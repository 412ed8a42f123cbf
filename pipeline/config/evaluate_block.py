"""The recipe keys of an `evaluate` block."""

from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from pipeline.config.corpus import default_names
from pipeline.config.evaluation_tasks import EVALUATIONS, TASKS_WITH_DATA
from pipeline.config.sources import Data, EvaluationData, EvaluationSource
from pipeline.config.tools import ToolsConfig
from pipeline.config.values import (
    Count,
    GroupSize,
    ModelReference,
    NonNegative,
    NonNegativeInt,
    TemplateKwargs,
    base_folder,
    one_or_more,
)

# Groups of training metrics, as in `rewards.NAME`. All that is under one of them has the group's better direction.
_METRIC_GROUPS = ("rewards", "held_out_loss", "unscored_share")


def _resolve_task_path(task: str, info: ValidationInfo) -> str:
    if not task.endswith((".yaml", ".yml")):
        return task
    path = base_folder(info) / Path(task).expanduser()
    if not path.is_file():
        raise ValueError(f"there is no such file: {path}")
    return str(path)


Tasks = Annotated[
    list[Annotated[str, Field(min_length=1), AfterValidator(_resolve_task_path)]],
    one_or_more(str),
]


class Evaluate(ToolsConfig):
    """Which evaluations to run, and their options."""

    text: EvaluationData | None = None
    """Documents on which to measure a language model's bits per byte and perplexity."""
    chat: EvaluationData | None = None
    """Conversations on whose replies to measure a chat model's loss and perplexity."""
    last_word: EvaluationData | None = None
    """Passages whose last word is to be predicted, as in LAMBADA."""
    choices: EvaluationData | None = None
    """Multiple-choice questions, with the fields `query`, `choices` and `gold`."""
    answers: EvaluationData | None = None
    """Questions with known answers, to measure how often a chat model is right, is wrong or declines."""
    rankings: EvaluationData | None = None
    """Ranked responses on which to measure a reward model's accuracy and biases."""
    prompts: EvaluationData | None = None
    """Prompts on which to measure a chat model's reward, KL, win rate, length and diversity."""
    memorisation: bool = False
    """Measure how often a passage of the corpus is continued verbatim."""
    overlap: bool = False
    """Measure contamination: how much of the other evaluations' data is in the corpus."""
    benchmarks: Tasks | None = None
    """Tasks of lm-evaluation-harness, by name or as YAML files."""

    every: Count | None = None
    """Also evaluate during training, at this interval in steps."""
    limit: Count | None = None
    """The maximum number of rows to use from each source."""
    chat_template_kwargs: TemplateKwargs = Field({})
    """Variables for the chat template. Defaults to the stage's."""
    stride: Count | None = None
    """For `text`: the sliding window's stride in tokens. Defaults to the window's length."""
    answer_cue: str = "\nAnswer:"
    """For `choices`: the text appended to each query."""
    temperature: NonNegative | None = None
    """The sampling temperature. Defaults to 1, but to 0 (greedy) for `answers` with one sample."""
    samples: GroupSize = 1
    """For `answers`: the completions of each question. With more than one, pass@k is reported."""
    max_new_tokens: Count = 256
    """For `answers` and `prompts`: the maximum completion length in tokens."""
    judge: ModelReference | None = None
    """For `prompts`: a reward model, a classifier, or a function `file.py:name`. After PPO, defaults to its reward."""
    reference: ModelReference | None = None
    """For `prompts`: the reference model for KL. After PPO, GRPO or DPO, defaults to the stage's."""
    versus: ModelReference | None = None
    """For `prompts`: the baseline model for the win rate. Defaults to the reference."""
    corpus: Data | None = None
    """For `memorisation` and `overlap`: text files. Defaults to the model's pretraining corpus."""
    shots: NonNegativeInt | None = None
    """For `benchmarks`: the number of few-shot examples. Defaults to the task's own setting."""

    @field_validator(*TASKS_WITH_DATA)
    @classmethod
    def _name_sources(cls, sources: list[EvaluationSource] | None, info: ValidationInfo) -> Any:
        """Names are settled here, so that they are in the recipe when `submit` replaces its paths."""
        if not sources:
            return sources
        task = EVALUATIONS[str(info.field_name)]
        names = _source_names(sources, metrics={*task.rates, *task.figures, *_METRIC_GROUPS})
        return [source.model_copy(update={"name": name}) for source, name in zip(sources, names, strict=True)]


def _source_names(sources: Sequence[EvaluationSource], metrics: set[str]) -> list[str]:
    """Give each source a name that no other source or metric has. A default name that is taken gets a number."""
    given = [source.name for source in sources if source.name]
    for name in given:
        if given.count(name) > 1:
            raise ValueError(f"two sources have the name `{name}`")
        if name in metrics:
            raise ValueError(f"`{name}` is the name of a metric. Give the source another `name`")
    taken = metrics | set(given)
    defaults = []
    for default in default_names([source for source in sources if not source.name]):
        candidates = chain([default], (f"{default}_{number}" for number in count(1)))
        defaults.append(next(name for name in candidates if name not in taken))
        taken.add(defaults[-1])
    return [source.name or defaults.pop(0) for source in sources]
