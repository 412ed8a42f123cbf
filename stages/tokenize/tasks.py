"""The stage as parallel tasks. The tokenizer and each shard are committed as they are made, so it resumes by shard."""

import math
import shutil
import time
from collections import Counter
from collections.abc import Sequence

from pipeline.data.account import Account
from pipeline.data.files import DataFile
from pipeline.provenance import environment
from pipeline.runner.job import Assignment
from pipeline.runner.tasks import Pool
from pipeline.store.manifest import Manifest, Snapshot
from pipeline.store.work import part_slot
from stages.tokenize.settings import TokenizeSettings
from stages.tokenize.sharding import Sharder, bundles, whole_part
from stages.tokenize.vocabulary import adopt_tokenizer, sample, train_tokenizer

_VOCABULARY = "vocabulary"
_HELD_OUT_BYTES = 10**7
# Each stripe reads its whole bundle, and reading is only so many times faster than encoding.
_MAX_STRIPES = 16


def tokenize(settings: TokenizeSettings, assignment: Assignment, pool: Pool) -> Manifest:
    work, files = assignment.work, assignment.files
    assignment.report(step=0)
    if not (vocabulary := whole_part(work, _VOCABULARY)):
        [(_, vocabulary)] = pool.map(_make_vocabulary, [(settings, assignment)], 1)

    size = max(1, sum(file.size for file in files))
    shard_bytes = settings.shard_bytes or min(max(size // 256, 2 * 10**6), 256 * 10**6)
    held_out = min(0.01, _HELD_OUT_BYTES / size) if settings.held_out is None else settings.held_out
    sharder = Sharder(work, vocabulary, shard_bytes, held_out, assignment.run.asked_to_stop)
    began, tasks = time.perf_counter(), settings.tasks or pool.size
    shards, account = _shard(sharder, list(bundles(files, 4 * shard_bytes)), pool, tasks, assignment)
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


def _make_vocabulary(settings: TokenizeSettings, assignment: Assignment) -> Snapshot:
    if settings.tokenizer:
        tokenizer = adopt_tokenizer(assignment.inputs["tokenizer"].folder(weights=False))
    else:
        tokenizer = train_tokenizer(sample(assignment.files, settings.sample_bytes), settings.vocab_size)
    details = {"vocab_size": max(tokenizer.get_vocab().values()) + 1, "eos_id": tokenizer.eos_token_id}
    with assignment.work.draft() as draft:
        tokenizer.save_pretrained(draft.folder)
        files = draft.seal()
    manifest = Manifest(origin=assignment.origin, product="tokens", prefix=draft.prefix, files=files, details=details)
    return assignment.work.commit(part_slot(_VOCABULARY), manifest)


def _shard(
    sharder: Sharder, bundled: Sequence[list[DataFile]], pool: Pool, tasks: int, assignment: Assignment
) -> tuple[list[Snapshot], Account]:
    stripes = min(math.ceil(tasks / len(bundled)), _MAX_STRIPES)
    jobs = [(number, bundle, stripe, stripes) for number, bundle in enumerate(bundled) for stripe in range(stripes)]
    results, account = {}, Account()
    for index, result in pool.map(sharder.run, jobs, tasks):
        results[index] = result
        assignment.report(step=len(results), steps=len(jobs))
    for first_stripe in range(0, len(jobs), stripes):
        account.add(results[first_stripe][1])
    return [shard for shards, _ in results.values() for shard in shards], account
