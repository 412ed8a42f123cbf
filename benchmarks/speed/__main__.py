"""Run Baton and each peer in turn, and print the median of the rounds' ratios. Nothing else should be running."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.speed.commands import peer
from benchmarks.speed.comparisons import COMPARISONS, Comparison, Fixtures


def compare(comparison: Comparison, rounds: int, peak_flops: float) -> Iterator[str]:
    """Yield a comparison's table rows. The first round tries each of the peer's settings, and the rest use the best."""
    theirs: list[float] = []
    ours: dict[str, list[float]] = {variant: [] for variant in comparison.ours}
    candidates, best = comparison.candidates, min if comparison.less_is_better else max
    for _ in range(rounds):
        tried = [(comparison.theirs(**settings), settings) for settings in candidates]
        value, settings = best(tried, key=lambda trial: trial[0])
        candidates = [settings]
        theirs.append(value)
        for variant, measure in comparison.ours.items():
            ours[variant].append(measure())
        print(f"  {comparison.work}: peer {tried}, Baton {[values[-1] for values in ours.values()]}", flush=True)

    for variant, values in ours.items():
        ratios = [
            (mine / other) ** (-1 if comparison.less_is_better else 1)
            for mine, other in zip(values, theirs, strict=True)
        ]
        utilisation = (
            f"{median(values) * comparison.flops_per_unit / peak_flops:.0%}" if comparison.flops_per_unit else ""
        )
        cells = [
            f"{comparison.work}, {variant}" if variant else comparison.work,
            comparison.peer_name,
            *(f"{value:,.{0 if value >= 100 else 1}f}" for value in (median(theirs), median(values))),
            f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})",
            utilisation,
        ]
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="has recipes/reviews.yaml and data/")
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="keeps the corpora and starting models")
    arguments = parser.parse_args()
    if not (arguments.shared / "recipes/reviews.yaml").exists():
        parser.error(f"{arguments.shared} has no recipes/reviews.yaml. Name the folder with --shared.")

    machine = peer("ceiling")
    arguments.folder.mkdir(exist_ok=True)
    fixtures = Fixtures(arguments.shared.resolve(), arguments.folder.resolve(), machine["gpu"])
    rows = [
        row
        for name in arguments.only
        for row in compare(COMPARISONS[name](fixtures), arguments.rounds, machine["flops"])
    ]
    print(f"\n{machine['hardware']}: a matrix product reaches {machine['flops'] / 1e9:,.0f} GFLOP/s.\n")
    print("| work | peer | peer's | Baton's | times better (range) | MFU |")
    print("|---|---|--:|--:|---|--:|", *rows, sep="\n")


main()
