"""Choosing the next token. Shapes: B rows, V tokens in the vocabulary."""

from dataclasses import dataclass

import torch
from torch import Tensor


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


def draw(probabilities: Tensor, noise: Tensor) -> Tensor:
    """Invert the cumulative distribution. A token costs one number in [0, 1), which the caller can key as it likes."""
    cumulative = probabilities.cumsum(-1)
    # In (0, total], so that a token of probability zero is never the first to reach it.
    level = (1 - noise[:, None]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, level)[:, 0].clamp_(max=probabilities.shape[-1] - 1)
