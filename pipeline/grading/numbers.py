"""Reading numbers as people and models write them, and comparing them exactly.

A number is read whole or not at all. The 11 of a square root and the 3 of `2 + 3` are operands, not answers.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

from pipeline.grading.final_answer import FinalAnswer
from pipeline.grading.notation import plain
from pipeline.grading.units import UNITS, canonical_unit

# Each way to write digits, with its decimal mark. The first that fits decides, so 1,200 is 1200 and 1.200 is 1.2.
_CONVENTIONS = [
    (re.compile(r"\d*\.?\d+"), "."),
    (re.compile(r"[1-9]\d{0,2}(?:[, ']\d{3})+(?:\.\d+)?"), "."),
    (re.compile(r"[1-9]\d?(?:,\d\d)+,\d{3}(?:\.\d+)?"), "."),  # Lakhs and crores.
    (re.compile(r"\d+,\d+"), ","),
    (re.compile(r"[1-9]\d{0,2}(?:[. ']\d{3})+(?:,\d+)?"), ","),
]
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8}
_DIGITS = r"(?:[1-9]\d{0,2}(?: \d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,']\d+)*|(?<![\w.)])\.\d+)"
_LETTERS = r"[^\W\d_]+"
_NUMBER = re.compile(
    rf"""
    (?<![A-Za-z0-9_])                                       # Not the digits of a name, such as H2O.
    (?P<minus>[-负]|(?i:negative|minus)[ ])?
    (?:(?P<whole>\d+)[ ](?=\d+/\d))?
    (?P<digits>{_DIGITS.replace(" ", "[ ]")})
    (?:[ ]?/[ ]?(?P<denominator>{_DIGITS.replace(" ", "[ ]")}))?
    (?:(?:[eE]|[ ]?[*x][ ]?10\^)(?P<exponent>[-+]?\d{{1,3}})(?!\d))?
    (?:[ ]?(?P<scale>(?ai:{"|".join(_SCALES)}))(?![a-z]))?
    """,
    re.VERBOSE,
)
_UNIT = re.compile(rf" ?(%|°|[ap]\.m\b|{_LETTERS}\d?(?:(?:/| per ){_LETTERS}\d?)?)")
_POWER_OF_UNIT = re.compile(r"(?<![A-Za-z])([ckm]?m|ft|in|yd|mi|s|units?|meters?|metres?|feet|inches) ?\^-?([123])\b")

_FUNCTION = r"(?<![A-Za-z])(?:sqrt|sin|cos|tan|log|ln|exp)"
_SPOKEN_OPERATOR = r"(?:plus|minus|times|divided[ ]by)"
_VARIABLE = r"(?<![A-Za-z'])[a-z](?![A-Za-z])"
_OPERATOR_BEFORE = re.compile(
    rf"""(?:
      (?:[\d)}}π%]|{_VARIABLE})[ ]?[-+*/][ ]?\(?                    # 2 + 3, but not "Total - 3"
    | \d[ ]?x[ ]? | \d[ ]{_SPOKEN_OPERATOR}[ ]
    | \d: | [A-Za-z]- | -- | \+/?-[ ]?                              # 4:30, B-3, --3, +/-3
    | (?:[√∛^±≠≤≥{{]|!=|{_FUNCTION})[ ]?\(?
    | \\(?!to\b|[A-Za-z]*arrow|implies|therefore)[A-Za-z]+[ ]?\(?   # Any command but an arrow
    | [\w)][ ]?[<>]=?[ ]?                                           # x > 3, but not "-> 3"
    )\Z""",
    re.VERBOSE,
)
_OPERATOR_AFTER = re.compile(
    rf"""
      [ ]{_SPOKEN_OPERATOR}[ ]\d | :\d | \)?[ ]?[\^π√∛]
    | [ ]?(?:\\[A-Za-z]|pi\b|{_FUNCTION}\b|[xyz]\b(?!-[a-z]{{2}}))           # 3 x, but not "3 x-rays"
    | [ ]?[-+*/<>≤≥][ ]?(?:[\d\\π√]|(?![ghlms]){_VARIABLE}(?![ ][a-z]))      # 3 + n, but not "3/h" or "3 - a lot"
    """,
    re.VERBOSE,
)
# Letters that touch a number are its variables, unless they are a unit or make it an ordinal.
_COEFFICIENT_OF = re.compile(r"(?!(?:st|nd|rd|th|[ACFJKNVW])\b)(?:[a-z]{1,3}|[A-Z])(?![A-Za-z])")
_WORKING_IN_BRACKETS = re.compile(r"(?<=\w) \([^()]*\)\W*\Z")  # As in "18 eggs (9 * 2)".
_NEGATION = re.compile(r"(?:\bnot|n't) \Z", re.IGNORECASE)
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")
_SENTENCE_END = re.compile(r"[.!?]\**\s|[\n。]")
_APPROXIMATION = re.compile(r"(?:\\approx|≈)\s*(-?\d+\.(\d{1,15}))(?=\W*\Z)")
_ALTERNATIVE = re.compile(
    rf"(?:{_UNIT.pattern})??[\s,.;?(]*(?:or|and|maybe|perhaps|possibly|或者?)"
    r"(?:[ ,]+(?:else|maybe|perhaps|possibly|even|it|it's|is|could|might|may|be|the answer))*[ ,]*",
    re.IGNORECASE,
)
_CURRENCY_CODE = re.compile(r"\A(?:USD?|EUR|GBP|CHF|INR|JPY|CNY|[ACR](?= )|Rs\.?|kr\.?) ?(?=-?\d)")
_ONLY_UNITS = re.compile(r"(?: ?(?:[%°/.]|[^\W\d_]\d?))*(?: \([^\W\d_]{4,}\))?")
_ROUNDED_DIGITS = 6  # A decimal with this many digits may be a rounded recurring fraction.
_CONTEXT = 24  # The characters before a number that can make it an operand.


@dataclass(frozen=True)
class Number:
    """A value, with the word or sign that follows it."""

    value: Fraction
    unit: str = ""
    tolerance: Fraction = Fraction(0)  # Half of the last decimal place, if it may have been rounded.
    scale: int = 1  # 10**6 if it was written with "million". `value` includes it.

    def matches(self, other: "Number") -> bool:
        """Whether `other` gives this number.

        25% gives both 25 and 0.25, and 12 million both 12,000,000 and 12, since a question may ask for either.
        """
        if self.unit != other.unit and self.unit in UNITS and other.unit in UNITS:
            return False
        if self.scale == 1 and self.value * other.scale == other.value:
            return True
        if self.unit != other.unit and "%" in (self.unit, other.unit):
            return self._equals(other) or self._as_fraction()._equals(other._as_fraction())
        return self._equals(other)

    def _equals(self, other: "Number") -> bool:
        # A fraction has a finite decimal form only if its denominator divides a power of ten.
        is_recurring = any(pow(10, 64, number.value.denominator) for number in (self, other))
        tolerance = max(self.tolerance, other.tolerance) if is_recurring else 0
        return abs(self.value - other.value) <= tolerance

    def _as_fraction(self) -> "Number":
        return Number(self.value / 100, "", self.tolerance / 100) if self.unit == "%" else self


@dataclass(frozen=True)
class _Mention:
    """Digits in a text. They have no `number` if they are an operand, or are malformed as 1.2.3 is."""

    number: Number | None
    start: int
    end: int


def final_number(answer: FinalAnswer) -> Number | None:
    """A completion's final number: the boxed one, the stated one, the bold one, or else its last. A hedge has none."""
    if answer.is_boxed:
        return lone_number(answer.text.rpartition("\\approx")[2]) or _result_of_equation(answer.text)
    if answer.stated:
        text, mentions = _mentions(answer.stated)
        opens_with_number = mentions and mentions[0].start == 0 and mentions[0].number
        if opens_with_number and "=" not in text:
            is_range = len(mentions) > 1 and text[mentions[0].end : mentions[1].start] in (", ", " to ")
            return None if is_range or _is_hedged(text, mentions[:2]) else mentions[0].number
    text, mentions = _mentions(answer.text)
    if mentions and not mentions[-1].number:
        text, mentions = _mentions(_WORKING_IN_BRACKETS.sub("", text))
    if not mentions or _is_hedged(text, mentions[-2:]) or _ends_with_list(text, mentions):
        return None
    return _bold_number(answer.text) or mentions[-1].number


def before_rounding(answer: FinalAnswer) -> FinalAnswer | None:
    r"""Return the answer without the decimal that ends it, as in `1/3 \approx 0.33`. None if it has no such ending."""
    rounded = _APPROXIMATION.search(answer.text)
    if not rounded:
        return None
    exact = replace(answer, text=_APPROXIMATION.sub("", answer.text), stated=_APPROXIMATION.sub("", answer.stated))
    number = final_number(exact)
    last_place = Fraction(1, 10 ** len(rounded[2]))
    if number and abs(number.value - Fraction(Decimal(rounded[1]))) >= last_place:  # It is a second guess.
        return None
    return exact


def _bold_number(completion: str) -> Number | None:
    """The one bold number of the last sentence, as in "She makes **$18** over 2 weeks"."""
    sentence = _SENTENCE_END.split(completion.strip())[-1]
    bold = [number for number in map(lone_number, _BOLD.findall(sentence)) if number]
    if len(bold) != 1 or "=" in sentence:
        return None
    text, mentions = _mentions(sentence)
    if any(_is_hedged(text, pair) for pair in pairwise(mentions)):
        return None
    # A bold number that is negated, or is an operand, has no mention of its own.
    numbers = [mention.number for mention in mentions if mention.number]
    return next((number for number in numbers if number.value == bold[0].value), None)


def lone_number(text: str) -> Number | None:
    """Read a text that is one number, and perhaps its currency and unit."""
    text, mentions = _mentions(_CURRENCY_CODE.sub("", plain(text).lstrip("'+")))
    if len(mentions) != 1 or mentions[0].start > 0 or not _ONLY_UNITS.fullmatch(text, mentions[0].end):
        return None
    unit = text[mentions[0].end :].strip(" .")
    is_variable = len(unit) == 1 and unit.isascii() and unit.islower() and unit not in UNITS
    return None if is_variable else mentions[0].number


def only_number(text: str) -> Number | None:
    """Read a sentence that has just one number."""
    _, mentions = _mentions(text)
    return mentions[0].number if len(mentions) == 1 else None


def has_hedge(text: str) -> bool:
    """Whether the text's last two numbers are offered as alternatives."""
    text, mentions = _mentions(text)
    return _is_hedged(text, mentions[-2:])


def _result_of_equation(text: str) -> Number | None:
    """The 5 of `x = 5`, and not of `x = 4, y = 5` or `x <= 5`."""
    left, _, right = text.rpartition("=")
    is_system = re.search(r"[,;]\D|\b(?:or|and)\b", left.partition("=")[2])
    return None if is_system or left.endswith(("<", ">", "!")) else lone_number(right)


def _mentions(text: str) -> tuple[str, list[_Mention]]:
    """Return the text in plain notation, and its numbers. The 5 of "18, not 5" is left out."""
    text = _POWER_OF_UNIT.sub(r"\1\2", plain(text))
    mentions = [
        _Mention(None if _is_operand(match) else _read(match), *match.span())
        for match in _NUMBER.finditer(text)
        if not _NEGATION.search(text, max(0, match.start() - _CONTEXT), match.start())
    ]
    return text, mentions


def _is_operand(match: re.Match[str]) -> bool:
    text = match.string
    before = text[max(0, match.start() - _CONTEXT) : match.start()]
    if _OPERATOR_BEFORE.search(before) or (match["minus"] and _OPERATOR_BEFORE.search(before + "-")):
        return True
    letters = _COEFFICIENT_OF.match(text, match.end())
    return bool(_OPERATOR_AFTER.match(text, match.end()) or (letters and canonical_unit(letters[0]) not in UNITS))


def _read(match: re.Match[str]) -> Number | None:
    numerator = _decimal(match["digits"])
    denominator = _decimal(match["denominator"] or "1")
    if numerator is None or not denominator:
        return None
    scale = 10 ** _SCALES[match["scale"].lower()] if match["scale"] else 1
    factor = scale * Fraction(10) ** int(match["exponent"] or 0)
    value = factor * (Fraction(Decimal(match["whole"] or 0)) + Fraction(numerator) / Fraction(denominator))
    _, digits, exponent = numerator.as_tuple()
    is_rounded = len(digits) >= _ROUNDED_DIGITS and int(exponent) < 0
    tolerance = factor * Fraction(10) ** int(exponent) / 2 if is_rounded else Fraction(0)
    unit = _UNIT.match(match.string, match.end())
    return Number(-value if match["minus"] else value, canonical_unit(unit[1]) if unit else "", tolerance, scale)


def _decimal(digits: str) -> Decimal | None:
    for pattern, mark in _CONVENTIONS:
        if pattern.fullmatch(digits):
            text = re.sub(rf"[^\d{mark}]", "", digits).replace(mark, ".")
            # Digits beyond the 15th of a float are noise, as in 0.30000000000000004.
            is_float = repr(float(text)) == text and not text.endswith(".0")
            return Decimal(f"{float(text):.15g}" if is_float else text)
    return None


def _is_hedged(text: str, mentions: Sequence[_Mention]) -> bool:
    """Whether two numbers are alternatives, as in "12 or 13". Those of "90 minutes or 1.5 hours" are not."""
    if len(mentions) < 2:
        return False
    first, second = mentions
    link = _ALTERNATIVE.fullmatch(text, first.end, second.start)
    if not (link and first.number and second.number):
        return False
    has_other_unit = bool(link[1]) and second.number.unit not in ("", first.number.unit)
    return not has_other_unit and not first.number.matches(second.number)


def _ends_with_list(text: str, mentions: Sequence[_Mention]) -> bool:
    """Whether the text ends with a list of numbers. Two count only in brackets: "after day 5, 18 remain" is no list."""
    commas = [text[left.end : right.start] in (", ", "; ") for left, right in pairwise(mentions[-3:])]
    is_closed = text.startswith((")", "]", "}", "\\}"), mentions[-1].end)
    return commas == [True, True] or (commas[-1:] == [True] and is_closed)
