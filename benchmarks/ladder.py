"""Pretraining's default learning rate beside multiples of it, at several sizes: `python -m benchmarks.ladder TEXT`.

The last column is the default rate with the plain settings: transformers' initialisation, and Muon with no tuning.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import baton_json

METRIC = "pretrain.held_out_loss"
PLAIN_SETTINGS = {
    "initialisation": "transformers",
    "muon": "plain",
    "beta2": 0.95,
    "embedding_lr_factor": 1.0,
    "weight_decay": 0.1,
    "warmup_steps": 20,
    "decay": 0.4,
}
PLAIN = [f"stages.pretrain.{key}={value}" for key, value in PLAIN_SETTINGS.items()]


def table_row(recipe: Path, store: str, layers: int, factors: list[float]) -> str:
    """One row of the table: the size, the default rate, and the held-out losses."""
    common = [recipe, f"stages.pretrain.model.layers={layers}", "--store", store]
    planned = baton_json("plan", *common)["stages"]["pretrain"]
    rates = ",".join(f"{planned['settings']['lr'] * factor:.3g}" for factor in sorted(factors))
    points = baton_json("sweep", *common, "--vary", f"stages.pretrain.lr={rates}", "--by", METRIC)["points"]
    points.sort(key=lambda point: point["settings"]["stages.pretrain.lr"])
    losses = [f"{point['metrics'][METRIC]:.3f}" if METRIC in point["metrics"] else point["state"] for point in points]
    plain = baton_json("run", *common, *PLAIN)["stages"]["pretrain"]["metrics"]["held_out_loss"]
    cells = [f"{planned['parameters'] / 1e6:.1f}M", f"{planned['settings']['lr']:.2g}", *losses, f"{plain:.3f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ladder", description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--layers", nargs="+", type=int, default=[3, 6, 12], help="the width is 64 times this")
    parser.add_argument("--factors", nargs="+", type=float, default=[0.5, 1, 2])
    parser.add_argument("--batch-size", type=int, default=16, help="in sequences of 256 tokens")
    arguments = parser.parse_args()
    stages = {
        "tokenize": {"data": str(arguments.text.resolve()), "vocab_size": 4096, "held_out": 0.05},
        "pretrain": {"model": {"context": 256}, "epochs": 1, "batch_size": arguments.batch_size},
    }
    print("| parameters | default `lr` |", *(f"{factor:g}x |" for factor in sorted(arguments.factors)), "plain |")
    with TemporaryDirectory() as store:
        recipe = Path(store, "recipe.yaml")
        recipe.write_text(json.dumps({"name": "ladder", "resources": {"workers": 1}, "stages": stages}))
        for layers in arguments.layers:
            print(table_row(recipe, store, layers, arguments.factors), flush=True)


main()
