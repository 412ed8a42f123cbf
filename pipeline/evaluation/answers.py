"""The `answers` evaluation: how often a model is right, is wrong or declines, on questions with known answers."""

import re
from typing import Literal, get_args

import numpy as np

from pipeline.config.evaluation import pass_at_ks
from pipeline.data.rows import Question
from pipeline.data.stats import Dropped
from pipeline.evaluation.context import EvalContext
from pipeline.evaluation.generative import encode_eval_prompt, generate_completions
from pipeline.evaluation.metrics import pass_at_k
from pipeline.generation.generator import EncodedPrompt
from pipeline.grading.final_answer import after_reasoning, is_still_reasoning
from pipeline.grading.grader import is_right
from pipeline.grading.references import answer_text
from pipeline.store.manifest import Metrics

Verdict = Literal["right", "wrong", "declined"]

_ABSTENTION = re.compile(
    r"\b(do not know|don.t know|not sure|no idea|cannot (say|answer|tell)|can.t (say|answer|tell))\b"
)


def verdict(completion: str, answer: str) -> Verdict:
    """A completion that was cut off in its reasoning is wrong, whatever it has said so far."""
    if is_right(completion, answer):
        return "right"
    if is_still_reasoning(completion):
        return "wrong"
    said = after_reasoning(completion).lower()
    return "declined" if not said or _ABSTENTION.search(said) else "wrong"


def evaluate_answers(context: EvalContext) -> Metrics:
    limit, samples = context["max_new_tokens"], context.evaluation.options.get("samples", 1)
    temperature = float(samples > 1) if context["temperature"] is None else context["temperature"]

    def encode(question: Question) -> tuple[tuple[Question, EncodedPrompt], bool]:
        if not answer_text(question.answer):
            raise Dropped("the answer is empty")
        return (question, encode_eval_prompt(context.eval_model.spec, question, limit)), False

    questions, prompts = zip(*(example for example in context.examples(encode) for _ in range(samples)), strict=True)
    texts = [text for _, text in generate_completions(context.eval_model, prompts, temperature, limit)]
    # Each is graded on one rank. Math-Verify can time out, so ranks that all graded it might disagree.
    graded = context.eval_model.map(
        lambda batch: [verdict(text, question.answer) for question, text in batch],
        list(zip(questions, texts, strict=True)),
        lambda pair: len(pair[1]),
    )
    context.samples.extend(
        {"prompt": question.prompt, "completion": text, "answer": question.answer, "verdict": grade}
        for question, text, grade in zip(questions, texts, graded, strict=True)
    )
    verdicts = np.reshape(graded, (-1, samples))
    metrics: Metrics = {}
    for name in get_args(Verdict):
        metrics |= context.rate(name, (verdicts == name).sum(1), samples)
    for k in pass_at_ks(samples):
        metrics |= context.rate(
            f"pass@{k}", [pass_at_k(samples, int(right), k) for right in (verdicts == "right").sum(1)]
        )
    return metrics
