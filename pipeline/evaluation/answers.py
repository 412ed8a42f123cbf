"""The `answers` evaluation: how often a model is right, is wrong or declines, on questions with known answers."""

import re
from typing import Literal, get_args

import numpy as np

from pipeline.config.evaluation import pass_at_ks
from pipeline.data.rows import Question
from pipeline.data.stats import Dropped
from pipeline.episodes.toolbox import Toolbox
from pipeline.episodes.trajectory import Trajectory
from pipeline.evaluation.context import EvalContext
from pipeline.evaluation.episodes import encode_eval_prompt, episodes_of, run_episodes, sample_record, tool_metrics
from pipeline.evaluation.metrics import pass_at_k
from pipeline.generation.text import EncodedPrompt
from pipeline.grading.final_answer import after_reasoning, is_still_reasoning
from pipeline.grading.grader import is_right
from pipeline.grading.references import answer_text
from pipeline.store.manifest import Metrics

Verdict = Literal["right", "wrong", "declined"]

_ABSTENTION = re.compile(
    r"\b(do not know|don.t know|not sure|no idea|cannot (say|answer|tell)|can.t (say|answer|tell))\b"
)


def verdict(completion: str, answer: str, question: str = "") -> Verdict:
    """Grade a completion. One that was truncated during its reasoning is wrong, not declined."""
    if is_right(completion, answer, question):
        return "right"
    if is_still_reasoning(completion):
        return "wrong"
    text = after_reasoning(completion).lower()
    return "declined" if not text or _ABSTENTION.search(text) else "wrong"


def _episode_verdict(trajectory: Trajectory, answer: str) -> Verdict:
    """An episode that ran out of turns or of context while it called tools has given no answer, and is wrong."""
    ends_with_reply = trajectory.turns and trajectory.messages[-1]["role"] == "assistant"
    if not ends_with_reply:
        return "wrong"
    question = trajectory.messages[trajectory.prompt_messages - 1]["content"]
    return verdict(trajectory.text, answer, question)


def evaluate_answers(context: EvalContext) -> Metrics:
    """Measure the rate of each verdict, and pass@k over each question's samples."""
    model = context.eval_model
    max_new_tokens = context["max_new_tokens"]
    samples = context.evaluation.options.get("samples", 1)
    temperature = context["temperature"]
    if temperature is None:
        temperature = 1.0 if samples > 1 else 0.0
    toolbox = Toolbox.load(context.evaluation.tool_limits, context.inputs)

    def encode(question: Question) -> tuple[tuple[Question, EncodedPrompt], bool]:
        if not answer_text(question.answer):
            raise Dropped("the answer is empty")
        question = toolbox.with_tools(question)
        return (question, encode_eval_prompt(model.spec, question, max_new_tokens)), False

    examples = [example for example in context.examples(encode) for _ in range(samples)]
    questions, prompts = zip(*examples, strict=True)
    episodes = episodes_of(questions, prompts, noise_keys=context.noise_keys(samples))
    trajectories = run_episodes(model, toolbox, episodes, temperature, max_new_tokens)
    # Each completion is graded on one rank only. Math-Verify can time out, so several ranks might disagree.
    grades = model.map(
        lambda batch: [_episode_verdict(trajectory, question.answer) for question, trajectory in batch],
        list(zip(questions, trajectories, strict=True)),
        length=lambda pair: len(pair[1].text),
    )
    graded = [
        sample_record(toolbox, trajectory) | {"answer": question.answer, "verdict": grade}
        for question, trajectory, grade in zip(questions, trajectories, grades, strict=True)
    ]
    context.add_samples(graded, per_example=samples)

    verdicts = np.reshape(grades, (-1, samples))  # [questions, samples]
    metrics: Metrics = {}
    for name in get_args(Verdict):
        metrics |= context.rate(name, (verdicts == name).sum(1), samples)
    right_counts = (verdicts == "right").sum(1).tolist()
    for k in pass_at_ks(samples):
        metrics |= context.rate(f"pass@{k}", [pass_at_k(samples, right, k) for right in right_counts])
    return metrics | tool_metrics(context, toolbox, trajectories, samples)
