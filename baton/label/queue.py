"""The label queue for one set of samples: it assigns items to raters, records their ranks and measures agreement."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.core.rng import permutation
from pipeline.data.preferences import SampledPrompt
from pipeline.store.labels import Judgement, LabelStore

# Every fifth item goes to all raters, to measure inter-rater agreement. The rest are divided among them.
_OVERLAP_EVERY = 5
_RESERVED_SECONDS = 600


class LabelQueue:
    """Chooses each rater's next item, and saves their judgements to the label store."""

    def __init__(self, items: Sequence[SampledPrompt], labels: LabelStore, instructions: str) -> None:
        self._items = {number: item for number, item in enumerate(items) if len(item.distinct()) > 1}
        if not self._items:
            raise UsageError("No prompt has two different replies. Raise the sample stage's `temperature`.")
        self._labels, self._instructions = labels, instructions
        self._reservations: dict[str, tuple[int, float]] = {}  # Each rater's current item, and when it was shown.

    def tally(self) -> dict[str, Any]:
        return tally(self._labels.current(), len(self._items))

    def view(self, rater: str, number: int | None = None) -> dict[str, Any]:
        """Return the page's state, for item `number` or else the next. It never reveals which model wrote a reply."""
        judgements = self._labels.current()
        state = {"instructions": self._instructions, "tally": tally(judgements, len(self._items)), "item": None}
        if (number := self._next_item(rater, judgements) if number is None else number) is None:
            return state
        self._reservations[rater], item = (number, time.monotonic()), self._items[number]
        replies = [item.samples[index] for index in self._display_order(rater, number)]
        return state | {"item": {"number": number, "prompt": item.prompt, "replies": replies}}

    def judge(self, rater: str, number: int, ranks: Sequence[int] | None) -> None:
        """Record `ranks`, which are in the order that the replies were shown. None skips the item."""
        if number not in self._items:
            raise UsageError(f"There is no item {number} to rank.")
        if ranks is None:
            return self._labels.add(Judgement(item=number, rater=rater, verdict="skipped"))
        order = self._display_order(rater, number)
        if len(ranks) != len(order) or not all(1 <= rank <= len(order) for rank in ranks):
            raise UsageError(f"Give each of the {len(order)} replies a rank from 1 to {len(order)}.")
        rank_by_sample = dict(zip(order, ranks, strict=True))
        sample_ranks = [rank_by_sample.get(index) for index in range(len(self._items[number].samples))]
        return self._labels.add(Judgement(item=number, rater=rater, verdict="ranked", ranks=sample_ranks))

    def undo(self, rater: str) -> int:
        """Undo the rater's last judgement, and return its item number."""
        if not (judged_items := [judgement.item for judgement in self._labels.current() if judgement.rater == rater]):
            raise UsageError("There is nothing to undo.")
        self._labels.add(Judgement(item=judged_items[-1], rater=rater, verdict="undone"))
        return judged_items[-1]

    def _display_order(self, rater: str, number: int) -> list[int]:
        """Shuffle an item's distinct replies, deterministically so that a page left open survives a server restart."""
        distinct = self._items[number].distinct()
        key = ("shown", self._labels.root.name, rater, number)
        return [distinct[position] for position in permutation(key, len(distinct))]

    def _next_item(self, rater: str, judgements: Sequence[Judgement]) -> int | None:
        """Return the rater's next item, preferring those that are for all raters, or neither ranked nor reserved."""
        done, now = {judgement.item for judgement in judgements if judgement.rater == rater}, time.monotonic()
        taken = {judgement.item for judgement in judgements if judgement.verdict == "ranked"}
        taken |= {
            number
            for other, (number, since) in self._reservations.items()
            if other != rater and now - since < _RESERVED_SECONDS
        }
        remaining = [number for number in self._items if number not in done]
        return min(remaining, key=lambda number: number in taken and number % _OVERLAP_EVERY != 0, default=None)


def verdicts(judgement: Judgement) -> list[int]:
    """Compare each pair of ranked replies: 1 if the first is better, -1 if it is worse, and 0 for a tie."""
    return [(one < other) - (one > other) for one, other in combinations(filter(None, judgement.ranks), 2)]


def tally(judgements: Sequence[Judgement], items: int) -> dict[str, Any]:
    """Summarise progress and inter-rater agreement, overall and per rater.

    Agreement is the fraction of reply pairs that two raters order the same way, or both tie.
    """
    by_item = defaultdict(list)
    for judgement in judgements:
        if judgement.verdict == "ranked":
            by_item[judgement.item].append(judgement)
    compared, agreed = Counter[str | None](), Counter[str | None]()  # By rater. The key None is the total.
    for one, other in (pair for group in by_item.values() for pair in combinations(group, 2)):
        for verdict, other_verdict in zip(verdicts(one), verdicts(other), strict=True):
            compared.update([None, one.rater, other.rater])
            if verdict == other_verdict:
                agreed.update([None, one.rater, other.rater])

    def agreement(rater: str | None) -> dict[str, Any]:
        return {"pairs": compared[rater], "agreement": agreed[rater] / compared[rater] if compared[rater] else None}

    counts = Counter((judgement.rater, judgement.verdict) for judgement in judgements)
    raters = [
        {"rater": name, "ranked": counts[name, "ranked"], "skipped": counts[name, "skipped"], **agreement(name)}
        for name in sorted({name for name, _ in counts})
    ]
    return {"items": items, "ranked": len(by_item), **agreement(None), "raters": raters}
