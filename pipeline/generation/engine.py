"""Batched decoding, for rollouts, evaluation, the command line and the server."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pipeline.core.devices import to_device
from pipeline.core.rng import Key
from pipeline.generation.kv_cache import PADDING, kv_cache_for
from pipeline.generation.sampling import SamplingParams, draw, noise_for
from pipeline.models.model import LanguageModel

# Dropping finished rows copies the cache, so wait until they are this share of the batch.
_DROP_AT = 1 / 8
_NOISE_AHEAD = 24


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    key: Key  # Decides the noise, so a reply does not depend on what shares its batch.
    sampling: SamplingParams
    max_tokens: int
    top_logprobs: int | None = None  # Report each token's odds, with so many of the likeliest.


@dataclass(frozen=True)
class TokenLogprobs:
    """Log-probabilities as the model gives them, before any rule of sampling."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # With the token that ended it, if one did.
    logprobs: list[float] = field(default_factory=list)  # Of each, under the distribution that it was drawn from.
    entropies: list[float] = field(default_factory=list)
    token_logprobs: list[TokenLogprobs] = field(default_factory=list)
    finished: bool = False  # By a stop token.
    stopped: bool = False  # By a stop string.
    active: bool = True  # Whoever wants no more of it may clear this.

    @property
    def content_ids(self) -> list[int]:
        return self.ids[:-1] if self.finished else self.ids


class _Row:
    def __init__(self, request: Request) -> None:
        self.request, self.reply, self._noise = request, Completion(), np.empty(0)

    def noise(self, vocab_size: int) -> np.ndarray:
        """For its next token. More is made as the reply grows, and what came before stays the same."""
        if (place := len(self.reply.ids)) >= len(self._noise):
            self._noise = noise_for(
                self.request.key, min(2 * place + _NOISE_AHEAD, self.request.max_tokens), vocab_size
            )
        return self._noise[place]


class DecodeBatch:
    """Replies in the making. Each has its first token at once, and every step gives another to those still going."""

    @torch.inference_mode()
    def __init__(self, model: LanguageModel, requests: Sequence[Request], stop_ids: Collection[int]) -> None:
        self._model, self._stop_ids, self._cache = model, stop_ids, kv_cache_for(model)
        # A prompt that several rows share is read once.
        prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(request.prompt for request in requests))}
        width = max(map(len, prompts))
        hidden = self._cache.extend(self._tensor([[PADDING] * (width - len(each)) + list(each) for each in prompts]))
        logits = model.logits(hidden)
        if len(prompts) < len(requests):
            self._cache.select(copies := self._tensor([prompts[request.prompt] for request in requests]))
            logits = logits[copies]
        self._rows = list(map(_Row, requests))
        self.replies = [row.reply for row in self._rows]  # Of these requests, whatever is absorbed or dropped later.
        self._choose(logits)

    @property
    def active(self) -> int:
        return sum(row.reply.active for row in self._rows)

    @torch.inference_mode()
    def step(self) -> None:
        if self.active <= len(self._rows) * (1 - _DROP_AT):
            kept = [place for place, row in enumerate(self._rows) if row.reply.active]
            self._cache.select(self._tensor(kept))
            self._rows = [self._rows[place] for place in kept]
        last = [[row.reply.ids[-1] if row.reply.active else PADDING] for row in self._rows]
        self._choose(self._model.logits(self._cache.extend(self._tensor(last))))

    @torch.inference_mode()
    def merge(self, other: "DecodeBatch") -> bool:
        """Take over another batch's replies, if the model's cache allows it."""
        if absorbed := self._cache.merge(other._cache):
            self._rows += other._rows
        return absorbed

    def _choose(self, logits: Tensor) -> None:
        alike = defaultdict(list)
        for place, row in enumerate(self._rows):
            if row.reply.active:
                alike[row.request.sampling].append(place)
        for sampling, places in alike.items():
            theirs = logits if len(places) == len(logits) else logits[self._tensor(places)]
            self._choose_alike([self._rows[place] for place in places], theirs, sampling)

    def _choose_alike(self, rows: Sequence[_Row], logits: Tensor, sampling: SamplingParams) -> None:
        logprobs = sampling.distribution(logits, ((row.request.prompt, row.reply.ids) for row in rows))
        probabilities = logprobs.exp()
        if sampling.temperature:
            noise = np.stack([row.noise(logits.shape[1]) for row in rows])
            tokens = draw(probabilities, to_device(noise, logits.device))
        else:
            tokens = logprobs.argmax(-1)
        chosen, entropies = logprobs.gather(1, tokens[:, None])[:, 0], -probabilities.mul_(logprobs).nansum(-1)
        for place, (token, logprob, entropy) in enumerate(torch.stack([tokens.float(), chosen, entropies], 1).tolist()):
            request, reply = rows[place].request, rows[place].reply
            reply.ids.append(int(token))
            reply.logprobs.append(logprob)
            reply.entropies.append(entropy)
            if request.top_logprobs is not None:
                reply.token_logprobs.append(_odds(logits[place], reply.ids[-1], request.top_logprobs))
            reply.finished = reply.ids[-1] in self._stop_ids
            reply.active = not reply.finished and len(reply.ids) < request.max_tokens

    def _tensor(self, numbers: Sequence[object]) -> Tensor:
        return to_device(np.array(numbers, np.int64), self._model.device)


def _odds(logits: Tensor, token: int, top_logprobs: int) -> TokenLogprobs:
    logprobs = logits.log_softmax(-1)
    values, tokens = logprobs.topk(min(top_logprobs, len(logprobs)))
    return TokenLogprobs(token, float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))


def generate(model: LanguageModel, requests: Sequence[Request], stop_ids: Collection[int]) -> list[Completion]:
    if not requests:
        return []
    batch = DecodeBatch(model, requests, stop_ids)
    while batch.active:
        batch.step()
    return batch.replies
