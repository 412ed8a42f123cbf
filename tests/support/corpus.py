"""Tokenizing in this process, and reading the shards back as text."""

import json

import numpy as np
from transformers import AutoTokenizer

from jobs.run.scheduling import run_task_stage
from pipeline.data.shards import token_dtype
from pipeline.store.details import StoredStats
from tests.support.small import InlinePool, begin_job, small_recipe, snapshot, write_rows


def documents(store, split):
    corpus = snapshot(store, "tokenize")
    tokenizer, dtype = AutoTokenizer.from_pretrained(corpus.folder), token_dtype(corpus.manifest.details.vocab_size)
    ids = np.concatenate(
        [np.fromfile(corpus.path(n), dtype) for n in sorted(corpus.manifest.files) if n.endswith(split)]
    )
    ends = np.flatnonzero(ids == tokenizer.eos_token_id)
    return [tokenizer.decode(each[:-1].tolist()) for each in np.split(ids, ends + 1)[:-1]]


def tokenize(data, store, *overrides, pool=None):
    job = begin_job(small_recipe(data, *overrides).until("tokenize"), store)
    try:
        run_task_stage(job, job.recipe.stages["tokenize"], pool or InlinePool())
    finally:
        job.run.write_heartbeat("stopped")


def as_an_earlier_baton_left_it(store, stage, **account):
    artifact = snapshot(store, stage)
    details = artifact.manifest.details
    details.account = StoredStats(**details.account.model_dump(exclude={"revision"}) | account)
    artifact.manifest.replace(artifact.location)


def sources(tmp_path, **texts):
    return [
        str(write_rows(tmp_path / f"{name}.jsonl", [{"text": text} for text in each])) for name, each in texts.items()
    ]


def settings(**keys):
    return f"stages.tokenize={json.dumps({'vocab_size': 300, 'shard_bytes': 400, 'held_out': 0} | keys)}"
