"""Sampling completions for an evaluation, and the `prompts` evaluation, which measures and judges them."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from pipeline.config.unscored import UNSCORED, unscored_metric
from pipeline.core.errors import UsageError
from pipeline.data.default_templates import CONTINUATION_TEMPLATE
from pipeline.data.rows import Prompt, Question
from pipeline.data.sequences import TokenSequence
from pipeline.data.stats import Dropped
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.evaluation.context import EvalContext, EvalModel
from pipeline.evaluation.metrics import diversity, repetition
from pipeline.generation.detokenizer import Detokenizer
from pipeline.generation.engine import Completion, Request
from pipeline.generation.generator import EncodedPrompt, encode_chat
from pipeline.generation.replies import ReplyFormat
from pipeline.generation.sampling import SamplingParams
from pipeline.models.frozen import spec_of
from pipeline.models.model import split_by_sequence
from pipeline.models.spec import ModelSpec
from pipeline.rewards.loading import approximate_tokens, load_reward
from pipeline.rewards.weighted import Rewards
from pipeline.store.manifest import Metrics


def encode_eval_prompt(spec: ModelSpec, row: Prompt | Question, max_new_tokens: int) -> EncodedPrompt:
    """Encode a prompt, or drop it if it leaves fewer than min(max_new_tokens, context // 2) tokens to generate."""
    try:
        prompt = encode_chat(spec, row.prompt, args=row.template_args)
    except UsageError as error:
        raise Dropped(str(error)) from None
    if len(prompt.ids) > (max_length := spec.context - min(max_new_tokens, spec.context // 2)):
        raise Dropped(f"the prompt is longer than {max_length} tokens")
    if spec.product != "base":
        spec.chat.template.check_rendered(row.prompt, row.template_args)
    return prompt


def generate_completions(
    eval_model: EvalModel,
    prompts: Sequence[EncodedPrompt],
    temperature: float,
    max_new_tokens: int,
    rng_stream: str = "replies",
) -> list[tuple[Completion, str]]:
    """Return a completion and its text per prompt. The noise is seeded by row index, so all models get the same."""
    spec, sampling = eval_model.spec, SamplingParams(temperature)
    requests = [
        Request(prompt.ids, (rng_stream, row), sampling, min(max_new_tokens, spec.context - len(prompt.ids)))
        for row, prompt in enumerate(prompts)
    ]
    reply_format = ReplyFormat(spec)

    def with_text(prompt: EncodedPrompt, completion: Completion) -> tuple[Completion, str]:
        if not prompt.stops:
            return completion, reply_format.text(prompt.ids, completion.content_ids, prompt.tools)
        completion = _truncate_at_stop(prompt.stops, completion, spec.chat)
        return completion, Detokenizer(completion, spec.chat.decode, prompt.stops).next_text()

    return [with_text(*pair) for pair in zip(prompts, eval_model.completions(requests), strict=True)]


def _truncate_at_stop(stops: Sequence[str], completion: Completion, chat: ChatTokenizer) -> Completion:
    """Remove the tokens that follow a stop string."""

    def stopped(length: int) -> bool:
        return any(stop in chat.decode(completion.ids[:length]) for stop in stops if stop)

    if not stopped(len(completion.ids)):
        return completion
    end = bisect_left(range(len(completion.ids)), True, key=stopped)
    return Completion(completion.ids[:end], completion.logprobs[:end], completion.entropies[:end], active=False)


def evaluate_prompts(context: EvalContext) -> Metrics:
    """Measure completions' length and diversity and, given the inputs for them, their KL, reward and win rate."""
    policy, limit = context.eval_model, context["max_new_tokens"]
    temperature = 1.0 if context["temperature"] is None else context["temperature"]
    others = {
        role: policy.with_spec(with_policy_format(spec_of(source), policy.spec))
        for role, source in context.inputs.items()
        if role != "judge"
    }
    baselines = [others["versus"]] if {"judge", "versus"} <= context.inputs.keys() else []

    def encode(row: Prompt) -> tuple[tuple[object, ...], bool]:
        return (row, *(encode_eval_prompt(model.spec, row, limit) for model in (policy, *baselines))), False

    rows, prompts, *baselines_prompts = zip(*context.examples(encode), strict=True)
    completions, texts = zip(*generate_completions(policy, prompts, temperature, limit), strict=True)
    metrics = context.rate("eos_share", [completion.finished or completion.stopped for completion in completions]) | {
        **context.mean("length", [len(completion.ids) for completion in completions]),
        "repetition": repetition(texts),
        "diversity": diversity(texts),
    }
    context.samples.extend(
        {"prompt": row.prompt, "completion": text, "finished": completion.finished or completion.stopped}
        for row, completion, text in zip(rows, completions, texts, strict=True)
    )
    if "reference" in others:
        metrics["kl"] = _kl(policy, others["reference"], prompts, completions, temperature or 1.0)
    if "judge" not in context.inputs:
        return metrics
    source = context.inputs["judge"]
    judge = Rewards([source.name], [1.0], [load_reward(source, policy.dtype, policy.pg.device)])

    def rewards(responses: Sequence[str]) -> np.ndarray:
        samples = list(zip(rows, responses, strict=True))
        return np.array(policy.map(judge.functions[0], samples, approximate_tokens), float)  # None becomes NaN.

    policy_rewards = rewards(texts)
    scored = _scored(context, judge, policy_rewards, "behind `prompts.reward`")
    metrics |= context.mean("reward", np.nan_to_num(policy_rewards), scored) | context.mean(UNSCORED, ~scored)
    for sample, reward in zip(context.samples, policy_rewards.tolist(), strict=True):
        sample["reward"] = None if np.isnan(reward) else reward
    for baseline, baseline_prompts in zip(baselines, baselines_prompts, strict=True):
        # The baseline gets its own sampling noise. Otherwise similar models would tie wherever they agree.
        baseline_rewards = rewards(
            [text for _, text in generate_completions(baseline, baseline_prompts, temperature, limit, "rival")]
        )
        wins = (np.sign(policy_rewards - baseline_rewards) + 1) / 2
        compared = _scored(context, judge, wins, "that `prompts.win_rate` compares, or to their opponents")
        metrics |= context.rate("win_rate", np.nan_to_num(wins), compared)
    return metrics


def _scored(context: EvalContext, judge: Rewards, values: np.ndarray, which: str) -> np.ndarray:
    """Return which values are known. Raise if too few are, since their mean would not be the whole set's."""
    scored = ~np.isnan(values)
    [name] = judge.names
    share = 1 - float(scored.mean())
    judge.check_scored({UNSCORED: share, unscored_metric(name): share}, which)
    if share:
        context.stats.notices.append(
            f"Warning: `{name}` gave no score to {(~scored).sum():,} of the {len(scored):,} completions {which}. "
            f"They are left out. {judge.advice()}"
        )
    return scored


def with_policy_format(other: ModelSpec, policy: ModelSpec) -> ModelSpec:
    """Match the policy's prompt format: if it continues raw text, so does the base model that it is compared with."""
    return replace(other, product="chat", template=CONTINUATION_TEMPLATE) if policy.chat.continues else other


def _kl(
    policy: EvalModel,
    reference: EvalModel,
    prompts: Sequence[EncodedPrompt],
    completions: Sequence[Completion],
    temperature: float,
) -> float:
    """Estimate KL(policy || reference) in nats per completion from the policy's own samples, as PPO does."""
    sequences = [
        TokenSequence.for_lm([*prompt.ids, *completion.ids], len(prompt.ids))
        for prompt, completion in zip(prompts, completions, strict=True)
    ]
    policy_spec, reference_spec = policy.spec, reference.spec
    if policy_spec.chat.tokenizer.get_vocab() != reference_spec.chat.tokenizer.get_vocab():
        raise UsageError("KL needs a `reference` with the model's own vocabulary. Name any other model as `versus`.")
    if max(len(sequence.ids) for sequence in sequences) > reference_spec.context + 1:
        raise UsageError(f"The reference's context is only {reference_spec.context}. Lower `max_new_tokens`.")
    logprobs = reference.map(
        lambda batch: split_by_sequence(reference.model(reference.model.pack(batch), temperature), batch),
        sequences,
        lambda sequence: len(sequence.ids),
    )
    return fmean(
        sum(completion.logprobs) - float(reference_logprobs.sum())
        for completion, reference_logprobs in zip(completions, logprobs, strict=True)
    )
