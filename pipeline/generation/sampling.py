"""Choosing the next token. Shapes: B rows, V tokens in the vocabulary."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.order import Key, uniform

_LEVELS = 3


@dataclass(frozen=True)
class Sampling:
    """These alone decide how tokens are drawn. A model's own generation config has no say."""

    temperature: float = 1.0  # Zero takes the likeliest token.
    top_k: int | None = None
    top_p: float = 1.0

    def restrict(self, logprobs: Tensor) -> Tensor:
        """Apply top-k and then top-p to [B, V] log-probabilities that already have the temperature in them."""
        if self.top_k:
            logprobs = top_k(logprobs, self.top_k)
        return top_p(logprobs, self.top_p) if self.top_p < 1 else logprobs


def top_k(logprobs: Tensor, k: int) -> Tensor:
    least = logprobs.topk(min(k, logprobs.shape[-1])).values[..., -1:]
    return logprobs.masked_fill(logprobs < least, -torch.inf).log_softmax(-1)


def top_p(logprobs: Tensor, p: float) -> Tensor:
    """Keep the fewest likeliest tokens whose probabilities reach `p`."""
    ranked, tokens = logprobs.exp().sort(descending=True, stable=True)
    beyond = ranked.cumsum(-1) - ranked >= p
    beyond[..., 0] = False
    return logprobs.masked_fill(beyond.scatter(-1, tokens, beyond), -torch.inf).log_softmax(-1)


def noise_for(key: Key, tokens: int, vocab_size: int) -> Tensor:
    """What `draw` takes for each of so many tokens: [tokens, levels, branches] exponential variates."""
    branches = math.ceil(vocab_size ** (1 / _LEVELS))
    chances = uniform(key, tokens * _LEVELS * branches).astype(np.float64) + 2**-25  # Neither 0 nor 1.
    return torch.from_numpy(-np.log(chances)).float().view(tokens, _LEVELS, branches)


def draw(probabilities: Tensor, noise: Tensor) -> Tensor:
    """Walk down a tree over the vocabulary, taking at each level the branch whose mass over its noise is greatest.

    That is the Gumbel-max trick, at a few dozen numbers a token. Rounding changes its choice only in a near tie.
    Inverting the cumulative distribution would be simpler, but there any of V boundaries may move past the noise.
    """
    batch, levels, branches = noise.shape
    mass = F.pad(probabilities, (0, branches**levels - probabilities.shape[1]))
    rows = torch.arange(batch, device=noise.device)
    token = torch.zeros_like(rows)
    for level in range(levels):
        mass = mass.view(batch, branches, -1)
        branch = (mass.sum(-1) / noise[:, level]).argmax(-1)
        mass, token = mass[rows, branch], token * branches + branch
    return token
