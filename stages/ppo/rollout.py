"""PPO rollouts: the policy generates completions, and the reference model, critic and reward evaluate them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pipeline.core.rng import Key
from pipeline.data.sequences import TokenSequence
from pipeline.models.model import split_by_sequence
from pipeline.rl.actor import Actor, RolloutPrompt
from pipeline.training.learner import Learner


@dataclass(frozen=True)
class Rollout:
    """The global batch of episodes, identical on every rank. Shapes: B episodes, T tokens in the longest completion."""

    rows: list[TokenSequence]  # Prompt plus completion, with a loss position for each completion token.
    texts: list[str]  # The decoded completions.
    mask: Tensor  # [B, T], false on padding.
    logprobs: Tensor  # [B, T]
    reference_logprobs: Tensor  # [B, T]
    entropies: Tensor  # [B, T]
    values: Tensor  # [B, T]
    scores: Tensor  # [B]
    finished: Tensor  # [B]


def roll_out(actor: Actor, critic: Learner, prompts: Sequence[RolloutPrompt], key: Key) -> Rollout:
    """Sample a completion for each prompt, and compute its reference log-probabilities, values and score."""
    completions = actor.sample(prompts, key)
    # Longest first, so that the ranks get equal work.
    episodes = sorted(zip(prompts, completions, strict=True), key=lambda pair: -len(pair[0].ids) - len(pair[1].ids))
    completions = [completion for _, completion in episodes]
    rows = [TokenSequence.for_lm([*prompt.ids, *completion.ids], len(prompt.ids)) for prompt, completion in episodes]
    texts = [actor.text(prompt, completion) for prompt, completion in episodes]

    def evaluate(indices: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray, float]]:
        batch = [rows[index] for index in indices]
        reference = actor.reference.logprobs(batch, actor.temperature)
        values = split_by_sequence(critic(batch), batch)
        scores = actor.reward([(episodes[index][0].row, texts[index]) for index in indices])
        return list(zip(reference, values, scores, strict=True))

    reference, values, scores = zip(*critic.map(evaluate, range(len(rows))), strict=True)
    return Rollout(
        rows=rows,
        texts=texts,
        mask=_padded([np.ones(len(completion.ids), dtype=bool) for completion in completions]),
        logprobs=_padded([completion.logprobs for completion in completions]),
        reference_logprobs=_padded(reference),
        entropies=_padded([completion.entropies for completion in completions]),
        values=_padded(values),
        scores=torch.tensor(scores),
        finished=torch.tensor([completion.finished for completion in completions]),
    )


def _padded(rows: Sequence[np.ndarray | list[float]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
