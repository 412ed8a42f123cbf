"""The forms that earlier releases stored, read into today's. Nothing writes these forms.

There have been two such releases:

- 0.1.0 (commit 7cd4ac9) had every kind of stage at revision 1.
- Commit dfcd5c4 had `pretrain` at revision 2, and the other built-in trainers at revision 3.

Their stores are frozen under `tests/pipeline/store`. `stages.upgrades` recognises what they made wrongly.
"""

import json
import math
from contextlib import suppress
from typing import Any

from pipeline.core.errors import Damaged
from pipeline.io.paths import create
from pipeline.store.details import FIRST_STEPS, LATEST_STEPS, StoredHistory, StoredStats
from pipeline.store.manifest import BEST_STEP, HISTORY, Manifest, Origin, Snapshot
from pipeline.store.names import VersionIndex
from pipeline.store.store import Store
from pipeline.store.trunks import index_trunk
from pipeline.store.work import WorkDir, checkpoint_slot

MIXTURE_FILE = "mixture.json"

# The settings that revision 1 had no key for, with the values that give its behaviour.
_RL_SETTINGS = {"hold_length": False, "unfinished": "penalty", "importance_cap": 0.0, "embedding_lr_factor": 1.0}
_REVISION_1_SETTINGS: dict[str, dict[str, Any]] = {
    "pretrain": {"initialisation": "transformers", "muon": "plain", "beta2": 0.95, "embedding_lr_factor": 1.0},
    "sft": {"embedding_lr_factor": 1.0},
    "reward": {"keep_disputed_pairs": True, "use_scores": False, "embedding_lr_factor": 1.0},
    "dpo": {"keep_disputed_pairs": True},
    "ppo": _RL_SETTINGS | {"critic_warmup": 0},
    "grpo": _RL_SETTINGS | {"unfinished_penalty": 0.0},
}
# Its default learning rates: the rate at 2.6M parameters, and the exponent by which that fell with size.
_REVISION_1_LR_RULES = {"sft": (1e-3, 0.65), "dpo": (2e-4, 0.7)}


def stored_settings(manifest: Manifest) -> dict[str, Any]:
    """Return the settings that an artifact or a checkpoint was made with.

    Both releases stored null for a setting that a rule chose. This fills in those whose rule has changed since. The
    others stay null, and today's rule chooses the same value again.
    """
    kind = manifest.origin.kind
    revision = manifest.origin.revision
    settings = dict(manifest.details.settings)
    if revision == 1:
        settings = _REVISION_1_SETTINGS.get(kind, {}) | settings
        if kind in _REVISION_1_LR_RULES and settings["lr"] is None:
            assert manifest.details.parameters
            settings["lr"] = _revision_1_lr(kind, manifest.details.parameters, bool(settings.get("lora")))
    if kind == "pretrain" and revision <= 2 and "from" not in manifest.origin.inputs:
        settings["model"] = _with_heads_of_64(settings["model"])
    return settings


