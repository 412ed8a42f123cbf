"""The built-in rewards, `builtin:NAME`. Each gives 1 or 0, or None for a row that has no `answer` to check against.

Only what follows a completion's reasoning is checked. As in GSM8K, an `answer` may be a worked solution that ends with
`####` and the result.
"""

import json
import re
import subprocess
import sys
from decimal import Decimal
from functools import cache
from pathlib import Path

NUMBER = re.compile(r"(?<![\w.])-?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+|/[1-9][0-9]*)?")

_CURRENCY_AND_MINUS = str.maketrans("\N{MINUS SIGN}", "-", "$€£")
_THINKING = re.compile(r"\s*<think>(.*)</think>(.*)", re.DOTALL)


def number(prompt: str, completion: str, answer: object = None) -> bool | None:
    """Whether the completion's last number is the answer."""
    if not (expected := _expected(answer)):
        return None
    if len(values := numbers_in(expected)) != 1:
        raise ValueError(f"the answer {expected!r:.80} is not a number. `builtin:math` takes expressions")
    return numbers_in(_after_reasoning(completion))[-1:] == values


def exact(prompt: str, completion: str, answer: object = None) -> bool | None:
    """Whether the completion is the answer, but for the whitespace around it."""
    return _after_reasoning(completion).strip() == expected if (expected := _expected(answer)) else None


def math(prompt: str, completion: str, answer: object = None) -> bool | None:
    """Whether the completion's result is mathematically equal to the answer, by Math-Verify."""
    if not (expected := _expected(answer)):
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


def numbers_in(text: str) -> list[Decimal]:
    """The values of the integers, decimals and fractions in a text."""
    text = re.sub(r"(?<![\w.])\.(?=[0-9])", "0.", text.translate(_CURRENCY_AND_MINUS))
    parts = (each.replace(",", "").partition("/") for each in NUMBER.findall(text))
    return [Decimal(numerator) / Decimal(denominator or 1) for numerator, _, denominator in parts]


def _expected(answer: object) -> str:
    if isinstance(answer, list | dict):
        raise ValueError("the answer must be one text or number")
    if isinstance(answer, float):  # As a spreadsheet or a data frame holds every number, and NaN for none.
        return format(Decimal(repr(answer)).normalize(), "f") if answer == answer else ""
    return "" if answer is None else str(answer).rpartition("####")[2].strip()


def _after_reasoning(completion: str) -> str:
    """Reasoning that is never closed has no answer."""
    return completion.rpartition("</think>")[2].partition("<think>")[0]


@cache
def _math_checker() -> subprocess.Popen[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("math_checker.py"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
