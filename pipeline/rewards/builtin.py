"""The built-in rewards, `builtin:NAME`. Each gives 1 or 0, or None for a row that has no `answer` to check against."""

import re

from pipeline.grading import grader

_THINKING = re.compile(r"\s*<think>(.*)</think>(.*)", re.DOTALL)


def number(prompt: str, completion: str, answer: object = None) -> bool | None:
    """Whether the completion's final number is the answer."""
    return grader.is_same_number(completion, answer)


def exact(prompt: str, completion: str, answer: object = None) -> bool | None:
    """Whether the completion is the answer, ignoring surrounding whitespace."""
    return grader.is_exact(completion, answer)


def math(prompt: str, completion: str, answer: object = None) -> bool | None:
    """Whether the completion's final answer is mathematically equal to the answer."""
    return grader.is_equivalent(completion, answer, prompt)


def think_format(prompt: str, completion: str) -> bool:
    """Whether the completion is one block of reasoning, followed by an answer."""
    match = _THINKING.fullmatch(completion)
    if not match:
        return False
    return all(part.strip() and not re.search("</?think>", part) for part in match.groups())
