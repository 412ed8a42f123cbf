"""Whether a completion gives a row's answer. Each check returns None if the row has none."""

import unicodedata
from collections.abc import Callable

from pipeline.grading.choices import picks
from pipeline.grading.expressions import equivalent, final_expression
from pipeline.grading.final_answer import FinalAnswer, after_reasoning, final_answer
from pipeline.grading.numbers import Number, before_rounding, final_number, has_hedge, lone_number
from pipeline.grading.references import (
    Expression,
    Reference,
    Words,
    answer_text,
    as_anything,
    as_mathematics,
    as_number,
)
from pipeline.grading.units import UNITS
from pipeline.grading.words import says

# These may follow a number without naming what it counts, as in "8 in total".
_NOT_NOUNS = {"", "in", "of", "total", "altogether", "overall", "each"}


def is_exact(completion: str, answer: object) -> bool | None:
    """Whether the completion is the answer. In both, only what follows a `####` counts."""
    expected = answer_text(answer)
    if not expected:
        return None
    given = after_reasoning(completion).rpartition("####")[2].strip()
    return unicodedata.normalize("NFC", given) == unicodedata.normalize("NFC", expected)


def is_same_number(completion: str, answer: object) -> bool | None:
    """Whether the completion's final number equals the answer."""
    expected = answer_text(answer)
    if not expected:
        return None
    reference = as_number(expected)
    numbers = map(final_number, _forms_of(final_answer(completion)))
    return any(number is not None and reference.matches(number) for number in numbers)


def is_equivalent(completion: str, answer: object, question: str = "") -> bool | None:
    """Whether the completion's final answer is mathematically equal to the answer."""
    expected = answer_text(answer)
    if not expected:
        return None
    return _matches(final_answer(completion), as_mathematics(expected), question)


def is_right(completion: str, answer: object, question: str = "") -> bool | None:
    """Grade a question on any subject. The noun after a number matters here: 5 apples are not 5 pears."""
    expected = answer_text(answer)
    if not expected:
        return None
    given = final_answer(completion)
    reference = as_anything(expected)
    if isinstance(reference, Number) and reference.unit and reference.unit not in UNITS:
        number = final_number(given)
        if number and number.unit != reference.unit and number.unit not in _NOT_NOUNS:
            return False
    return _matches(given, reference, question)


Check = Callable[[str, object], bool | None]
CHECKS: dict[str, Check] = {"exact": is_exact, "number": is_same_number, "math": is_equivalent}  # As `builtin:NAME`.


def _forms_of(given: FinalAnswer) -> list[FinalAnswer]:
    r"""The answer as given and, for one such as `1/3 \approx 0.33`, its exact side too."""
    exact = before_rounding(given)
    return [given, exact] if exact else [given]


def _matches(given: FinalAnswer, reference: Reference, question: str) -> bool:
    match reference:
        case Number():
            return any(_matches_number(form, reference) for form in _forms_of(given))
        case Expression():
            return any(_matches_expression(form, reference) for form in _forms_of(given))
        case Words():
            return _matches_words(given, reference, question)


def _matches_expression(given: FinalAnswer, reference: Expression) -> bool:
    number = final_number(given)
    if reference.decimal and number and reference.decimal.matches(number):
        return True
    expression = final_expression(given)
    verdict = equivalent(reference.latex, expression)
    if verdict is None:  # Math-Verify cannot parse the reference, so compare the two as text.
        return says(FinalAnswer(expression), reference.latex)
    return verdict


def _matches_words(given: FinalAnswer, reference: Words, question: str) -> bool:
    verdict = picks(given, reference.text)
    if verdict is not None:
        return verdict
    has_the_words = says(given, reference.text, question)
    if not (given.is_boxed and reference.may_be_expression):
        return has_the_words
    # As words, `n` and `n!` are the same.
    if has_the_words and given.text.count("!") == reference.text.count("!"):
        return True
    return bool(equivalent(reference.text, final_expression(given)))


def _matches_number(given: FinalAnswer, reference: Number) -> bool:
    """Two numbers are compared exactly, since Math-Verify would round both to six decimal places."""
    number = final_number(given)
    if number:
        return reference.matches(number)
    expression = final_expression(given)
    # If `final_number` rejected a plain number, the completion negates it or offers it as one of several.
    if not expression or lone_number(expression):
        return False
    if not given.is_boxed and has_hedge(given.text):
        return False
    latex = rf"{reference.value}\%" if reference.unit == "%" else str(reference.value)
    return bool(equivalent(latex, expression))
