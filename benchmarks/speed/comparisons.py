"""The speed comparisons. In each, Baton and a peer do the same work on the same model, data and batch size."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import yaml

from benchmarks.speed.commands import BATON, baton, baton_json, digest_of_ids, peer, run
from pipeline.config.shapes import Dimensions
from pipeline.data.shard_files import HELD_OUT, TRAIN
from pipeline.data.shards import token_dtype
from pipeline.models.architecture import Architecture
from pipeline.store import Store
from pipeline.store.manifest import Snapshot
from pipeline.store.names import ArtifactRef

SMALL = {"layers": 4, "width": 192, "heads": 3, "context": 128}
LARGE = {"layers": 8, "width": 512, "heads": 8, "context": 512}
GPT2 = "openai-community/gpt2"
Settings = dict[str, Any]


@dataclass
class Comparison:
    """One workload, with functions that measure Baton and the peer on it."""

    work: str
    peer_name: str
    ours: dict[str, Callable[[], float]]  # One row of the table each.
    theirs: Callable[..., float]
    candidates: list[Settings] = field(default_factory=lambda: [{}])  # The peer's settings. The best is kept.
    less_is_better: bool = False
    flops_per_unit: float | None = None


@dataclass
class Fixtures:
    """The corpora and starting models that the comparisons need, built once and cached in `folder`."""

    shared: Path
    folder: Path
    gpu: bool

    @property
    def resources(self) -> Settings:
        return {"workers": 1 if self.gpu else 2, "zero": 2}

    @property
    def reviews(self) -> Path:
        return self.shared / "data/reviews"

    @cached_property
    def trained(self) -> dict[str, Any]:
        """The stages of the `reviews` recipe, up to its reward model."""
        recipe = self.shared / "recipes/reviews.yaml"
        command = ["run", recipe, f"resources.workers={self.resources['workers']}", "--until", "reward"]
        stages = baton_json(*command, "--store", self.folder / "store")["stages"]
        blocks = yaml.safe_load(recipe.read_text())["stages"]
        return {name: blocks[name] | stages.get(name, {}) for name in blocks}

    def corpus(self, name: str, **settings: Any) -> tuple[Path, Snapshot]:
        """Tokenize the reviews into a store of their own, and return the store and the corpus."""
        stage = {"data": str(self.reviews / "corpus"), **settings}
        baton({"stages": {"tokenize": stage}}, store := self.folder / name)
        return store, _tokenized(store)

    @contextmanager
    def scratch(self, like: Path | None = None) -> Iterator[Path]:
        with TemporaryDirectory(dir=self.folder) as folder:
            yield Path(shutil.copytree(like, folder, dirs_exist_ok=True) if like else folder)

    def stage(self, kind: str, like: Path | None = None, watch_memory: bool = False, **settings: Any) -> Settings:
        with self.scratch(like) as store:
            return baton({"resources": self.resources, "stages": {kind: settings}}, store, watch_memory)[kind]


def _tokenized(store: Path) -> Snapshot:
    return Store(store).open(ArtifactRef.parse("bench/tokenize"))[1]


def _shards(corpus: Snapshot, split: str) -> list[str]:
    return [str(corpus.path(name)) for name in sorted(corpus.manifest.files) if name.endswith(split)]


def _pretrainers(
    fixtures: Fixtures, store: Path, corpus: Snapshot, model: Settings, batch_size: int
) -> tuple[Any, Any]:
    vocab_size = corpus.manifest.details["vocab_size"]
    ours = partial(fixtures.stage, "pretrain", store, corpus="bench/tokenize", model=model, batch_size=batch_size)
    data = {"shards": _shards(corpus, TRAIN), "held_out": [], "dtype": token_dtype(vocab_size).str}
    return ours, partial(
        peer, "pretrain", config=Architecture(**model).hf_config(vocab_size), batch_size=batch_size, **data
    )


def _pretraining(fixtures: Fixtures, model: Settings, vocab_size: int, batch_size: int, steps: int) -> Comparison:
    """Compare pretraining throughput. Compiling is forced, since `auto` would not compile so short a run."""
    corpus = fixtures.corpus(f"corpus-{vocab_size}", vocab_size=vocab_size)
    ours, theirs = _pretrainers(fixtures, *corpus, model, batch_size)

    def rate(optimizer: str) -> float:
        return ours(steps=steps, decay=1, optimizer=optimizer, resources={"compile": True})["tokens_per_second"]

    parameters = Dimensions.of(Architecture(**model).hf_config(vocab_size)).parameters
    return Comparison(
        f"Pretraining tokens/s, {parameters / 1e6:.1f}M",
        "`Trainer`",
        {"AdamW": partial(rate, "adamw"), "Muon": partial(rate, "muon")},
        lambda: theirs(max_steps=steps * 2 // 3, torch_compile=True)["tokens_per_second"],
        flops_per_unit=6 * parameters + 6 * model["layers"] * model["width"] * model["context"],
    )


def pretrain_small(fixtures: Fixtures) -> Comparison:
    return _pretraining(fixtures, SMALL, vocab_size=4096, batch_size=32, steps=60)


def pretrain_large(fixtures: Fixtures) -> Comparison:
    return _pretraining(fixtures, LARGE, vocab_size=16384, batch_size=8, steps=9)


def time_to_loss(fixtures: Fixtures) -> Comparison:
    """Baton runs the fewest steps, in multiples of 20, that reach the peer's loss. Whole stages are timed."""
    store, corpus = fixtures.corpus("corpus-4096", vocab_size=4096)
    ours, theirs = _pretrainers(fixtures, store, corpus, SMALL, 32)
    tuned = {"learning_rate": 4e-3, "adam_beta2": 0.95, "weight_decay": 0.1, "warmup_steps": 20}
    decay = {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": {"num_decay_steps": 200}}
    goal, fewest = 0.0, 100

    def peer_seconds() -> float:
        nonlocal goal
        result = theirs(max_steps=500, torch_compile=True, held_out=_shards(corpus, HELD_OUT), **tuned, **decay)
        goal = result["held_out_loss"]
        return result["seconds"]

    def baton_seconds() -> float:
        nonlocal fewest
        fewest, result = next((n, r) for n in count(fewest, 20) if (r := ours(steps=n))["held_out_loss"] <= goal)
        print(f"  {fewest} steps reach {result['held_out_loss']:.3f}, where the peer's 500 reach {goal:.3f}")
        return result["seconds"]

    return Comparison(
        "Seconds to the peer's held-out loss", "`Trainer`", {"": baton_seconds}, peer_seconds, less_is_better=True
    )


_COMPILING = [{}, {"torch_compile": True}]
# Grouping by length spares the peer nearly all its padding.
_FINE_TUNING = [{"train_sampling_strategy": "group_by_length", **settings} for settings in _COMPILING]
_FINE_TUNING_STEPS = 60
_FINE_TUNING_UNITS = {"sft": "SFT examples", "reward": "Reward pairs", "dpo": "DPO pairs"}


def _fine_tuning(fixtures: Fixtures, kind: str, start: str, data: Path, batch_size: int, peer_name: str) -> Comparison:
    model, same = fixtures.trained[start]["path"], {"data": str(data), "batch_size": batch_size}
    return Comparison(
        f"{_FINE_TUNING_UNITS[kind]}/s",
        peer_name,
        {"": lambda: fixtures.stage(kind, steps=_FINE_TUNING_STEPS, **same, **{"from": model})["examples_per_second"]},
        lambda **best: peer(kind, model=model, max_steps=_FINE_TUNING_STEPS, **same, **best)["examples_per_second"],
        _FINE_TUNING[:1] if kind == "dpo" else _FINE_TUNING,  # Compiled, DPOTrainer recompiles for minutes on end.
    )


def sft(fixtures: Fixtures) -> Comparison:
    return _fine_tuning(fixtures, "sft", "pretrain", fixtures.reviews / "sft.jsonl", 32, "`SFTTrainer`")


def _pairs(fixtures: Fixtures) -> Path:
    """TRL takes only pairs, so both sides get each group's best and worst."""
    with (pairs := fixtures.folder / "pairs.jsonl").open("w") as file:
        for row in map(json.loads, (fixtures.reviews / "rankings.jsonl").read_text().splitlines()):
            (_, worst), *_, (_, best) = sorted(zip(row["scores"], row["responses"], strict=True))
            print(json.dumps({"prompt": row["prompt"], "chosen": best, "rejected": worst}), file=file)
    return pairs


def reward(fixtures: Fixtures) -> Comparison:
    return _fine_tuning(fixtures, "reward", "sft", _pairs(fixtures), 32, "`RewardTrainer`")


def dpo(fixtures: Fixtures) -> Comparison:
    return _fine_tuning(fixtures, "dpo", "sft", _pairs(fixtures), 32, "`DPOTrainer`")


def ppo(fixtures: Fixtures) -> Comparison:
    model, scorer, block = fixtures.trained["sft"]["path"], fixtures.trained["reward"]["path"], fixtures.trained["ppo"]
    same = {"data": str(fixtures.reviews / "prompts.jsonl"), "batch_size": block["batch_size"], "temperature": 1.0}
    ours = {"from": model, "reward": scorer, "ppo_epochs": 2, "mini_batches": 2, "steps": 10}
    theirs = {"model": model, "scorer": scorer, "num_ppo_epochs": 2, "num_mini_batches": 2, "steps": 4}
    ours["max_new_tokens"] = theirs["response_length"] = block["max_new_tokens"]
    old_trl = str(fixtures.folder / "trl-1.12")
    return Comparison(
        "PPO episodes/s",
        "TRL 1.12 `PPOTrainer`",
        {"": lambda: fixtures.stage("ppo", **same, **ours)["episodes_per_second"]},
        lambda **best: peer("ppo", path=old_trl, **same, **theirs, **best)["episodes_per_second"],
        [{"bf16_weights": False}, {"bf16_weights": True}],
    )


def grpo(fixtures: Fixtures) -> Comparison:
    """Both sides have a reference model, with the same KL coefficient."""
    model, scorer = fixtures.trained["sft"]["path"], fixtures.trained["reward"]["path"]
    same = {"data": str(fixtures.reviews / "prompts.jsonl"), "batch_size": 8}
    ours = {"from": model, "reward": scorer, "group_size": 8, "max_new_tokens": 48, "kl_coef": 0.04, "steps": 12}
    theirs = {"model": model, "scorer": scorer, "num_generations": 8, "max_completion_length": 48, "beta": 0.04}
    return Comparison(
        "GRPO episodes/s",
        "`GRPOTrainer`",
        {"": lambda: fixtures.stage("grpo", **same, **ours)["episodes_per_second"]},
        lambda: peer("grpo", max_steps=6, **same, **theirs)["episodes_per_second"],
    )


def _decoding(fixtures: Fixtures, work: str, batch_size: int, batches: int) -> Comparison:
    def rate(decoder: str) -> float:
        inputs = {"model": fixtures.trained["sft"]["path"], "data": str(fixtures.reviews / "prompts.jsonl")}
        sizes = {"batch_size": batch_size, "batches": batches, "max_new_tokens": 48}
        return peer("sample", decoder=decoder, **inputs, **sizes)["tokens_per_second"]

    caches = [{"decoder": "dynamic"}, {"decoder": "static"}]
    return Comparison(work, "`generate`", {"": partial(rate, "baton")}, rate, caches)


def sampling(fixtures: Fixtures) -> Comparison:
    return _decoding(fixtures, "Sampled tokens/s, batch 64", batch_size=64, batches=10)


def one_stream(fixtures: Fixtures) -> Comparison:
    return _decoding(fixtures, "Sampled tokens/s, one stream", batch_size=1, batches=30)


def tokenizing(fixtures: Fixtures, copies: int = 10) -> Comparison:
    books, digests = fixtures.shared / "data/books", set()
    (documents := fixtures.folder / "books.jsonl").write_text(run([*BATON, "data", books, "--as", "text", "--dump"])[0])

    def check_ids(digest: str) -> None:
        digests.add(digest)
        if len(digests) > 1:
            raise AssertionError("The two sides gave different ids.")

    def ours() -> float:
        with fixtures.scratch() as store:
            stage = {"data": [str(books)] * copies, "tokenizer": GPT2, "held_out": 0}
            result = baton({"stages": {"tokenize": stage}}, store)["tokenize"]
            check_ids(digest_of_ids(np.fromfile(path, "<u2") for path in _shards(_tokenized(store), TRAIN)))
        return result["megabytes_per_second"]

    def theirs(processes: int | None) -> float:
        result = peer("tokenize", tokenizer=GPT2, documents=str(documents), copies=copies, processes=processes)
        check_ids(result["ids"])
        return result["megabytes_per_second"]

    candidates = [{"processes": None}, {"processes": os.cpu_count()}]
    return Comparison("Tokenizing MB/s", "`datasets.map`", {"": ours}, theirs, candidates)


def memory(fixtures: Fixtures, vocab_size: int = 150_000) -> Comparison:
    """Compare peak memory. The corpus cannot fill such a vocabulary, so a small one is padded with unused tokens."""
    small = fixtures.corpus("corpus-4096", vocab_size=4096)[1]
    (folder := fixtures.folder / "large-vocabulary").mkdir(exist_ok=True)
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(small.path(name), folder)
    tokenizer = json.loads(small.path("tokenizer.json").read_bytes())
    tokenizer["model"]["vocab"] |= {f"unused{number}": number for number in range(4096, vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(Architecture(**SMALL).hf_config(vocab_size)))
    ours, theirs = _pretrainers(
        fixtures, *fixtures.corpus("corpus-150000", tokenizer=str(folder), held_out=0), SMALL, 32
    )
    key = "gpu_bytes" if fixtures.gpu else "host_bytes"
    return Comparison(
        f"Peak GB, vocabulary of {vocab_size:,}",
        "`Trainer`",
        {"": lambda: ours(watch_memory=True, steps=2, decay=1)[key] / 1e9},
        lambda **best: theirs(watch_memory=True, max_steps=2, **best)[key] / 1e9,
        _COMPILING,
        less_is_better=True,
    )


COMPARISONS = {
    build.__name__.replace("_", "-"): build
    for build in (
        *(pretrain_small, pretrain_large, time_to_loss, sft, reward, ppo, dpo, grpo),
        *(sampling, one_stream, tokenizing, memory),
    )
}
