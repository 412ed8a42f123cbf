"""Batched decoding, for rollouts, evaluation and the command line."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.data.order import Key
from pipeline.generation.cache import cache_for
from pipeline.generation.sampling import Sampling, draw, noise_for
from pipeline.models.chunked_head import log_softmax
from pipeline.models.networks import LanguageModel

# Dropping finished rows copies the cache, so wait until they are this share of the batch.
_DROP_AT = 1 / 8


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    key: Key  # Decides the noise, so a reply does not depend on what shares its batch.


@dataclass(frozen=True)
class Reply:
    ids: list[int]  # With the token that ended it, if one did.
    logprobs: np.ndarray  # Of each, under the distribution that it was drawn from.
    entropies: np.ndarray
    finished: bool


@torch.inference_mode()
def decode(
    model: LanguageModel, requests: Sequence[Request], sampling: Sampling, max_new_tokens: int, stop_ids: Sequence[int]
) -> list[Reply]:
    if not requests:
        return []
    device = model.device
    noise = torch.stack([noise_for(request.key, max_new_tokens, len(model.head)) for request in requests]).to(device)
    stops = torch.tensor(stop_ids, dtype=torch.long, device=device)

    # A prompt that several rows share is read once.
    prompts = {prompt: index for index, prompt in enumerate(dict.fromkeys(request.prompt for request in requests))}
    ids, real = _padded_left(list(prompts), device)
    cache = cache_for(model.model, ids.shape[1] + max_new_tokens)
    hidden = cache.extend(ids, (real.cumsum(1) - 1).clamp(min=0), real)
    if len(prompts) < len(requests):
        copies = torch.tensor([prompts[request.prompt] for request in requests], device=device)
        cache.select(copies)
        hidden, real = hidden[copies], real[copies]

    tokens = torch.zeros(noise.shape[:2], dtype=torch.long, device=device)
    logprobs, entropies = torch.zeros(2, *tokens.shape, device=device)
    rows = torch.arange(len(requests), device=device)
    going = torch.ones_like(rows, dtype=torch.bool)
    for column in range(max_new_tokens):
        token, logprobs[rows, column], entropies[rows, column] = _choose(model, hidden, sampling, noise[rows, column])
        tokens[rows, column] = token
        going &= ~torch.isin(token, stops)
        left = int(going.sum())
        if left == 0 or column + 1 == max_new_tokens:
            break
        if left <= len(rows) * (1 - _DROP_AT):
            kept = going.nonzero()[:, 0]
            cache.select(kept)
            rows, going, token, real = rows[kept], going[kept], token[kept], real[kept]
        positions = real.sum(1, keepdim=True)
        real = torch.nn.functional.pad(real, (0, 1), value=True)
        hidden = cache.extend(token[:, None], positions, real)
    return [_reply(*row, stop_ids) for row in zip(tokens.tolist(), logprobs.cpu(), entropies.cpu(), strict=True)]


def _choose(model: LanguageModel, hidden: Tensor, sampling: Sampling, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logprobs = sampling.restrict(log_softmax(hidden, model.head, sampling.temperature or 1))
    probabilities = logprobs.exp()
    token = draw(probabilities, noise) if sampling.temperature else logprobs.argmax(-1)
    return token, logprobs.gather(1, token[:, None])[:, 0], -(probabilities * logprobs).nansum(-1)


def _padded_left(prompts: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=device)
    return ids.clamp(min=0), ids >= 0


def _reply(ids: list[int], logprobs: Tensor, entropies: Tensor, stop_ids: Sequence[int]) -> Reply:
    stop = next((place for place, token in enumerate(ids) if token in stop_ids), None)
    length = len(ids) if stop is None else stop + 1
    return Reply(ids[:length], logprobs[:length].numpy(), entropies[:length].numpy(), stop is not None)
