"""How soon a fine-tuning stage has its data, first and after a restart: `python -m benchmarks.restart [MODEL]`.

Each measurement is a new process, as a worker is. Private memory is what it gains by loading the data and reading every
example. It leaves out mapped files, which a node's workers share.
"""

import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from pipeline.core.distributed import ProcessGroup
from pipeline.data.sequences import encode_conversation
from pipeline.data.sources import files_of
from pipeline.models.spec import ModelSpec
from pipeline.store import Store
from pipeline.store.digests import data_ref, pin_file
from pipeline.store.inputs import find_input
from pipeline.training.context import StageContext
from pipeline.training.data_loader import Batches
from stages.sft.config import SFTConfig

SIZES = (20_000, 200_000)
TEXT = "the owl and a fox live in an old forest by that river where they hunt at night"


def write_conversations(path: Path, count: int) -> None:
    rng = random.Random(0)
    vocabulary = TEXT.split()
    with path.open("w") as file:
        for _ in range(count):
            turns = zip(("user", "assistant") * 2, (20, 60) * 2, strict=True)
            messages = [{"role": role, "content": " ".join(rng.choices(vocabulary, k=words))} for role, words in turns]
            print(json.dumps({"messages": messages}), file=file)


def private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def load(model: Path, path: Path) -> tuple[float, int]:
    chat = ModelSpec(model, "chat").chat
    config = SFTConfig.model_validate({"kind": "sft", "data": str(path)})
    memory = private_bytes()
    began = time.perf_counter()
    files = [pin_file(file, path.parent) for file in files_of(config.data)]
    context = StageContext(
        config, 0, {}, files, config.resources, ProcessGroup(), fingerprint=data_ref(files[0]).digest
    )
    batches = Batches(context, lambda row: encode_conversation(chat, 2048, row), lambda example: len(example[0].ids))
    batches.at(1)
    seconds = time.perf_counter() - began
    for step in range(1, batches.steps + 1):
        batches.at(step)
    return seconds, private_bytes() - memory


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        os.environ["BATON_CACHE"] = folder
        name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = find_input(name, Store(Path(folder, "store"))).folder(weights=False)
        for size in SIZES:
            path = Path(folder, f"{size}.jsonl")
            write_conversations(path, size)
            for attempt in ("first start", "restart"):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seconds, gained = pool.apply(load, (model, path))
                megabytes = path.stat().st_size / 1e6
                print(f"{size:,} conversations ({megabytes:.0f} MB), {attempt}: {seconds:.2f} s, {gained / 1e6:.0f} MB")
