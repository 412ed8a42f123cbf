"""Parsing a row's reference answer as a number, an expression or words. An ambiguous one is refused."""

import re
from dataclasses import dataclass
from decimal import Decimal

from pipeline.grading.expressions import final_expression, is_expression
from pipeline.grading.final_answer import FinalAnswer, final_answer
from pipeline.grading.notation import LATEX_TEXT, plain
from pipeline.grading.numbers import Number, lone_number, only_number
from pipeline.grading.units import UNITS, canonical_unit

# `#DIV/0!` and `#N/A` with their translations, a column that is too narrow, and LibreOffice's codes.
_SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[^\W\d_][\w/ .]*[!?]|#(?:N/[ABD]|N\.D|NV|Н/Д)|#{4,}|Err:\d{3}")  # noqa: RUF001
_ROUNDED_BY_SPREADSHEET = re.compile(r"-?\d[.,]\d{5}E\+1[1-9]")
_ACCOUNTING_NEGATIVE = re.compile(r"\( ?(\d+(?:[.,]\d+| \d{3}|,\d{3})*) ?%?\)|(\d[\d., ]*)-")
_PAIR_OR_DECIMAL = re.compile(r"-?\d+,[1-9]\d?")
_SPREADSHEET_DATE = re.compile(
    r"""
    \d\d?(?:-|\.[ ]?)(?!gon|day|fold|year|digit|sided)[^\W\d_]{3,5}\.?                  # 02-Jan, in any language.
    | (?:Jan|Feb|M[aä]r|Mrz|Apr|Ma[yi]|Jun|Jul|Aug|Sep|O[ck]t|Nov|De[cz])[- ]\d\d       # Jan-50.
    | \d\d?([./])\d\d?\1\d{4}
    """,
    re.VERBOSE,
)
_COMPOUND_QUANTITY = re.compile(r"\d+ ([a-z]+),? (?:and )?\d+ ([a-z]+)")
_MONTH = re.compile(r"\b(?:January|February|March|April|May|June|July|August|September|October|November|December)\b")
_DATE_RANGE_OR_TIME = re.compile(r"\d+(?: ?[-:/] ?\d+)+")
_VARIABLES = re.compile(r"[a-z]{1,2}!?")
# Without one of these, a text such as 1914-1918, 3:30 or R2-D2 is not taken for mathematics.
_CLEARLY_MATHEMATICAL = re.compile(
    r"""
    \\[A-Za-z{] | [\^=<>≤≥π√²³] | sqrt | [+*][ ]?[a-z\d]
    | \A[(\[].*,.*[)\]]\Z                                        # A point or an interval.
    | (?<![A-Za-z])[a-z][ ]?[-+*/][ ]?[\d(] | \A-?\d+[a-z]{1,3}\Z  # A variable.
    """,
    re.VERBOSE,
)


class BadAnswer(ValueError):
    """A row's answer cannot be graded against. The message completes "the answer X ..."."""


@dataclass(frozen=True)
class Expression:
    latex: str
    decimal: Number | None = None  # 1,5 is two solutions in MATH, and one and a half in much of the world.


@dataclass(frozen=True)
class Words:
    text: str

    @property
    def may_be_expression(self) -> bool:
        """Whether it could also be read as mathematics, as `ab` and `3, 5, 7` can, and `1914-1918` cannot."""
        if _DATE_RANGE_OR_TIME.fullmatch(plain(self.text)):
            return False
        return bool(_VARIABLES.fullmatch(self.text)) or (is_expression(self.text) and not LATEX_TEXT.search(self.text))


Reference = Number | Expression | Words


def answer_text(answer: object) -> str:
    """As in GSM8K, an answer may be a worked solution that ends with `####` and the result. Empty means none."""
    if answer is None or answer != answer:  # pandas gives NaN for a missing value.
        return ""
    if isinstance(answer, float):
        # A spreadsheet stores every number as a float, and shows 15 digits: its 0.1 + 0.2 is 0.3.
        return str(int(answer)) if answer.is_integer() else format(Decimal(f"{answer:.15g}"), "f")
    if not isinstance(answer, str | int | Decimal):
        raise BadAnswer("must be one text or number")
    text = str(answer).strip()
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise BadAnswer("is a spreadsheet's error value. Correct the cell")
    if _ROUNDED_BY_SPREADSHEET.fullmatch(text):
        raise BadAnswer("has lost digits, as a spreadsheet shortens long numbers. Format the column as text")
    return text.rpartition("####")[2].strip()


def result_of(text: str) -> str:
    """The result of a worked solution, or the whole of any other answer."""
    answer = final_answer(text)
    return answer.stated or answer.text


def as_number(text: str) -> Number:
    """Read an answer for `builtin:number`."""
    result = _unambiguous(result_of(text))
    if _SPREADSHEET_DATE.fullmatch(result):
        raise BadAnswer("is a date: a spreadsheet may have converted 1/2 or 1.5. Format the column as text")
    number = lone_number(result) or only_number(result)
    if not number:
        raise BadAnswer("is not a number. `builtin:math` takes expressions")
    return number


def as_mathematics(text: str) -> Reference:
    """Read an answer for `builtin:math`. It may be a name or a choice's letter, which has no digits."""
    result = _unambiguous(result_of(text))
    if _PAIR_OR_DECIMAL.fullmatch(result):
        return Expression(result.replace(",", ", "), lone_number(result))
    if lone_number(result) or _SPREADSHEET_DATE.fullmatch(result):
        return as_number(text)
    if is_expression(result):
        return _as_expression(result)
    if not re.search(r"[\d\\]", plain(result)) or _is_date(result):
        return Words(result)
    number = only_number(result)
    if not number and (LATEX_TEXT.fullmatch(result) or _is_compound_quantity(result)):
        return Words(result)
    if not number:
        raise BadAnswer(
            r"is neither a number nor an expression. Put a solution's result in `\boxed{}`, or after `####`"
        )
    return number


def as_anything(text: str) -> Reference:
    """Read an answer for an evaluation, whose questions may be on any subject."""
    result = _unambiguous(result_of(text))
    if _PAIR_OR_DECIMAL.fullmatch(result):
        return as_mathematics(result)
    number = lone_number(result)
    # "5 apples" is a number, and "12 Angry Men" and "5 May" are not.
    if number and (number.unit in UNITS or re.search(r"[\d%°] ?[^\W\dA-Z]*\.?\Z", plain(result))):
        return number
    if is_expression(result) and _CLEARLY_MATHEMATICAL.search(LATEX_TEXT.sub("", result)):
        return _as_expression(result)
    return Words(result)


def _is_compound_quantity(result: str) -> bool:
    """As "3 hours 20 minutes" is."""
    match = _COMPOUND_QUANTITY.fullmatch(plain(result))
    return bool(match and all(canonical_unit(word) in UNITS for word in match.groups()))


def _is_date(result: str) -> bool:
    return bool(_MONTH.search(result)) and len(plain(result).split()) <= 3


def _as_expression(result: str) -> Expression:
    return Expression(final_expression(FinalAnswer(result, is_boxed=True)))


def _unambiguous(result: str) -> str:
    """Refuse `(7)` and `7-`, which accountants write for -7."""
    negative = _ACCOUNTING_NEGATIVE.fullmatch(plain(result))
    if negative and (negative[2] or not re.fullmatch(r"\d+,\d+", negative[1])):  # (4,9) is a point.
        digits = negative[1] or negative[2]
        raise BadAnswer(f"may mean {digits} or, as in accounts, -{digits}. Write one of those")
    return result
