"""Having a model under evaluation reply to prompts."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from statistics import fmean
from typing import Literal, get_args

import numpy as np

from pipeline.core.errors import UsageError
from pipeline.data.chat_template import CONTINUATION, ChatTokenizer
from pipeline.data.rows import Message, Prompt, Question
from pipeline.data.sequences import TokenSequence
from pipeline.data.stats import Dropped
from pipeline.evaluation.context import EvalContext, EvalModel
from pipeline.evaluation.metrics import diversity, rate, repetition
from pipeline.generation.detokenizer import Detokenizer
from pipeline.generation.engine import Completion, Request
from pipeline.generation.generator import EncodedPrompt, encode_chat
from pipeline.generation.sampling import SamplingParams
from pipeline.models.frozen import spec_of
from pipeline.models.model import split_by_sequence
from pipeline.models.spec import ModelSpec
from pipeline.rewards import approximate_tokens, load_reward
from pipeline.store.manifest import Metrics

Verdict = Literal["right", "wrong", "declined"]

_NUMBER = re.compile(r"(?<![\w.])-?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+|/[1-9][0-9]*)?")
_DECLINING = re.compile(
    r"\b(do not know|don.t know|not sure|no idea|cannot (say|answer|tell)|can.t (say|answer|tell))\b"
)


def encode_eval_prompt(spec: ModelSpec, messages: list[Message], max_new_tokens: int) -> EncodedPrompt:
    """It must leave room for the whole reply, or for half of the context."""
    try:
        cue = encode_chat(spec, messages)
    except UsageError as error:
        raise Dropped(str(error)) from None
    if len(cue.ids) > (room := spec.context - min(max_new_tokens, spec.context // 2)):
        raise Dropped(f"the prompt is longer than {room} tokens")
    return cue


def generate_completions(
    eval_model: EvalModel,
    cues: Sequence[EncodedPrompt],
    temperature: float,
    max_new_tokens: int,
    noise: str = "replies",
) -> list[tuple[Completion, str]]:
    """Each with its text. The noise depends on the row's number, so all models are asked alike."""
    spec, sampling = eval_model.spec, SamplingParams(temperature)
    requests = [
        Request(cue.ids, (noise, row), sampling, min(max_new_tokens, spec.context - len(cue.ids)))
        for row, cue in enumerate(cues)
    ]
    pairs = zip(cues, eval_model.replies(requests), strict=True)
    replies = [(_until(cue.stops, reply, spec.chat), cue.stops) for cue, reply in pairs]
    return [(reply, Detokenizer(reply, spec.chat.decode, stops).next_text()) for reply, stops in replies]


def _until(stops: Sequence[str], reply: Completion, chat: ChatTokenizer) -> Completion:
    """Without the tokens that follow a stop string."""

    def stopped(length: int) -> bool:
        return any(stop in chat.decode(reply.ids[:length]) for stop in stops if stop)

    if not stopped(len(reply.ids)):
        return reply
    end = bisect_left(range(len(reply.ids)), True, key=stopped)
    return Completion(reply.ids[:end], reply.logprobs[:end], reply.entropies[:end], active=False)


def verdict(reply: str, answer: str) -> Verdict:
    """The known answer is what follows `####`, if it has that. A reply must end on it, or on that number."""
    reply, expected = (re.sub("[$€£]", "", text).strip() for text in (reply, answer.rpartition("####")[2]))
    if _NUMBER.fullmatch(expected):
        right = list(map(_value, _NUMBER.findall(reply)[-1:])) == [_value(expected)]
    else:
        words = re.findall(r"\w+", expected.lower())
        right = bool(words) and re.findall(r"\w+", reply.lower())[-len(words) :] == words
    return "right" if right else "declined" if not reply or _DECLINING.search(reply.lower()) else "wrong"


def _value(number: str) -> Decimal:
    above, _, below = number.replace(",", "").partition("/")
    return Decimal(above) / Decimal(below or 1)


