"""Time Baton and then each peer, and print a table and the busiest kernels. Nothing else should be running."""

import argparse
import gc
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.speed import baton_side, peers
from benchmarks.speed.workloads import ON_GPU, WORKLOADS, write_inputs


def main() -> None:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides Baton's recipe")
    arguments = parser.parse_args()

    results = {}
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_inputs(folder, [WORKLOADS[name] for name in arguments.only])
        for name in arguments.only:
            _free_memory()
            results[name] = baton_side.measure(WORKLOADS[name], folder, arguments.set)
            _print_details(name, results[name])
        _free_memory()
        if not arguments.no_peers:
            # In a process that has none of Baton's global settings, such as deterministic kernels.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                for name in arguments.only:
                    results[name]["peer"] = pool.submit(peers.best_rate, WORKLOADS[name], folder).result()
    _print_table(results)


def _free_memory() -> None:
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _print_details(name: str, result: dict[str, Any]) -> None:
    print(f"\n{WORKLOADS[name].title}: {json.dumps({key: result[key] for key in result if key != 'kernels'})}")
    for kernel, launches, milliseconds in result["kernels"]:
        print(f"  {milliseconds:8.1f} ms {launches:6} x  {kernel:.100}", flush=True)


def _print_table(results: dict[str, dict[str, Any]]) -> None:
    print(f"\n{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, torch {torch.__version__}, tokens a second:\n")
    print("| work | peer | peer's | Baton's | ratio | MFU | padding |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name, result in results.items():
        workload = WORKLOADS[name]
        rate = result["tokens_per_second"]
        peer_rate = result.get("peer")
        cells = [
            workload.title,
            f"`{peers.PEERS[workload.kind]}`",
            f"{peer_rate:,.0f}" if peer_rate else "",
            f"{rate:,.0f}",
            f"{rate / peer_rate:.2f}" if peer_rate else "",
            f"{result['mfu']:.1%}" if "mfu" in result else "",
            f"{result['padding_share']:.1%}",
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
