"""Comparing answers that are words. Case and punctuation are ignored, but symbols and combining marks are not."""

import re
import unicodedata

from pipeline.grading.final_answer import FinalAnswer
from pipeline.grading.names import continues_a_name, named_subject
from pipeline.grading.notation import UNSPACED, plain

_PUNCTUATION = re.compile(
    r"""(?<!\d)[.,:]|[.,:](?!\d)|(?<=[^\W\d])-(?=[^\W\d])|(?:\A|(?<=\s))-(?=\s)|!(?!=)"""
    r"""|[;?¿¡'"“”„«»‘()\[\]*_。、「」《》।؟،]"""  # noqa: RUF001
)
_PIECE = re.compile(rf"[{UNSPACED}]|(?:(?<=\d)[.,:](?=\d)|[^\W{UNSPACED}])+|\s+|.")
# An answer that follows one of these is negated, is one guess of several, or is part of a formula.
_NOT_COMMITTED = re.compile(
    r"(?:\A| )(?:not|non|n t|\w+n t|never|nor|than|unlike|except|instead of|不 是|或|或 者|[-+/^<>]"
    r"|or(?: else| maybe| perhaps| possibly| it is)*)"
    r"(?: think it (?:s|is))?(?: the| an?| in)?\Z"
)
# A box holds only the answer, or a short statement of it. After any other word, the answer is part of something else.
_LEADS_IN_A_BOX = {"is", "are", "the", "="}


def words_of(text: str) -> list[str]:
    """Split a text into words, symbols, and the single characters of scripts that have no spaces."""
    words: list[str] = []
    previous = " "
    for piece in _PIECE.findall(_PUNCTUATION.sub(" ", plain(text).casefold())):
        # Python's `\w` leaves out combining marks, so they would split a word.
        follows_mark = _is_mark(previous) and piece.isalnum() and not re.match(f"[{UNSPACED}]", piece)
        if (_is_mark(piece) or follows_mark) and not previous.isspace():
            words[-1] += piece
        elif not piece.isspace():
            words.append(piece)
        previous = piece
    return words


def says(answer: FinalAnswer, reference: str, question: str = "") -> bool:
    """Whether the completion gives the reference's words. Only one place in it counts, so it cannot guess twice."""
    expected = words_of(reference)
    if not expected:
        return False
    stated = words_of(answer.stated)
    # The full stop of "St. Petersburg" seems to end the statement.
    is_cut_short = len(stated) < len(expected) and stated == expected[: len(stated)]
    text = plain(answer.stated if stated and not is_cut_short else answer.text)
    text = named_subject(text, question) or text
    words = words_of(text)
    while words and _is_emoji(words[-1]) and not _is_emoji(expected[-1]):
        words.pop()
    if words[-len(expected) :] != expected:
        return False
    lead = words[: -len(expected)]
    if answer.is_boxed and lead and ("," in answer.text or lead[-1] not in _LEADS_IN_A_BOX):
        return False
    return not _NOT_COMMITTED.search(" ".join(lead[-6:])) and not _ends_longer_name(text, reference, expected)


def _ends_longer_name(text: str, reference: str, expected: list[str]) -> bool:
    """Whether the expected words, with which the text ends, are a part of another name, as of "West Virginia"."""
    if text.islower() and reference[0].isupper():  # The text does not show its names, so any word may be one.
        text = text.title()
    starts = [word.start() for word in re.finditer(rf"\b{re.escape(expected[0])}\b", text, re.IGNORECASE)]
    repeats = expected.count(expected[0])
    if len(starts) < repeats:
        return False
    start = starts[-repeats]
    return text[start].isupper() and continues_a_name(text[:start])


def _is_emoji(word: str) -> bool:
    return "\U0001f300" <= word[0] <= "\U0001faff"


def _is_mark(piece: str) -> bool:
    return unicodedata.category(piece[0]).startswith("M")
