"""The built-in rewards, `builtin:NAME`. Each gives 1 or 0, or None for a row that has no `answer` to check against.

Only what follows a completion's reasoning is checked.
"""

import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from pipeline.data.answers import expected_number, expected_text, numbers_in

_THINKING = re.compile(r"\s*<think>(.*)</think>(.*)", re.DOTALL)


def number(prompt: str, completion: str, answer: object = None) -> bool | None:
    """Whether the completion's last number is the answer."""
    expected = expected_number(answer)
    return None if expected is None else numbers_in(_after_reasoning(completion))[-1:] == [expected]


def exact(prompt: str, completion: str, answer: object = None) -> bool | None:
    """Whether the completion is the answer, but for the whitespace around it."""
    return _after_reasoning(completion).strip() == expected if (expected := expected_text(answer)) else None


def math(prompt: str, completion: str, answer: object = None) -> bool | None:
    """Whether the completion's result is mathematically equal to the answer, by Math-Verify."""
    if not (expected := expected_text(answer)):
        return None
    checker = _math_checker()
    assert checker.stdout
    print(json.dumps([expected, _after_reasoning(completion)]), file=checker.stdin, flush=True)
    if not (verdict := checker.stdout.readline()):
        _math_checker.cache_clear()
        raise RuntimeError("Math-Verify's process has ended")
    return json.loads(verdict)


def think_format(prompt: str, completion: str) -> bool:
    """Whether the completion is one block of reasoning, followed by an answer."""
    match = _THINKING.fullmatch(completion)
    return bool(match and all(part.strip() and not re.search("</?think>", part) for part in match.groups()))


def _after_reasoning(completion: str) -> str:
    """Reasoning that is never closed has no answer."""
    return completion.rpartition("</think>")[2].partition("<think>")[0]


@cache
def _math_checker() -> subprocess.Popen[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("math_checker.py"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
