"""Runs the tokenize stage as parallel tasks. The tokenizer and each shard are committed, so it resumes by shard."""

import shutil
import time

from pipeline.data.shard_files import HELD_OUT, TRAIN
from pipeline.data.stats import DataStats
from pipeline.store.details import Details, Environment, SourceStats
from pipeline.store.folders import save_tokenizer
from pipeline.store.manifest import Manifest, Snapshot
from pipeline.store.work import ARTIFACT, part_slot
from pipeline.training.context import StageRun, TaskPool
from stages.tokenize.benchmarks import benchmark_files
from stages.tokenize.config import TokenizeConfig
from stages.tokenize.corpus import Corpus
from stages.tokenize.sharding import Sharder
from stages.tokenize.tokenizer import load_and_extend_tokenizer, sample_text, train_tokenizer

_VOCABULARY = "vocabulary"
_HELD_OUT_BYTES = 10**7


def tokenize(run: StageRun, pool: TaskPool) -> Snapshot:
    artifact = run.work.commit(ARTIFACT, _write_corpus(run, pool))
    run.work.remove_unused_parts(artifact)
    return artifact


def _write_corpus(run: StageRun, pool: TaskPool) -> Manifest:
    """Write the artifact's files, and return the manifest that will commit them."""
    config = run.stage.config
    assert isinstance(config, TokenizeConfig)
    work = run.work
    files = run.files
    run.progress.report(step=0, phase="encoding")
    test_sets = {**run.test_sets, **benchmark_files(run, pool)}  # First, as this may fail for want of a network.
    vocabulary = work.intact_part(_VOCABULARY)
    if not vocabulary:
        [(_, manifest)] = pool.map(_make_vocabulary, [(config, run)], 1)
        vocabulary = work.commit(part_slot(_VOCABULARY), manifest)

    size = max(1, sum(file.size for file in files))
    shard_bytes = config.shard_bytes or min(max(size // 256, 2 * 10**6), 256 * 10**6)
    held_out = min(0.01, _HELD_OUT_BYTES / size) if config.held_out is None else config.held_out
    # The shards are made from the committed tokenizer, so their tasks have no folder to watch.
    sharder = Sharder(
        run.store.work(work.fingerprint),
        vocabulary,
        shard_bytes,
        held_out,
        run.progress.run.stop_requested,
        config.filter_chains(run.sources),
        test_sets,
        config.deduplicate == "near",
    )
    started = time.perf_counter()
    sources = Corpus(sharder, config, run, pool).build()
    stats = DataStats()
    for source in sources:
        stats.add(source.stats)
    stats.check(config.max_bad_rows)
    for source in sources:
        tokens = f"`{source.name}` has {source.total('tokens'):,} tokens: " if len(sources) > 1 else ""
        run.progress.notify(f"{tokens}{source.stats}")

    shards = [shard for source in sources for shard in source.shards]
    counts = {key: sum(source.total(key) for source in sources) for key in ("bytes", "tokens", "held_out_tokens")}
    metrics = {"documents": float(stats.kept), **{key: float(counts[key]) for key in ("tokens", "held_out_tokens")}}
    metrics["bytes_per_token"] = counts["bytes"] / (counts["tokens"] + counts["held_out_tokens"])
    metrics["megabytes_per_second"] = counts["bytes"] / 1e6 / (time.perf_counter() - started)
    with work.staging() as staging:
        for name in vocabulary.manifest.files:
            (staging.folder / name).parent.mkdir(exist_ok=True)
            shutil.copy(vocabulary.path(name), staging.folder / name)
        artifact_files = staging.seal()
    artifact_files |= {
        name: file
        for shard in shards
        for name, file in shard.manifest.files.items()
        if name.endswith((TRAIN, HELD_OUT))
    }
    details = vocabulary.manifest.details.model_copy()
    details.account = stats.stored()
    details.settings = config.resolved_settings()
    details.environment = Environment.current()
    details.weights = run.stage.weights()
    details.sources = [
        SourceStats(
            name=source.name,
            tokens=source.total("tokens"),
            held_out_tokens=source.total("held_out_tokens"),
            **source.stats.stored().model_dump(),
        )
        for source in sources
    ]
    return Manifest(
        origin=run.origin,
        product="tokens",
        prefix=staging.prefix,
        files=artifact_files,
        step=len(shards),
        metrics=metrics,
        details=details,
    )


def _make_vocabulary(config: TokenizeConfig, run: StageRun) -> Manifest:
    """Train or load the tokenizer, and stage it as a part."""
    if config.tokenizer:
        tokenizer = load_and_extend_tokenizer(run.inputs["tokenizer"].folder(weights=False))
    else:
        # The rule sets are too slow for one task to apply to the whole sample.
        filters = [chain.without_rule_sets() for chain in config.filter_chains(run.sources)]
        tokenizer = train_tokenizer(sample_text(run.files, config.sample_bytes, filters), config.vocab_size)
    details = Details(vocab_size=max(tokenizer.get_vocab().values()) + 1, eos_id=tokenizer.eos_token_id)
    with run.work.staging() as staging:
        save_tokenizer(tokenizer, staging.folder)
        files = staging.seal()
    return Manifest(origin=run.origin, product="tokens", prefix=staging.prefix, files=files, details=details)
