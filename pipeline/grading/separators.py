"""Finding answers such as 2,375 and 2.375, whose separator may be a decimal mark or a thousands separator.

On its own, such an answer is read as in English. The file's other answers and its delimiter can put that in doubt.
"""

import re
from collections.abc import Collection

from pipeline.grading.notation import plain

_IN_DOUBT = re.compile(r"[^\d(\[{\\]*[1-9]\d{0,2}([.,])\d{3}[^\d)\]}\\]*")
_NUMBER_ALONE = re.compile(r"[^\d(\[{\\]*\d[\d.,' ]*[^\d)\]}\\]*")
# What shows that a file's decimal mark is a comma or a point.
_CLEAR_COMMA = re.compile(r"(?<![\d.,])0,\d{3}|[. ]\d{3},\d|(?<![\d.])\d{1,3}(?:\.\d{3}){2}(?!\.\d\d?\b)")
_SHORT_COMMA = re.compile(r"(?<![\d,])\d+,(?:\d\d?|\d{4,})(?![\d,])")
_POINT = re.compile(r"(?<![\d.,])0\.\d|(?<![\d.])\d+\.(?:\d\d?|\d{4,})(?![\d.])|,\d{3}[.,]\d")


def doubtful_separators(answers: Collection[str], delimiter: str | None, commas_list: bool) -> dict[str, str]:
    """Map each ambiguous answer to the reason why it is.

    `delimiter` is that of a CSV file. With `commas_list`, 1,5 may be two numbers, as it is in mathematics.
    """
    texts = {answer: plain(answer) for answer in answers}
    numbers = {answer: text for answer, text in texts.items() if _NUMBER_ALONE.fullmatch(text)}
    has_point = any(_POINT.search(text) or answer.startswith("$") for answer, text in numbers.items())
    comma_is_list = commas_list and (not delimiter or (delimiter == "," and has_point))
    comma_signs = [_CLEAR_COMMA] if comma_is_list else [_CLEAR_COMMA, _SHORT_COMMA]
    with_comma = [answer for answer, text in numbers.items() if any(sign.search(text) for sign in comma_signs)]
    if with_comma:
        marks = ",."
        cause = f"the answer {with_comma[0]!r} has a decimal comma"
    elif has_point or delimiter in (None, ","):
        return {}
    elif delimiter == ";":
        marks = ",."
        cause = "spreadsheets that delimit with semicolons write decimal commas"
    else:
        marks = ","
        cause = "no other answer shows whether the file has decimal commas"
    doubts = {answer: _IN_DOUBT.fullmatch(text) for answer, text in numbers.items()}
    return {answer: _advice(doubt[0], cause) for answer, doubt in doubts.items() if doubt and doubt[1] in marks}


def _advice(text: str, cause: str) -> str:
    whole, part = re.findall(r"\d+", text)
    return f"may mean {whole}{part} or {whole}.{part}, since {cause}. Write {whole}{part} or {whole}.{part}0"
