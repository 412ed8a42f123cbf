"""Memorisation of the training corpus, and contamination: its n-gram overlap with the evaluation data."""

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from pipeline.config.evaluation_tasks import EVALUATIONS, GENERATIVE
from pipeline.config.sources import RowOptions
from pipeline.core import activity
from pipeline.core.errors import UsageError
from pipeline.core.rng import seed_of
from pipeline.data.layouts import read_rows
from pipeline.data.rows import Choices, Document, Prompt, Question
from pipeline.data.sampler import ShuffledSampler
from pipeline.data.sequences import TokenSequence
from pipeline.data.shard_files import TRAIN
from pipeline.data.shards import Shards
from pipeline.data.stats import DataStats
from pipeline.evaluation.context import EvalContext
from pipeline.evaluation.likelihood import is_greedy
from pipeline.evaluation.metrics import rate
from pipeline.models.vocabulary import corpus_for
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Metrics

_DEFAULT_PASSAGES = 512
_PASSAGE_TOKENS = 64
_NGRAM_TOKENS = 13
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BLOOM_BITS = 26


def evaluate_memorisation(context: EvalContext) -> Metrics:
    """Measure how often greedy decoding reproduces a passage's second half from its first (Carlini et al., 2022)."""
    length = min(_PASSAGE_TOKENS, context.eval_model.window)
    passages = _passages(context, length, context["limit"] or _DEFAULT_PASSAGES)
    if not passages:
        raise UsageError(f"The corpus has no passage of {length} tokens, so memorisation cannot be measured.")
    sequences = [TokenSequence.for_lm(ids, prompt_length=length // 2) for ids in passages]
    return rate("rate", [is_greedy(prediction) for prediction in context.eval_model.predict(sequences)])


def _passages(context: EvalContext, length: int, count: int) -> list[np.ndarray]:
    """Sample passages uniformly from the corpus. Every rank gets the same ones."""
    shards = _shards(context, length - 1)
    if shards:
        sampler = ShuffledSampler(shards.sizes, 0)
        positions = np.linspace(0, sampler.epoch, min(count, sampler.epoch), endpoint=False, dtype=np.int64)
        return [shards.read(*sampler[int(position)]) for position in positions]
    # Text files can only be streamed. So each passage gets a random key, and those with the smallest keys are kept.
    passages = (
        (seed_of(("passages", index, start)), ids[start : start + length].tolist())
        for index, ids in _documents(context)
        for start in range(0, len(ids) - length + 1, length)
    )
    per_rank = context.eval_model.pg.all_gather(heapq.nsmallest(count, passages))
    return [np.array(ids) for _, ids in islice(heapq.merge(*per_rank), count)]


def evaluate_overlap(context: EvalContext) -> Metrics:
    """Measure, for each evaluation set, the fraction of its token 13-grams that also occur in the corpus."""
    chat = context.eval_model.spec.chat

    def hashes_of(row: Any) -> np.ndarray:
        return np.concatenate([ngram_hashes(np.array(chat.text(text))) for text in _texts(row)])

    hashes_by_set = {}
    for name, files in context.sets.items():
        options = RowOptions(has_environment=name in GENERATIVE and "has_environment" in context.evaluation.options)
        hashes_by_set[name] = list(map(hashes_of, read_rows(files, EVALUATIONS[name].layout, DataStats(), options)))
    eval_hashes = np.unique(np.concatenate([hashes for rows in hashes_by_set.values() for hashes in rows]))
    in_corpus = _find_in_corpus(eval_hashes, context)

    metrics: Metrics = {}
    for name, rows in hashes_by_set.items():
        matches = [in_corpus[np.searchsorted(eval_hashes, hashes)].sum() for hashes in rows]
        metrics |= rate(name, matches, [len(hashes) for hashes in rows])
    return metrics


def _find_in_corpus(eval_hashes: np.ndarray, context: EvalContext) -> np.ndarray:
    """Return a mask of the sorted `eval_hashes` that occur in the corpus. Each rank scans a part of it."""
    # A one-hash Bloom filter rejects nearly all of the corpus's n-grams before the slower binary search.
    shift = np.uint64(64 - _BLOOM_BITS)
    bloom = np.zeros(2**_BLOOM_BITS, bool)
    bloom[eval_hashes >> shift] = True

    pg = context.eval_model.pg
    shards = _shards(context, 1)
    blocks = shards.blocks(pg.shard, overlap=_NGRAM_TOKENS - 1) if shards else (ids for _, ids in _documents(context))
    seen = np.zeros(len(eval_hashes), bool)
    for block in blocks:
        activity.tick()
        hashes = ngram_hashes(block)
        candidates = hashes[bloom[hashes >> shift]]
        indices = np.searchsorted(eval_hashes, candidates).clip(max=len(eval_hashes) - 1)
        seen[indices[eval_hashes[indices] == candidates]] = True
    return np.any(pg.all_gather(seen), axis=0)


def ngram_hashes(ids: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each token n-gram."""
    ids = ids.astype(np.uint64)
    count = max(0, len(ids) - _NGRAM_TOKENS + 1)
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
        case Prompt() | Question() if not row.prompt[-1]["content"]:  # An environment makes the task from the columns.
            return ["", *(value for value in row.columns.values() if isinstance(value, str))]
    return [turn["content"] for turn in row.turns]


def _shards(context: EvalContext, length: int) -> Shards | None:
    """The corpus as token shards, or None if it is text files."""
    corpus = context.inputs.get("corpus")
    if not isinstance(corpus, Stored):
        return None
    return Shards(corpus_for(context.eval_model.spec, corpus), TRAIN, length)


def _documents(context: EvalContext) -> Iterator[tuple[int, np.ndarray]]:
    """Yield this rank's shard of the text files' documents, each as its index and its token ids."""
    pg = context.eval_model.pg
    chat = context.eval_model.spec.chat
    rows = enumerate(read_rows(context.files, "text", context.stats))
    for index, document in islice(rows, pg.rank, None, pg.size):
        yield index, np.array(chat.text(document.text))
