"""Memorisation of the training corpus, and contamination: its n-gram overlap with the evaluation data."""

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from pipeline.config.evaluation import EVALUATIONS
from pipeline.core import activity
from pipeline.core.errors import UsageError
from pipeline.core.rng import seed_of
from pipeline.data.layouts import read_rows
from pipeline.data.rows import Choices, Document
from pipeline.data.sampler import ShuffledSampler
from pipeline.data.sequences import TokenSequence
from pipeline.data.shard_files import TRAIN
from pipeline.data.shards import Shards
from pipeline.data.stats import DataStats
from pipeline.evaluation.context import EvalContext
from pipeline.evaluation.metrics import rate
from pipeline.models.spec import corpus_for
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Metrics

_PASSAGES, _PASSAGE_TOKENS = 512, 64
_NGRAM_TOKENS = 13
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FILTER_BITS = np.uint64(26)


def evaluate_memorisation(context: EvalContext) -> Metrics:
    """Measure how often greedy decoding reproduces a passage's second half from its first (Carlini et al., 2022)."""
    length = min(_PASSAGE_TOKENS, context.eval_model.window)
    if not (passages := _passages(context, length, context["limit"] or _PASSAGES)):
        raise UsageError(f"The corpus has no passage of {length} tokens, so memorisation cannot be measured.")
    predictions = context.eval_model.predictions(
        [[TokenSequence.for_lm(ids, prompt_length=length // 2)] for ids in passages]
    )
    return rate("rate", [bool(scores[:, 1].all()) for [scores] in predictions])


def _passages(context: EvalContext, length: int, count: int) -> list[np.ndarray]:
    """Sample passages uniformly from the corpus. Every rank gets the same ones."""
    if shards := _shards(context, length - 1):
        sampler = ShuffledSampler(shards.sizes, 0)
        positions = np.linspace(0, sampler.epoch, min(count, sampler.epoch), endpoint=False, dtype=np.int64)
        return [shards.read(*sampler[int(position)]) for position in positions]
    passages = (
        (seed_of(("passages", index, start)), ids[start : start + length].tolist())
        for index, ids in _documents(context)
        for start in range(0, len(ids) - length + 1, length)
    )
    per_rank = context.eval_model.pg.all_gather(heapq.nsmallest(count, passages))
    return [np.array(ids) for _, ids in islice(heapq.merge(*per_rank), count)]


def evaluate_overlap(context: EvalContext) -> Metrics:
    """Measure, for each evaluation set, the fraction of its token 13-grams that also occur in the corpus."""
    chat, sets = context.eval_model.spec.chat, {}
    for name, files in context.sets.items():
        rows = read_rows(files, EVALUATIONS[name].layout, DataStats())
        sets[name] = [np.concatenate([ngram_hashes(np.array(chat.text(text))) for text in _texts(row)]) for row in rows]
    eval_hashes = np.unique(np.concatenate([hashes for rows in sets.values() for hashes in rows]))
    # A one-hash Bloom filter rejects nearly all of the corpus's n-grams before the slower binary search.
    bloom, shift = np.zeros(2 ** int(_FILTER_BITS), bool), np.uint64(64) - _FILTER_BITS
    bloom[eval_hashes >> shift] = True

    seen = np.zeros(len(eval_hashes), bool)
    shards, pg = _shards(context, 1), context.eval_model.pg
    blocks = shards.blocks(pg.shard, overlap=_NGRAM_TOKENS - 1) if shards else (ids for _, ids in _documents(context))
    for hashes in map(ngram_hashes, blocks):
        activity.tick()
        hashes = hashes[bloom[hashes >> shift]]
        indices = np.searchsorted(eval_hashes, hashes).clip(max=len(eval_hashes) - 1)
        seen[indices[eval_hashes[indices] == hashes]] = True
    seen = np.any(pg.all_gather(seen), axis=0)

    metrics: Metrics = {}
    for name, ngrams in sets.items():
        matches = [seen[np.searchsorted(eval_hashes, row_hashes)].sum() for row_hashes in ngrams]
        metrics |= rate(name, matches, list(map(len, ngrams)))
    return metrics


def ngram_hashes(ids: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each token n-gram."""
    ids, count = ids.astype(np.uint64), max(0, len(ids) - _NGRAM_TOKENS + 1)
    hashes = np.zeros(count, np.uint64)
    for offset in range(_NGRAM_TOKENS):
        hashes += ids[offset : offset + count]
        hashes *= _HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _texts(row: Any) -> list[str]:
    match row:
        case Document():
            return [row.text]
        case Choices():
            return [row.query, *row.choices]
    return [turn["content"] for turn in row.turns]


def _shards(context: EvalContext, length: int) -> Shards | None:
    if not isinstance(corpus := context.inputs.get("corpus"), Stored):
        return None
    return Shards(corpus_for(context.eval_model.spec, corpus), TRAIN, length)


def _documents(context: EvalContext) -> Iterator[tuple[int, np.ndarray]]:
    """Yield this rank's shard of the text files' documents, each as its index and its token ids."""
    pg, chat = context.eval_model.pg, context.eval_model.spec.chat
    rows = enumerate(read_rows(context.files, "text", context.stats))
    for index, document in islice(rows, pg.rank, None, pg.size):
        yield index, np.array(chat.text(document.text))
