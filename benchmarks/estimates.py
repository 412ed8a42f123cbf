"""The memory that `baton plan` expects of a worker, beside its measured peak: `python -m benchmarks.estimates TEXT`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import LARGE, baton, baton_json

# (architecture, batch size, ZeRO stage)
MODELS = [(LARGE, 4, 2), ({"layers": 12, "context": 512}, 2, 3)]

with TemporaryDirectory() as store:
    for model, batch_size, zero in MODELS:
        tokenize = {"data": str(Path(sys.argv[1]).resolve()), "vocab_size": 16384, "held_out": 0}
        pretrain = {"model": model, "steps": 2, "decay": 1, "batch_size": batch_size, "optimizer": "adamw"}
        recipe = {"resources": {"workers": 2, "zero": zero}, "stages": {"tokenize": tokenize, "pretrain": pretrain}}
        trained = baton(recipe, Path(store), watch_memory=True)["pretrain"]
        plan = baton_json("plan", Path(store, "recipe.yaml"), "--store", store)
        planned = plan["stages"]["pretrain"]
        measured = trained.get("gpu_bytes") or trained["largest_process_bytes"]
        expected = planned["memory_bytes"][str(zero)]
        print(
            f"{planned['parameters'] / 1e6:.0f}M parameters under ZeRO {zero}: {expected / 1e9:.2f} GB expected, "
            f"{measured / 1e9:.2f} GB measured ({expected / measured - 1:+.0%})",
            flush=True,
        )