def evaluate_answers(context: EvalContext) -> Metrics:
    limit = context["max_new_tokens"]

    def encode(question: Question) -> tuple[tuple[EncodedPrompt, str], bool]:
        return (encode_eval_prompt(context.eval_model.spec, question.prompt, limit), question.answer), False

    cues, answers = zip(*context.examples(encode), strict=True)
    replies = generate_completions(context.eval_model, cues, context["temperature"] or 0.0, limit)
    verdicts = [verdict(text, answer) for (_, text), answer in zip(replies, answers, strict=True)]
    metrics: Metrics = {}
    for name in get_args(Verdict):
        metrics |= rate(name, [each == name for each in verdicts])
    return metrics


def evaluate_prompts(context: EvalContext) -> Metrics:
    policy, limit = context.eval_model, context["max_new_tokens"]
    temperature = 1.0 if context["temperature"] is None else context["temperature"]
    others = {
        role: policy.beside(_asked_alike(spec_of(each), policy.spec))
        for role, each in context.inputs.items()
        if role != "judge"
    }
    rivals = [others["versus"]] if {"judge", "versus"} <= context.inputs.keys() else []

    def encode(row: Prompt) -> tuple[tuple[object, ...], bool]:
        return (row, *(encode_eval_prompt(each.spec, row.prompt, limit) for each in (policy, *rivals))), False

    prompts, cues, *rivals_cues = zip(*context.examples(encode), strict=True)
    replies, texts = zip(*generate_completions(policy, cues, temperature, limit), strict=True)
    metrics = rate("eos_share", [reply.finished or reply.stopped for reply in replies]) | {
        "length": fmean(len(reply.ids) for reply in replies),
        "repetition": repetition(texts),
        "diversity": diversity(texts),
    }
    if "reference" in others:
        metrics["kl"] = _kl(policy, others["reference"], cues, replies, temperature or 1.0)
    if "judge" in context.inputs:
        judge = load_reward(context.inputs["judge"], policy.dtype, policy.pg.device)

        def rewards(said: Sequence[str]) -> np.ndarray:
            episodes = list(zip(prompts, said, strict=True))
            return np.array(policy.map(judge, episodes, approximate_tokens))

        metrics["reward"] = float((ours := rewards(texts)).mean())
        for rival, its_cues in zip(rivals, rivals_cues, strict=True):
            # On noise of its own, or models that are alike would tie on every prompt that they agree on.
            theirs = rewards([text for _, text in generate_completions(rival, its_cues, temperature, limit, "rival")])
            metrics |= rate("win_rate", (np.sign(ours - theirs) + 1) / 2)
    return metrics


def _asked_alike(other: ModelSpec, policy: ModelSpec) -> ModelSpec:
    """Beside a policy that continues its prompts, the base model that it came from continues them too."""
    return replace(other, product="chat", template=CONTINUATION) if policy.chat.continues else other


def _kl(
    policy: EvalModel,
    reference: EvalModel,
    cues: Sequence[EncodedPrompt],
    replies: Sequence[Completion],
    temperature: float,
) -> float:
    """Nats a reply, estimated on the policy's own samples, as in PPO."""
    rows = [
        TokenSequence.for_lm([*cue.ids, *reply.ids], len(cue.ids)) for cue, reply in zip(cues, replies, strict=True)
    ]
    ours, theirs = policy.spec, reference.spec
    if ours.chat.tokenizer.get_vocab() != theirs.chat.tokenizer.get_vocab():
        raise UsageError("KL needs a `reference` with the model's own vocabulary. Name any other model as `versus`.")
    if max(len(row.ids) for row in rows) > theirs.context + 1:
        raise UsageError(f"The reference's context is only {theirs.context}. Lower `max_new_tokens`.")
    logprobs = reference.map(
        lambda some: split_by_sequence(reference.model(some, temperature), some), rows, lambda row: len(row.ids)
    )
    return fmean(sum(reply.logprobs) - float(each.sum()) for reply, each in zip(replies, logprobs, strict=True))
