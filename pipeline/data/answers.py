"""Reading the expected answer of a row, and the numbers in a text."""

import re
from decimal import Decimal

# Not the digits of a name such as H2O, of a version, or of a power such as 10^3.
_STARTS_NUMBER = r"(?<![A-Za-z0-9_^])(?<!\^\{)(?<![^.]\.)(?<!^\.)"
NUMBER = re.compile(_STARTS_NUMBER + r"-?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+|/[1-9][0-9]*)?(?![0-9,.]*\^)")

_CURRENCY_AND_MINUS = str.maketrans("\N{MINUS SIGN}", "-", "$€£")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}")


def numbers_in(text: str) -> list[Decimal]:
    """The values of the integers, decimals and fractions in a text."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text.translate(_CURRENCY_AND_MINUS)).replace("{,}", ",")
    text = re.sub(r"(?<![\w.])\.(?=[0-9])", "0.", text)
    parts = (each.replace(",", "").partition("/") for each in NUMBER.findall(text))
    return [Decimal(numerator) / Decimal(denominator or 1) for numerator, _, denominator in parts]


def expected_text(answer: object) -> str:
    """As in GSM8K, an answer may be a worked solution that ends with `####` and the result. Empty means none."""
    if isinstance(answer, list | dict):
        raise ValueError("the answer must be one text or number")
    if isinstance(answer, float):  # As a spreadsheet or a data frame holds every number, and NaN for none.
        return format(Decimal(repr(answer)).normalize(), "f") if answer == answer else ""
    return "" if answer is None else str(answer).rpartition("####")[2].strip()


def expected_number(answer: object) -> Decimal | None:
    if not (expected := expected_text(answer)):
        return None
    if len(values := numbers_in(expected)) != 1:
        raise ValueError(f"the answer {expected!r:.80} is not a number. `builtin:math` takes expressions")
    return values[0]
