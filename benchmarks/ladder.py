"""Pretraining's default learning rate beside half and twice it, at three sizes: `python -m benchmarks.ladder TEXT`."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.commands import BATON, run

LADDER = [
    {"layers": 2, "width": 96, "heads": 2},
    {"layers": 4, "width": 192, "heads": 3},
    {"layers": 5, "width": 320, "heads": 5},
]
METRIC = "pretrain.held_out_loss"

with TemporaryDirectory() as store:
    for model in LADDER:
        tokenize = {"data": str(Path(sys.argv[1]).resolve()), "vocab_size": 4096}
        pretrain = {"model": model | {"context": 128}, "steps": 200, "batch_size": 16}
        recipe = {"name": "ladder", "resources": {"workers": 1}, "stages": {"tokenize": tokenize, "pretrain": pretrain}}
        (path := Path(store, "recipe.yaml")).write_text(json.dumps(recipe))
        common = [path, "--store", store, "--json"]
        planned = json.loads(run([BATON, "plan", *common])[0])["stages"]["pretrain"]
        rates = ",".join(f"{planned['settings']['lr'] * factor:.3g}" for factor in (0.5, 1, 2))
        sweep = json.loads(run([BATON, "sweep", *common, "--vary", f"stages.pretrain.lr={rates}", "--by", METRIC])[0])
        losses = sorted(
            (point["settings"]["stages.pretrain.lr"], point["metrics"][METRIC]) for point in sweep["points"]
        )
        cells = ", ".join(f"{loss:.3f} at {lr:.2g}" for lr, loss in losses)
        print(f"{planned['parameters'] / 1e6:.1f}M parameters: {cells}", flush=True)
