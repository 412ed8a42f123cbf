"""What a model has learnt by heart from its corpus, and how much of the evaluations' data that corpus holds."""

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from pipeline.config.evaluation import EVALUATIONS
from pipeline.core.errors import UsageError
from pipeline.core.rng import seed_of
from pipeline.data.layouts import read_rows
from pipeline.data.rows import Choices, Document, Question, Ranking
from pipeline.data.sampler import ShuffledSampler
from pipeline.data.sequences import TokenSequence
from pipeline.data.shards import TRAIN, Shards
from pipeline.data.sources import files_of
from pipeline.data.stats import DataStats
from pipeline.evaluation.context import EvalContext
from pipeline.evaluation.metrics import rate
from pipeline.models.spec import corpus_for
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Metrics

_PASSAGES, _PASSAGE_TOKENS = 512, 64
_RUN_TOKENS = 13
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SIEVE_BITS = np.uint64(26)


def evaluate_memorisation(context: EvalContext) -> Metrics:
    """The share of passages whose first half makes greedy decoding give the second (Carlini et al., 2022)."""
    length = min(_PASSAGE_TOKENS, context.eval_model.window)
    if not (passages := _passages(context, length, context["limit"] or _PASSAGES)):
        raise UsageError(f"The corpus has no passage of {length} tokens, so memorisation cannot be measured.")
    predictions = context.eval_model.predictions(
        [[TokenSequence.for_lm(ids, prompt_length=length // 2)] for ids in passages]
    )
    return rate("rate", [bool(each[:, 1].all()) for [each] in predictions])


def _passages(context: EvalContext, length: int, count: int) -> list[np.ndarray]:
    """A fair sample, the same on every rank."""
    if shards := _shards(context, length - 1):
        order = ShuffledSampler(shards.sizes, 0)
        spaced = np.linspace(0, order.epoch, min(count, order.epoch), endpoint=False, dtype=np.int64)
        return [shards.read(*order[int(position)]) for position in spaced]
    passages = (
        (seed_of(("passages", number, start)), ids[start : start + length].tolist())
        for number, ids in _documents(context)
        for start in range(0, len(ids) - length + 1, length)
    )
    shares = context.eval_model.pg.all_gather(heapq.nsmallest(count, passages))
    return [np.array(ids) for _, ids in islice(heapq.merge(*shares), count)]


def evaluate_overlap(context: EvalContext) -> Metrics:
    """For each set, the share of its runs of 13 tokens that the corpus has too."""
    chat, sets = context.eval_model.spec.chat, {}
    for name, data in context.evaluation.sets.items():
        rows = read_rows(files_of(data), EVALUATIONS[name].layout, DataStats())
        sets[name] = [np.concatenate([run_hashes(np.array(chat.text(text))) for text in _texts(row)]) for row in rows]
    wanted = np.unique(np.concatenate([hashes for rows in sets.values() for hashes in rows]))
    # Nearly every run of the corpus is turned away by one look at this, which spares it the search.
    sieve, shift = np.zeros(2 ** int(_SIEVE_BITS), bool), np.uint64(64) - _SIEVE_BITS
    sieve[wanted >> shift] = True

    seen = np.zeros(len(wanted), bool)
    shards, pg = _shards(context, 1), context.eval_model.pg
    blocks = shards.blocks(pg.shard, overlap=_RUN_TOKENS - 1) if shards else (ids for _, ids in _documents(context))
    for hashes in map(run_hashes, blocks):
        hashes = hashes[sieve[hashes >> shift]]
        places = np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)
        seen[places[wanted[places] == hashes]] = True
    seen = np.any(pg.all_gather(seen), axis=0)

    metrics: Metrics = {}
    for name, runs in sets.items():
        metrics |= rate(name, [seen[np.searchsorted(wanted, each)].sum() for each in runs], list(map(len, runs)))
    return metrics


def run_hashes(ids: np.ndarray) -> np.ndarray:
    """64 bits for each run of tokens."""
    ids, count = ids.astype(np.uint64), max(0, len(ids) - _RUN_TOKENS + 1)
    hashes = np.zeros(count, np.uint64)
    for offset in range(_RUN_TOKENS):
        hashes += ids[offset : offset + count]
        hashes *= _MULTIPLIER
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _texts(row: Any) -> list[str]:
    match row:
        case Document():
            return [row.text]
        case Choices():
            return [row.query, *row.choices]
    more = row.responses if isinstance(row, Ranking) else [row.answer] if isinstance(row, Question) else []
    return [*(turn["content"] for turn in row.prompt), *more]


def _shards(context: EvalContext, length: int) -> Shards | None:
    if not isinstance(corpus := context.inputs.get("corpus"), Stored):
        return None
    return Shards(corpus_for(context.eval_model.spec, corpus), TRAIN, length)


def _documents(context: EvalContext) -> Iterator[tuple[int, np.ndarray]]:
    """This rank's share of the text files' documents, each with its number."""
    pg, chat = context.eval_model.pg, context.eval_model.spec.chat
    rows = enumerate(read_rows(files_of(context.evaluation.data), "text", context.stats))
    for number, document in islice(rows, pg.rank, None, pg.size):
        yield number, np.array(chat.text(document.text))
