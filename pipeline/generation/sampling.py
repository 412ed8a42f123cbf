"""Sampling the next token: penalties, temperature, top-k and top-p. Shapes: B sequences, V the vocabulary size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.core.devices import to_device
from pipeline.core.rng import RngKey, uniform

TokenHistory = tuple[Sequence[int], Sequence[int]]  # The ids of a prompt, and of its completion so far.

_TREE_LEVELS = 3
_MIN_TEMPERATURE = 1e-6  # Dividing by less may overflow.


@dataclass(frozen=True)
class SamplingParams:
    """The parameters that determine how tokens are sampled. The model's own generation config is ignored."""

    temperature: float = 1.0  # Zero means greedy decoding.
    top_k: int = 0  # Zero disables top-k.
    top_p: float = 1.0
    repetition_penalty: float = 1.0  # As in transformers: applies to the tokens of both prompt and completion.
    presence_penalty: float = 0.0  # As in OpenAI's API: subtracted from the logit of each token in the completion.
    frequency_penalty: float = 0.0  # The same, but subtracted once per occurrence.

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def distribution(self, logits: Tensor, histories: Iterable[TokenHistory] = ()) -> Tensor:
        """Return [B, V] log-probabilities after the penalties, temperature, top-k and top-p, in that order."""
        if self.has_penalties:
            logits = torch.stack(
                [self._penalised(row, *history) for row, history in zip(logits, histories, strict=True)]
            )
        scaled = logits
        if self.temperature not in (0, 1):
            scaled = logits / max(self.temperature, _MIN_TEMPERATURE)
        logprobs = scaled.log_softmax(-1)
        if self.top_k:
            logprobs = top_k(logprobs, self.top_k)
        if self.top_p < 1:
            logprobs = top_p(logprobs, self.top_p)
        return logprobs

    def _penalised(self, logits: Tensor, prompt: Sequence[int], completion: Sequence[int]) -> Tensor:
        def counts(ids: Sequence[int]) -> Tensor:
            return to_device(np.bincount(np.array(ids, np.int64), minlength=len(logits)), logits.device)

        generated = counts(completion)
        penalised = torch.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
        logits = torch.where(generated + counts(prompt) > 0, penalised, logits)
        return logits - self.presence_penalty * (generated > 0) - self.frequency_penalty * generated


def top_k(logprobs: Tensor, k: int) -> Tensor:
    """Top-k sampling: keep the `k` most likely tokens, and renormalise."""
    threshold = logprobs.topk(min(k, logprobs.shape[-1])).values[..., -1:]
    return logprobs.masked_fill(logprobs < threshold, -torch.inf).log_softmax(-1)


def top_p(logprobs: Tensor, p: float) -> Tensor:
    """Top-p (nucleus) sampling: keep the smallest set of top tokens whose probability reaches `p`, and renormalise."""
    sorted_probs, tokens = logprobs.exp().sort(descending=True, stable=True)
    removed = sorted_probs.cumsum(-1) - sorted_probs >= p
    removed[..., 0].fill_(False)
    return logprobs.masked_fill(removed.scatter(-1, tokens, removed), -torch.inf).log_softmax(-1)


def noise_for(key: RngKey, tokens: int, vocab_size: int) -> np.ndarray:
    """Return the noise that `draw` needs for `tokens` steps: exponential variates, as [tokens, levels, branches]."""
    branches = math.ceil(vocab_size ** (1 / _TREE_LEVELS))
    uniforms = uniform(key, tokens * _TREE_LEVELS * branches).astype(np.float64) + 2**-25  # Neither 0 nor 1.
    return -np.log(uniforms).astype(np.float32).reshape(tokens, _TREE_LEVELS, branches)


def draw(probabilities: Tensor, noise: Tensor) -> Tensor:
    """Sample one token per sequence, by the Gumbel-max trick on a tree over the vocabulary.

    Each level takes the branch with the largest mass / noise, so a token needs only a few dozen random numbers, and
    rounding changes the result only in a near tie. Inverse-CDF sampling would be simpler, but there rounding can move
    any of V boundaries past the random number.
    """
    batch, levels, branches = noise.shape
    mass = F.pad(probabilities, (0, branches**levels - probabilities.shape[1]))
    rows = torch.arange(batch, device=noise.device)
    token = torch.zeros_like(rows)
    for level in range(levels):
        mass = mass.view(batch, branches, -1)
        branch = (mass.sum(-1) / noise[:, level]).argmax(-1)
        mass = mass[rows, branch]
        token = token * branches + branch
    return token
