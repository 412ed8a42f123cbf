"""Whether a completion gives a row's answer. Each check returns None if the row has none."""

import unicodedata
from collections.abc import Callable

from pipeline.grading.expressions import equivalent, final_expression
from pipeline.grading.final_answer import FinalAnswer, after_reasoning, final_answer
from pipeline.grading.numbers import Number, final_number, has_hedge, lone_number
from pipeline.grading.references import Expression, Reference, answer_text, as_anything, as_mathematics, as_number
from pipeline.grading.units import UNITS
from pipeline.grading.words import says, words_of


def is_exact(completion: str, answer: object) -> bool | None:
    """Whether the completion is the answer. In both, only what follows a `####` counts."""
    expected = answer_text(answer)
    if not expected:
        return None
    given = after_reasoning(completion).rpartition("####")[2].strip()
    return unicodedata.normalize("NFC", given) == unicodedata.normalize("NFC", expected)


def is_same_number(completion: str, answer: object) -> bool | None:
    expected = answer_text(answer)
    if not expected:
        return None
    reference = as_number(expected)
    given = final_number(final_answer(completion))
    return given is not None and reference.matches(given)


def is_equivalent(completion: str, answer: object) -> bool | None:
    """Whether the completion's final answer is mathematically equal to the answer."""
    expected = answer_text(answer)
    return _gives(final_answer(completion), as_mathematics(expected)) if expected else None


def is_right(completion: str, answer: object) -> bool | None:
    """The same for a question on any subject, where what is counted matters too: 5 apples are not 5 pears."""
    expected = answer_text(answer)
    if not expected:
        return None
    given, reference = final_answer(completion), as_anything(expected)
    if isinstance(reference, Number) and reference.unit and reference.unit not in UNITS:
        number = final_number(given)
        if number and number.unit not in ("", reference.unit):
            return False
    return _gives(given, reference)


Check = Callable[[str, object], bool | None]
CHECKS: dict[str, Check] = {"exact": is_exact, "number": is_same_number, "math": is_equivalent}  # As `builtin:NAME`.


def _gives(given: FinalAnswer, reference: Reference) -> bool:
    if isinstance(reference, Number):
        return _gives_number(given, reference)
    if not isinstance(reference, Expression):
        return says(given, reference.words)
    number = final_number(given)
    if reference.decimal and number:
        return reference.decimal.matches(number)
    verdict = equivalent(reference.latex, final_expression(given))
    if verdict is None:  # The same text is still right.
        return says(FinalAnswer(final_expression(given)), words_of(reference.latex))
    return verdict


def _gives_number(given: FinalAnswer, reference: Number) -> bool:
    """Two numbers are compared exactly. Math-Verify would round both to six decimal places."""
    number = final_number(given)
    if number:
        return reference.matches(number)
    expression = final_expression(given)
    # A plain number that was passed over is denied, or is one of several.
    if not expression or lone_number(expression) or (not given.is_boxed and has_hedge(given.text)):
        return False
    return bool(equivalent(str(reference.value) + r"\%" * (reference.unit == "%"), expression))
