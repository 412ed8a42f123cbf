"""Reading a choice: the letter of a multiple-choice answer, or a yes or no. Either usually comes first, not last."""

import re

from pipeline.grading.final_answer import FinalAnswer
from pipeline.grading.notation import plain

_LETTER = r"\(?\b[A-J]\b\)?"
_OPENING_LABEL = re.compile(r"(?:[Oo]ption )?(?:\((?=[A-J]\)))?([A-J])(?:[).:,]|\Z)")
_ANY_LABEL = re.compile(r"\b[A-J]\)|^[A-J][.:]", re.MULTILINE)
_TWO_LETTERS = rf"{_LETTER}(?:,? (?:and|or) |, ?| ){_LETTER}"
_LIST_OF_LETTERS = re.compile(rf"\A{_TWO_LETTERS}(?! [a-z])|{_TWO_LETTERS}\W*\Z")
_OPENING_YES_OR_NO = re.compile(r"(yes|no)[,.!:;]", re.IGNORECASE)
_CLOSING_YES_OR_NO = re.compile(r"\b(yes|no)\W*\Z", re.IGNORECASE)


def picks(answer: FinalAnswer, reference: str) -> bool | None:
    """Whether the answer opens with the reference's choice. None if either is no choice, so that words decide."""
    expected = plain(reference).strip("(). ")
    text = plain(answer.stated or answer.text)
    if re.fullmatch("[A-J]", expected):
        return _picks_letter(text, expected)
    if expected.lower() in ("yes", "no"):
        return _picks_yes_or_no(text, expected.lower())
    return None


def _picks_letter(text: str, letter: str) -> bool | None:
    if _LIST_OF_LETTERS.search(text):
        return False
    label = _OPENING_LABEL.match(text)
    goes_through_the_options = len(_ANY_LABEL.findall(text)) > 1
    if not label or goes_through_the_options:
        return None
    return label[1] == letter


def _picks_yes_or_no(text: str, expected: str) -> bool | None:
    opening = _OPENING_YES_OR_NO.match(text)
    if not opening or _CLOSING_YES_OR_NO.search(text):
        return None
    return opening[1].lower() == expected
