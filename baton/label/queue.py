"""The raters of one set of samples: what each is shown next, and what becomes of their answers."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.core.rng import permutation
from pipeline.data.preferences import SampledPrompt
from pipeline.store.labels import Judgement, LabelStore

# Every rater gets one item in so many, so that agreement can be measured. The rest are shared out.
_COMMON_EVERY = 5
_RESERVED_SECONDS = 600


class LabelQueue:
    def __init__(self, items: Sequence[SampledPrompt], labels: LabelStore, instructions: str) -> None:
        self._items = {number: item for number, item in enumerate(items) if len(item.distinct()) > 1}
        if not self._items:
            raise UsageError("No prompt has two different replies. Raise the sample stage's `temperature`.")
        self._labels, self._instructions = labels, instructions
        self._showing: dict[str, tuple[int, float]] = {}  # To each rater, and since when.

    def tally(self) -> dict[str, Any]:
        return tally(self._labels.current(), len(self._items))

    def view(self, rater: str, number: int | None = None) -> dict[str, Any]:
        """All that the page shows. It never learns which model wrote what."""
        standing = self._labels.current()
        shown = {"instructions": self._instructions, "tally": tally(standing, len(self._items)), "item": None}
        if (number := self._next(rater, standing) if number is None else number) is None:
            return shown
        self._showing[rater], item = (number, time.monotonic()), self._items[number]
        replies = [item.samples[index] for index in self._order(rater, number)]
        return shown | {"item": {"number": number, "prompt": item.prompt, "replies": replies}}

    def judge(self, rater: str, number: int, ranks: Sequence[int] | None) -> None:
        """Ranks go by the order shown. With none, the item is skipped."""
        if number not in self._items:
            raise UsageError(f"There is no item {number} to rank.")
        if ranks is None:
            return self._labels.add(Judgement(item=number, rater=rater, verdict="skipped"))
        order = self._order(rater, number)
        if len(ranks) != len(order) or not all(1 <= rank <= len(order) for rank in ranks):
            raise UsageError(f"Give each of the {len(order)} replies a rank from 1 to {len(order)}.")
        given = dict(zip(order, ranks, strict=True))
        in_place = [given.get(index) for index in range(len(self._items[number].samples))]
        return self._labels.add(Judgement(item=number, rater=rater, verdict="ranked", ranks=in_place))

    def undo(self, rater: str) -> int:
        """Take back the rater's last answer, and return its item."""
        if not (own := [each.item for each in self._labels.current() if each.rater == rater]):
            raise UsageError("There is nothing to undo.")
        self._labels.add(Judgement(item=own[-1], rater=rater, verdict="undone"))
        return own[-1]

    def _order(self, rater: str, number: int) -> list[int]:
        """Random, but the same after a restart, when a page that was left open may answer."""
        distinct = self._items[number].distinct()
        key = ("shown", self._labels.root.name, rater, number)
        return [distinct[place] for place in permutation(key, len(distinct))]

    def _next(self, rater: str, standing: Sequence[Judgement]) -> int | None:
        done, now = {each.item for each in standing if each.rater == rater}, time.monotonic()
        taken = {each.item for each in standing if each.verdict == "ranked"}
        taken |= {
            number
            for other, (number, since) in self._showing.items()
            if other != rater and now - since < _RESERVED_SECONDS
        }
        left = [number for number in self._items if number not in done]
        return min(left, key=lambda number: number in taken and number % _COMMON_EVERY != 0, default=None)


def verdicts(judgement: Judgement) -> list[int]:
    """For each pair of the replies shown: 1 if the first is better, -1 if it is worse, 0 for a tie."""
    return [(one < other) - (one > other) for one, other in combinations(filter(None, judgement.ranks), 2)]


def tally(judgements: Sequence[Judgement], items: int) -> dict[str, Any]:
    """Agreement is the share of pairs of replies that two raters put in the same order, or both tie."""
    by_item = defaultdict(list)
    for each in judgements:
        if each.verdict == "ranked":
            by_item[each.item].append(each)
    compared, agreed = Counter[str | None](), Counter[str | None]()
    for one, other in (pair for group in by_item.values() for pair in combinations(group, 2)):
        for ours, theirs in zip(verdicts(one), verdicts(other), strict=True):
            compared.update([None, one.rater, other.rater])
            agreed.update([None, one.rater, other.rater] * (ours == theirs))

    def agreement(rater: str | None) -> dict[str, Any]:
        return {"pairs": compared[rater], "agreement": agreed[rater] / compared[rater] if compared[rater] else None}

    counts = Counter((each.rater, each.verdict) for each in judgements)
    raters = [
        {"rater": name, "ranked": counts[name, "ranked"], "skipped": counts[name, "skipped"], **agreement(name)}
        for name in sorted({name for name, _ in counts})
    ]
    return {"items": items, "ranked": len(by_item), **agreement(None), "raters": raters}
