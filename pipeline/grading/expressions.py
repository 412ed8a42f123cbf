"""Finding a mathematical expression in prose, and having Math-Verify compare two.

Math-Verify reads only numbers outside LaTeX's delimiters, so it would take a bare `2x + 1` for 2. It is therefore given
each expression alone, in a box.
"""

import json
import re
import subprocess
import sys
from functools import cache
from itertools import groupby
from pathlib import Path

from pipeline.grading.final_answer import FinalAnswer
from pipeline.grading.notation import LATEX_TEXT, UNSPACED, plain_characters
from pipeline.grading.units import UNITS, canonical_unit

_TOKEN = re.compile(
    r"\$\$[^$]+\$\$|\$[^$\n]+\$|\\\(.{1,500}?\\\)|\\\[.{1,500}?\\\]"
    rf"|[{UNSPACED}。]+|\n|\.(?=\s|\Z)|(?:\\text\{{[^{{}}]*\}}|[^\s.{UNSPACED}。]|\.(?=\S))+",
    re.DOTALL,
)
_WORD = re.compile(
    rf"""[("']?(?:[^\W\d_π]{{2,}}(?:[-'/][^\W\d_]+)*(?:\^\{{?[23]\}}?)?|[A-Z]:|I|[{UNSPACED}]+)[)"',:;!?。]*|[\n.。:]"""
)
_FUNCTIONS = {"sin", "cos", "tan", "cot", "sec", "csc", "log", "ln", "exp", "sqrt", "pi"}
_CONJUNCTIONS = {"or", "and", "maybe", "perhaps", "possibly"}
_OPERATORS = set("+-*/^=<>")
_MATHEMATICAL = re.compile(r"[\d\\+*/^=<>$π√∞-]")
# A policy that loops writes huge expressions, and each would hold up the rank until Math-Verify times out.
_MAX_CHARACTERS = 1000
_BASE = re.compile(r"(?<=\d)_\{?(\d+)")
_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]")
_TRAILING_UNIT = re.compile(
    r"(?<=[\w})])(?:(?:\\?[ ,;])*\\(?:text|mathrm|mbox) ?\{[^{}]*\}|(?<=[\d}]) (?P<word>[a-z]+))(?:\^\{?[23]\}?)?\Z"
)
_LATEX = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
        (r"\*\*|`", ""),
        (r"√\s*(\d+(?:\.\d+)?|[A-Za-z]|\([^()]*\))", r"\\sqrt{\1}"),
        (r"π|(?<![\\A-Za-z])pi\b", r"\\pi "),
        (r"(?<![\\A-Za-z])(sin|cos|tan|log|ln|exp)\b", r"\\\1"),
        ("∞", r"\\infty "),
        ("≤", r"\\le "),
        ("≥", r"\\ge "),
        ("≠", r"\\ne "),
        ("±", r"\\pm "),
    )
]


def is_expression(text: str) -> bool:
    """Whether a text is all mathematics, apart from a trailing unit."""
    tokens = [token for token in _tokens(LATEX_TEXT.sub(" ", text)) if token not in (".", "\n")]
    if tokens and canonical_unit(tokens[-1]) in UNITS:
        tokens.pop()
    return all(_are_mathematical(tokens)) and bool(_MATHEMATICAL.search("".join(tokens).replace("$", "")))


def final_expression(answer: FinalAnswer) -> str:
    """The boxed expression, the stated one, or else the last. Alternatives stay together, and so are read as a set."""
    if answer.is_boxed:
        return _as_latex(plain_characters(answer.text))
    stated = _expressions_in(answer.stated)
    if stated:
        return stated[0]
    expressions = _expressions_in(answer.text)
    return expressions[-1] if expressions else ""


def equivalent(reference: str, expression: str) -> bool | None:
    """Math-Verify's verdict, or None if it cannot parse the reference."""
    if len(expression) > max(_MAX_CHARACTERS, 4 * len(reference)):
        return False
    expected_bases = set(_BASE.findall(reference))
    given_bases = set(_BASE.findall(expression))
    if expected_bases and given_bases and expected_bases != given_bases:  # Math-Verify ignores a number's base.
        return False
    worker = _worker()
    assert worker.stdout
    print(json.dumps([reference, expression]), file=worker.stdin, flush=True)
    verdict = worker.stdout.readline()
    if not verdict:
        _worker.cache_clear()
        raise RuntimeError("Math-Verify's process has ended")
    return json.loads(verdict)


def _expressions_in(text: str) -> list[str]:
    """Each run of mathematical tokens, as LaTeX."""
    tokens = _tokens(text)
    expressions = []
    for is_math, pairs in groupby(zip(_are_mathematical(tokens), tokens, strict=True), key=lambda pair: pair[0]):
        run = " ".join("," if token.lower() in _CONJUNCTIONS else token for _, token in pairs)
        if is_math and _MATHEMATICAL.search(run):
            expressions.append(_as_latex(re.sub(r"(?:, ?){2,}", ", ", run)))
    return expressions


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])", "", plain_characters(text)))


def _are_mathematical(tokens: list[str]) -> list[bool]:
    """A word is prose, unless it is a function or a conjunction, or is an operand as in `xy + 1`."""
    neighbours = zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False)
    return [
        not _WORD.fullmatch(token)
        or token.lower() in _FUNCTIONS | _CONJUNCTIONS
        or (token.isalpha() and len(token) <= 3 and bool({before, after} & _OPERATORS))
        for before, token, after in neighbours
    ]


def _as_latex(expression: str) -> str:
    expression = _DELIMITER.sub("", expression)
    for pattern, replacement in _LATEX:
        expression = pattern.sub(replacement, expression)
    expression = expression.strip(" ,\n").removesuffix(".")
    unit = _TRAILING_UNIT.search(expression)
    if unit and (not unit["word"] or canonical_unit(unit["word"]) in UNITS):
        return expression[: unit.start()]
    return expression


@cache
def _worker() -> subprocess.Popen[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
