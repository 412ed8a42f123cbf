"""Running one evaluation, on all ranks."""

from collections.abc import Callable

from pipeline.core import activity
from pipeline.evaluation.answers import evaluate_answers
from pipeline.evaluation.contamination import evaluate_memorisation, evaluate_overlap
from pipeline.evaluation.context import EvalContext, EvalModel
from pipeline.evaluation.generative import evaluate_prompts
from pipeline.evaluation.likelihood import evaluate_chat, evaluate_choices, evaluate_last_word, evaluate_text
from pipeline.evaluation.rankings import evaluate_rankings
from pipeline.evaluation.results import PinnedEvaluation
from pipeline.store.manifest import Metrics
from pipeline.store.results import EvalResult


def _evaluate_benchmarks(context: EvalContext) -> Metrics:
    from pipeline.evaluation.harness import evaluate_benchmarks  # lm-evaluation-harness is an optional dependency.

    return evaluate_benchmarks(context)


_TASKS: dict[str, Callable[[EvalContext], Metrics]] = {
    "text": evaluate_text,
    "chat": evaluate_chat,
    "last_word": evaluate_last_word,
    "choices": evaluate_choices,
    "answers": evaluate_answers,
    "rankings": evaluate_rankings,
    "prompts": evaluate_prompts,
    "memorisation": evaluate_memorisation,
    "overlap": evaluate_overlap,
    "benchmarks": _evaluate_benchmarks,
}


def evaluate(pinned: PinnedEvaluation, model: EvalModel) -> EvalResult:
    """Run the evaluation's task, and prefix its metrics with its name."""
    name = pinned.evaluation.name
    context = EvalContext(pinned.evaluation, model, pinned.inputs, pinned.files, pinned.sets)
    with activity.phase("evaluating"):
        measured = _TASKS[name](context)
    metrics = {f"{name}.{key}": measured[key] for key in _grouped_by_source(measured, list(context.spans))}
    by_example = {f"{name}.{key}": parts for key, parts in context.by_example.items()}
    return EvalResult(
        metrics=metrics,
        account=context.stats.stored(),
        by_example=by_example,
        precision=str(model.dtype).removeprefix("torch."),
        on_gpu=model.pg.device.type != "cpu",
        samples=context.samples,
    )


def _grouped_by_source(metrics: Metrics, sources: list[str]) -> list[str]:
    """Order the metrics' names: the pooled ones, and then each source's."""
    position = {source: index for index, source in enumerate(sources)}
    return sorted(metrics, key=lambda metric: position.get(metric.partition(".")[0], -1))