def unrecorded_warmups(manifest: Manifest) -> dict[str, int]:
    """Return the warmups that an earlier release chose by a stage's length, and did not store."""
    settings = stored_settings(manifest)
    stats = manifest.details.account
    if not stats:
        return {}
    steps = settings["steps"] or math.ceil((settings["epochs"] or 1) * stats.kept / settings["batch_size"])
    kind = manifest.origin.kind
    limits = {"warmup_steps": 20 if kind in ("ppo", "grpo") else 100}
    if kind == "ppo":
        limits["critic_warmup"] = 20
    return {key: min(steps // 20, limit) for key, limit in limits.items() if settings.get(key) is None}


def _revision_1_lr(kind: str, parameters: int, has_lora: bool) -> float:
    tuned_lr, falloff = _REVISION_1_LR_RULES[kind]
    scale = min(1.0, 2.6e6 / parameters) ** falloff
    return tuned_lr * (min(10 * scale, 3) if has_lora else scale)


def _with_heads_of_64(model: dict[str, Any]) -> dict[str, Any]:
    """A new model's heads were 64 wide, however wide the model was."""
    config = model.get("config") or {}
    has_full_config = isinstance(config, str) or "model_type" in config
    if model["heads"] or has_full_config:
        return model
    width = model["width"] or 64 * (model["layers"] or 6)
    return model | {"heads": max(1, width // 64)}


def origin_at_revision(origin: Origin, revision: int, seed: int, weights: list[float] | None) -> Origin:
    """Return a stage's origin in the form that it had at a revision, given the recipe's seed and the sources' weights.

    Revision 1 of `tokenize` fingerprinted both of those, though its tokens depend on neither.
    """
    changes: dict[str, Any] = {"revision": revision}
    if origin.kind == "tokenize" and revision == 1:
        changes["seed"] = seed
        if weights:
            changes["settings"] = origin.settings | {"weights": weights}
    return origin.model_copy(update=changes)


def corpus_source_names(corpus: Manifest) -> list[str]:
    """Return the names of a corpus's sources. 0.1.0 recorded none, so those are numbered by their shards' names."""
    if corpus.details.sources:
        return [source.name for source in corpus.details.sources]
    last = max(int(name.partition("-")[0]) for name in corpus.files if name.endswith(".train.bin"))
    return [str(source + 1) for source in range(last + 1)]


def weights_in_corpus(corpus: Snapshot) -> list[float] | None:
    """Return the sources' weights if they are among the corpus's files, where 0.1.0 put them."""
    if MIXTURE_FILE not in corpus.manifest.files:
        return None
    return json.loads(corpus.path(MIXTURE_FILE).read_bytes())


def predates_conversion(manifest: Manifest) -> bool:
    """Whether a model was saved without transformers' conversion: under its in-memory names, and with no buffers."""
    return not manifest.details.whole_model


def is_from_first_reader(stats: StoredStats) -> bool:
    """Whether these data stats are from the reader of either release, which recorded no revision."""
    return stats.revision is None


def stored_history(checkpoint: Snapshot) -> StoredHistory:
    """Return the end of a checkpoint's history. Earlier releases put all of it in each one, as `metrics.jsonl`."""
    if checkpoint.manifest.details.history:
        return checkpoint.manifest.details.history
    lines = checkpoint.path(HISTORY).read_text().splitlines()
    history = StoredHistory(first=lines[:FIRST_STEPS], latest=lines[-LATEST_STEPS:])
    for line in lines:
        metrics = json.loads(line)
        history.steps = metrics["step"]
        if metrics.get(BEST_STEP) == metrics["step"]:
            history.best = line
    return history


def hold_if_branch_point(checkpoint: Snapshot, store: Store) -> None:
    """Earlier releases left no hold on a checkpoint that they tagged or started from, so search their records."""
    step = checkpoint.manifest.step
    work = WorkDir.of(checkpoint)
    if checkpoint.manifest.details.history or checkpoint.manifest.trunk or not step or step in work.held_steps():
        return
    if (checkpoint.fingerprint, checkpoint_slot(step)) in store.branch_points():
        work.hold(step, "earlier-release")


def unindexed_work(versions: VersionIndex, store: Store) -> list[str]:
    """Earlier releases kept no `StageIndex`. Return the fingerprints that a stage's may lack."""
    records = [versions.version_if_intact(number) for number in versions.unindexed_numbers()]
    fingerprints = [version.fingerprint for version in records if version]
    if versions.entries.complete_through() is None:
        name = versions.bare_name
        fingerprints += [tagged.fingerprint for tagged in versions.checkpoint_tags().values()]
        fingerprints += filter(None, (run.stage(name.stage).fingerprint for run in store.runs(name.name)))
    return list(dict.fromkeys(fingerprints))


def index_earlier_work(versions: VersionIndex, store: Store) -> None:
    """Bring a stage's index up to date. Its runs are read once, and after that only the versions that are new."""
    entries = versions.entries
    numbers = versions.unindexed_numbers()
    if not numbers and entries.complete_through() is not None:
        return
    for number in numbers:
        version = versions.version_if_intact(number)
        if version:
            entries.add_version(version.fingerprint, number)
    for fingerprint in unindexed_work(versions, store):
        snapshot = store.work(fingerprint).furthest_intact()
        if snapshot:
            entries.add_work(fingerprint, snapshot.manifest.origin)
    entries.mark_complete_through(max(numbers, default=0))


def index_earlier_trunks(store: Store) -> None:
    """Earlier releases kept no index of shareable checkpoints. Each store is searched for theirs once."""
    done = store.root / "trunks" / "indexed"
    if done.exists():
        return
    for work in store.work_dirs():
        for step in work.checkpoint_steps():
            with suppress(Damaged):
                checkpoint = work.open(checkpoint_slot(step))
                if checkpoint and checkpoint.manifest.trunk:
                    index_trunk(store.root, work.fingerprint, checkpoint.manifest)
    create(done, b"")
