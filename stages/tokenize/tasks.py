"""The stage as Ray tasks. The tokenizer and each shard are committed as they are made, so it resumes by shard."""

import math
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import ray

from pipeline.data.account import Account
from pipeline.data.files import DataFile
from pipeline.errors import BatonError, explained
from pipeline.provenance import environment
from pipeline.runner.job import POLL_SECONDS, Assignment
from pipeline.store.manifest import Manifest, Snapshot
from pipeline.store.work import part_slot
from stages.tokenize.settings import TokenizeSettings
from stages.tokenize.sharding import Sharder, bundles, whole_part
from stages.tokenize.vocabulary import adopt_tokenizer, sample, train_tokenizer

_VOCABULARY = "vocabulary"
_HELD_OUT_BYTES = 10**7
# Each stripe reads its whole bundle, and reading is only so many times faster than encoding.
_MAX_STRIPES = 16


def tokenize(settings: TokenizeSettings, assignment: Assignment) -> Manifest:
    work, files = assignment.work, assignment.files
    assignment.report(step=0)
    vocabulary = whole_part(work, _VOCABULARY) or _get(_make_vocabulary.remote(settings, assignment))

    size = max(1, sum(file.size for file in files))
    shard_bytes = settings.shard_bytes or min(max(size // 256, 2 * 10**6), 256 * 10**6)
    held_out = min(0.01, _HELD_OUT_BYTES / size) if settings.held_out is None else settings.held_out
    sharder = Sharder(work, vocabulary, shard_bytes, held_out, assignment.run.asked_to_stop)
    began, account = time.perf_counter(), Account()
    tasks = settings.tasks or int(ray.cluster_resources()["CPU"])
    shards = _shard(sharder, list(bundles(files, 4 * shard_bytes)), tasks, account, assignment)
    account.check(settings.max_bad_rows)
    assignment.notify(str(account))

    counts = sum((Counter(shard.manifest.details) for shard in shards), Counter())
    metrics = {key: float(counts[key]) for key in ("documents", "tokens", "held_out_tokens")}
    metrics["bytes_per_token"] = counts["bytes"] / (counts["tokens"] + counts["held_out_tokens"])
    metrics["megabytes_per_second"] = counts["bytes"] / 1e6 / (time.perf_counter() - began)
    with work.draft() as draft:
        shutil.copytree(vocabulary.folder, draft.folder, dirs_exist_ok=True)
        own = draft.seal()
    details = {"account": account.as_json(), "settings": settings.in_full(), "environment": environment()}
    return Manifest(
        origin=assignment.origin,
        product="tokens",
        prefix=draft.prefix,
        files=own | dict(sorted(file for shard in shards for file in shard.manifest.files.items())),
        step=len(shards),
        metrics=metrics,
        details=vocabulary.manifest.details | details,
    )


@ray.remote
def _make_vocabulary(settings: TokenizeSettings, assignment: Assignment) -> Snapshot:
    if settings.tokenizer:
        tokenizer = adopt_tokenizer(assignment.inputs["tokenizer"].folder(weights=False))
    else:
        tokenizer = train_tokenizer(sample(assignment.files, settings.sample_bytes), settings.vocab_size)
    details = {"vocab_size": max(tokenizer.get_vocab().values()) + 1, "eos_id": tokenizer.eos_token_id}
    with explained(), assignment.work.draft() as draft:
        tokenizer.save_pretrained(draft.folder)
        files = draft.seal()
    manifest = Manifest(origin=assignment.origin, product="tokens", prefix=draft.prefix, files=files, details=details)
    return assignment.work.commit(part_slot(_VOCABULARY), manifest)


@ray.remote
def _make_shards(sharder: Sharder, *stripe: Any) -> tuple[list[Snapshot], Account]:
    with explained():
        return sharder.run(*stripe)


def _shard(
    sharder: Sharder, bundled: Sequence[list[DataFile]], tasks: int, account: Account, assignment: Assignment
) -> list[Snapshot]:
    stripes = min(math.ceil(tasks / len(bundled)), _MAX_STRIPES)
    jobs = [(number, bundle, stripe, stripes) for number, bundle in enumerate(bundled) for stripe in range(stripes)]
    results: dict[int, tuple[list[Snapshot], Account]] = {}
    for index, result in _as_they_finish(ray.put(sharder), jobs, tasks):
        results[index] = result
        assignment.report(step=len(results), steps=len(jobs))
    for index in range(0, len(jobs), stripes):
        account.add(results[index][1])
    return [shard for shards, _ in results.values() for shard in shards]


def _as_they_finish(sharder: Any, jobs: Sequence[tuple[Any, ...]], at_once: int) -> Iterator[tuple[int, Any]]:
    waiting, running = list(enumerate(jobs))[::-1], {}
    while waiting or running:
        while waiting and len(running) < at_once:
            index, job = waiting.pop()
            running[_make_shards.remote(sharder, *job)] = index
        for done in ray.wait(list(running), timeout=POLL_SECONDS)[0]:
            yield running.pop(done), _get(done)


def _get(result: Any) -> Any:
    try:
        return ray.get(result)
    except ray.exceptions.RayTaskError as error:
        raise (error.cause if isinstance(error.cause, BatonError) else error) from None
