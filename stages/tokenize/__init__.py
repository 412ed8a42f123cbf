"""Turns raw text into a tokenizer and token shards."""

from collections.abc import Callable


def load_task() -> Callable[..., object]:
    from stages.tokenize.task import tokenize

    return tokenize
