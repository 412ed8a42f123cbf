"""Run Baton and each peer in turn, and print the median of the rounds' ratios. Nothing else should be running."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.speed.commands import peer
from benchmarks.speed.contests import CONTESTS, Arena, Contest


def play(contest: Contest, rounds: int, ceiling: float) -> Iterator[str]:
    """The first round tries each of the peer's settings, and the others use the best."""
    theirs: list[float] = []
    ours: dict[str, list[float]] = {variant: [] for variant in contest.ours}
    candidates, best = contest.candidates, min if contest.less_is_better else max
    for _ in range(rounds):
        tried = [(contest.theirs(**settings), settings) for settings in candidates]
        figure, settings = best(tried, key=lambda each: each[0])
        candidates = [settings]
        theirs.append(figure)
        for variant, measure in contest.ours.items():
            ours[variant].append(measure())
        print(f"  {contest.work}: peer {tried}, Baton {[figures[-1] for figures in ours.values()]}", flush=True)

    for variant, figures in ours.items():
        ratios = [
            (mine / other) ** (-1 if contest.less_is_better else 1) for mine, other in zip(figures, theirs, strict=True)
        ]
        share = f"{median(figures) * contest.flops_per_unit / ceiling:.0%}" if contest.flops_per_unit else ""
        cells = [
            f"{contest.work}, {variant}" if variant else contest.work,
            contest.rival,
            *(f"{figure:,.{0 if figure >= 100 else 1}f}" for figure in (median(theirs), median(figures))),
            f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{contest.target:g}",
            share,
        ]
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="has recipes/reviews.yaml and data/")
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="keeps the corpora and starting models")
    arguments = parser.parse_args()
    if not (arguments.shared / "recipes/reviews.yaml").exists():
        parser.error(f"{arguments.shared} has no recipes/reviews.yaml. Name the folder with --shared.")

    machine = peer("ceiling")
    arguments.folder.mkdir(exist_ok=True)
    arena = Arena(arguments.shared.resolve(), arguments.folder.resolve(), machine["gpu"])
    rows = [row for name in arguments.only for row in play(CONTESTS[name](arena), arguments.rounds, machine["flops"])]
    print(f"\n{machine['hardware']}: a matrix product reaches {machine['flops'] / 1e9:,.0f} GFLOP/s.\n")
    print("| work | peer | peer's | Baton's | times better (range) | target | share of ceiling |")
    print("|---|---|--:|--:|---|--:|--:|", *rows, sep="\n")


main()
