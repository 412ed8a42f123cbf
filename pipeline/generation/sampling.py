"""Choosing the next token. Shapes: B rows, V tokens in the vocabulary."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.core.devices import to_device
from pipeline.core.rng import Key, uniform

Past = tuple[Sequence[int], Sequence[int]]  # A prompt, and the reply so far.

_LEVELS = 3
_COLDEST = 1e-6  # Dividing by less may overflow.


@dataclass(frozen=True)
class SamplingParams:
    """These alone decide how tokens are drawn. A model's own generation config has no say."""

    temperature: float = 1.0  # Zero takes the likeliest token.
    top_k: int = 0  # Zero is all.
    top_p: float = 1.0
    repetition_penalty: float = 1.0  # As in transformers: on every token so far, the prompt's too.
    presence_penalty: float = 0.0  # As in OpenAI's API: taken from the logit of each token that the reply has,
    frequency_penalty: float = 0.0  # and this for every time that it has it.

    def distribution(self, logits: Tensor, pasts: Iterable[Past] = ()) -> Tensor:
        """[B, V] log-probabilities after the penalties, the temperature, top-k and top-p, in that order."""
        if self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty:
            logits = torch.stack([self._penalised(row, *past) for row, past in zip(logits, pasts, strict=True)])
        logprobs = (logits if self.temperature in (0, 1) else logits / max(self.temperature, _COLDEST)).log_softmax(-1)
        if self.top_k:
            logprobs = top_k(logprobs, self.top_k)
        return top_p(logprobs, self.top_p) if self.top_p < 1 else logprobs

    def _penalised(self, logits: Tensor, prompt: Sequence[int], reply: Sequence[int]) -> Tensor:
        def counts(ids: Sequence[int]) -> Tensor:
            return to_device(np.bincount(np.array(ids, np.int64), minlength=len(logits)), logits.device)

        said = counts(reply)
        lowered = torch.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
        logits = torch.where(said + counts(prompt) > 0, lowered, logits)
        return logits - self.presence_penalty * (said > 0) - self.frequency_penalty * said


def top_k(logprobs: Tensor, k: int) -> Tensor:
    least = logprobs.topk(min(k, logprobs.shape[-1])).values[..., -1:]
    return logprobs.masked_fill(logprobs < least, -torch.inf).log_softmax(-1)


def top_p(logprobs: Tensor, p: float) -> Tensor:
    """Keep the fewest likeliest tokens whose probabilities reach `p`."""
    ranked, tokens = logprobs.exp().sort(descending=True, stable=True)
    beyond = ranked.cumsum(-1) - ranked >= p
    beyond[..., 0] = False
    return logprobs.masked_fill(beyond.scatter(-1, tokens, beyond), -torch.inf).log_softmax(-1)


def noise_for(key: Key, tokens: int, vocab_size: int) -> np.ndarray:
    """What `draw` takes for each of so many tokens: [tokens, levels, branches] exponential variates."""
    branches = math.ceil(vocab_size ** (1 / _LEVELS))
    chances = uniform(key, tokens * _LEVELS * branches).astype(np.float64) + 2**-25  # Neither 0 nor 1.
    return -np.log(chances).astype(np.float32).reshape(tokens, _LEVELS, branches)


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
