"""Generates the problems of `baton run arithmetic`: sums of two numbers below 50."""

import random
from collections.abc import Iterator
from itertools import combinations
from typing import Any

WORDINGS = ("What is {} + {}?", "What is {} plus {}?", "Add {} and {}.", "What is the sum of {} and {}?")
HELD_OUT = 200


def files() -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield the name and rows of each file."""
    rng = random.Random(0)
    pairs = list(combinations(range(2, 50), 2))
    rng.shuffle(pairs)
    rows = [{"question": rng.choice(WORDINGS).format(*rng.sample(pair, 2)), "answer": sum(pair)} for pair in pairs]
    yield "problems.jsonl", rows[HELD_OUT:]
    yield "valid-problems.jsonl", rows[:HELD_OUT]
