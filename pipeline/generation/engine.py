"""The generation engine: batched prefill and decode, for rollouts, evaluation, the command line and the server."""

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

# Evicting finished rows copies the KV cache, so wait until they are this fraction of the batch.
_EVICT_FRACTION = 1 / 8
_NOISE_AHEAD = 24


@dataclass(frozen=True)
class Request:
    """A request for one completion of a tokenized prompt."""

    prompt: tuple[int, ...]
    key: Key  # Seeds the sampling noise, so a completion does not depend on the rest of its batch.
    sampling: SamplingParams
    max_tokens: int
    top_logprobs: int | None = None  # If set, report each token's log-probability and this many top alternatives.


@dataclass(frozen=True)
class TokenLogprobs:
    """The model's raw log-probabilities at one position, before penalties, temperature, top-k and top-p."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass
class Completion:
    """The tokens generated for one request. It grows in place while `active` is true."""

    ids: list[int] = field(default_factory=list)  # Includes the stop token, if there was one.
    logprobs: list[float] = field(default_factory=list)  # Per token, under the distribution it was sampled from.
    entropies: list[float] = field(default_factory=list)
    token_logprobs: list[TokenLogprobs] = field(default_factory=list)
    finished: bool = False  # Ended by a stop token.
    stopped: bool = False  # Ended by a stop string.
    active: bool = True  # A caller may clear this to abort generation.

    @property
    def content_ids(self) -> list[int]:
        """The ids without the stop token."""
        return self.ids[:-1] if self.finished else self.ids


class _Row:
    """One row of a decode batch: a request, its completion so far, and its sampling noise."""

    def __init__(self, request: Request) -> None:
        self.request, self.completion, self._noise = request, Completion(), np.empty(0)

    def noise(self, vocab_size: int) -> np.ndarray:
        """The sampling noise for the next token. It is extended on demand, and earlier values stay the same."""
        if (position := len(self.completion.ids)) >= len(self._noise):
            self._noise = noise_for(
                self.request.key, min(2 * position + _NOISE_AHEAD, self.request.max_tokens), vocab_size
            )
        return self._noise[position]


class DecodeBatch:
    """A batch of completions being generated, which share a KV cache.

    The constructor runs the prefill and samples each first token. Each `step` then decodes one more token.
    """

    @torch.inference_mode()
    def __init__(self, model: LanguageModel, requests: Sequence[Request], stop_ids: Collection[int]) -> None:
        self._model, self._stop_ids, self._cache = model, stop_ids, kv_cache_for(model)
        # Prefill, with prefix sharing: identical prompts are run once, and their KV cache rows are then copied.
        prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(request.prompt for request in requests))}
        width = max(map(len, prompts))
        left_padded = [[PADDING] * (width - len(prompt)) + list(prompt) for prompt in prompts]
        hidden = self._cache.extend(self._tensor(left_padded))
        logits = model.logits(hidden)
        if len(prompts) < len(requests):
            self._cache.select(copies := self._tensor([prompts[request.prompt] for request in requests]))
            logits = logits[copies]
        self._rows = list(map(_Row, requests))
        self.completions = [row.completion for row in self._rows]  # Not changed by later merges or evictions.
        self._sample(logits)

    @property
    def active(self) -> int:
        """The number of completions that are still being generated."""
        return sum(row.completion.active for row in self._rows)

    @torch.inference_mode()
    def step(self) -> None:
        """Run one decode step, which adds a token to every active completion."""
        if self.active <= len(self._rows) * (1 - _EVICT_FRACTION):
            kept = [index for index, row in enumerate(self._rows) if row.completion.active]
            self._cache.select(self._tensor(kept))
            self._rows = [self._rows[index] for index in kept]
        last_tokens = [[row.completion.ids[-1] if row.completion.active else PADDING] for row in self._rows]
        self._sample(self._model.logits(self._cache.extend(self._tensor(last_tokens))))

    @torch.inference_mode()
    def merge(self, other: "DecodeBatch") -> bool:
        """Take over another batch's rows, for continuous batching. Return False if the KV caches cannot be merged."""
        if merged := self._cache.merge(other._cache):
            self._rows += other._rows
        return merged

    def _sample(self, logits: Tensor) -> None:
        """Sample the next token of every active row, grouping the rows by their sampling parameters."""
        by_params = defaultdict(list)
        for index, row in enumerate(self._rows):
            if row.completion.active:
                by_params[row.request.sampling].append(index)
        for sampling, indices in by_params.items():
            group_logits = logits if len(indices) == len(logits) else logits[self._tensor(indices)]
            self._sample_group([self._rows[index] for index in indices], group_logits, sampling)

    def _sample_group(self, rows: Sequence[_Row], logits: Tensor, sampling: SamplingParams) -> None:
        logprobs = sampling.distribution(logits, ((row.request.prompt, row.completion.ids) for row in rows))
        probabilities = logprobs.exp()
        if sampling.temperature:
            noise = np.stack([row.noise(logits.shape[1]) for row in rows])
            tokens = draw(probabilities, to_device(noise, logits.device))
        else:
            tokens = logprobs.argmax(-1)
        chosen, entropies = logprobs.gather(1, tokens[:, None])[:, 0], -probabilities.mul_(logprobs).nansum(-1)
        for index, (token, logprob, entropy) in enumerate(torch.stack([tokens.float(), chosen, entropies], 1).tolist()):
            request, completion = rows[index].request, rows[index].completion
            completion.ids.append(int(token))
            completion.logprobs.append(logprob)
            completion.entropies.append(entropy)
            if request.top_logprobs is not None:
                completion.token_logprobs.append(
                    _token_logprobs(logits[index], completion.ids[-1], request.top_logprobs)
                )
            completion.finished = completion.ids[-1] in self._stop_ids
            completion.active = not completion.finished and len(completion.ids) < request.max_tokens

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return to_device(np.array(values, np.int64), self._model.device)


def _token_logprobs(logits: Tensor, token: int, top_logprobs: int) -> TokenLogprobs:
    logprobs = logits.log_softmax(-1)
    values, tokens = logprobs.topk(min(top_logprobs, len(logprobs)))
    return TokenLogprobs(token, float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))


def generate(model: LanguageModel, requests: Sequence[Request], stop_ids: Collection[int]) -> list[Completion]:
    """Generate one completion per request, in a single batch."""
    if not requests:
        return []
    batch = DecodeBatch(model, requests, stop_ids)
    while batch.active:
        batch.step()
    return batch.completions
