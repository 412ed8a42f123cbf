"""Running one evaluation, on all ranks."""

from collections.abc import Callable, Mapping

from pipeline.config.evaluation import Evaluation
from pipeline.evaluation.contamination import evaluate_memorisation, evaluate_overlap
from pipeline.evaluation.context import EvalContext, EvalModel
from pipeline.evaluation.generative import evaluate_answers, evaluate_prompts
from pipeline.evaluation.likelihood import evaluate_choices, evaluate_last_word, evaluate_text
from pipeline.evaluation.rankings import evaluate_rankings
from pipeline.store.inputs import Input
from pipeline.store.manifest import Metrics
from pipeline.store.results import EvalResult


def _evaluate_benchmarks(context: EvalContext) -> Metrics:
    from pipeline.evaluation.harness import evaluate_benchmarks  # lm-evaluation-harness is an optional dependency.

    return evaluate_benchmarks(context)


_TASKS: dict[str, Callable[[EvalContext], Metrics]] = {
    "text": evaluate_text,
    "last_word": evaluate_last_word,
    "choices": evaluate_choices,
    "answers": evaluate_answers,
    "rankings": evaluate_rankings,
    "prompts": evaluate_prompts,
    "memorisation": evaluate_memorisation,
    "overlap": evaluate_overlap,
    "benchmarks": _evaluate_benchmarks,
}


def evaluate(evaluation: Evaluation, model: EvalModel, inputs: Mapping[str, Input]) -> EvalResult:
    """Run an evaluation. Every rank must call this. `inputs` is keyed by the names in the recipe."""
    context = EvalContext(evaluation, model, {role: inputs[source] for role, source in evaluation.inputs.items()})
    metrics = {f"{evaluation.name}.{key}": value for key, value in _TASKS[evaluation.name](context).items()}
    return EvalResult(metrics=metrics, account=context.stats.as_json())
