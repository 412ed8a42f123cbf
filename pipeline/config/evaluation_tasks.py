"""The evaluation tasks: the models that each applies to, its options and its metrics."""

from dataclasses import dataclass

from pipeline.config.sources import Layout
from pipeline.store.manifest import Product

LANGUAGE_MODELS: tuple[Product, ...] = ("base", "chat")
GENERATIVE = ("answers", "prompts")  # The tasks that sample episodes.
TASKS_WITH_DATA = ("text", "chat", "last_word", "choices", "answers", "rankings", "prompts")
_SAMPLING_OPTIONS = ("temperature", "max_new_tokens", "limit")


@dataclass(frozen=True)
class EvalTask:
    """The static description of one kind of evaluation."""

    layout: Layout
    fits: tuple[Product, ...]  # The kinds of model that it applies to.
    rates: tuple[str, ...]  # Metrics that have a confidence interval.
    figures: tuple[str, ...] = ()  # Metrics that have none.
    options: tuple[str, ...] = ("limit",)  # The keys of `evaluate` that affect it.
    roles: tuple[str, ...] = ()  # The other models, or the corpus, that it can use.
    periodic: bool = True  # Whether `every` repeats it.
    revision: int = 1
    has_baseline: bool = True  # Whether a stage's starting model is measured too.


EVALUATIONS = {
    "text": EvalTask(
        "text", LANGUAGE_MODELS, (), ("bits_per_byte", "perplexity", "word_perplexity"), ("stride", "limit")
    ),
    "chat": EvalTask("chat", LANGUAGE_MODELS, (), ("loss", "perplexity")),
    "last_word": EvalTask("text", LANGUAGE_MODELS, ("accuracy",), ("perplexity",)),
    "choices": EvalTask("choices", LANGUAGE_MODELS, ("accuracy", "accuracy_norm"), options=("answer_cue", "limit")),
    "answers": EvalTask("answers", LANGUAGE_MODELS, ("right", "wrong", "declined"), options=_SAMPLING_OPTIONS),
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
        ("reward", "unscored_share", "kl", "length", "repetition", "diversity"),
        _SAMPLING_OPTIONS,
        ("judge", "reference", "versus"),
    ),
    "memorisation": EvalTask("text", LANGUAGE_MODELS, ("rate",), roles=("corpus",), has_baseline=False),
    "overlap": EvalTask("text", LANGUAGE_MODELS, (), options=(), roles=("corpus",), periodic=False, has_baseline=False),
    "benchmarks": EvalTask(
        "text", LANGUAGE_MODELS, (), options=("benchmarks", "shots", "limit"), periodic=False, revision=2
    ),
}
