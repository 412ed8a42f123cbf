"""Extracting the final answer from a completion, or from a worked solution."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>")
_REASONING_START = re.compile(r"<(?:think|thinking|reasoning)>")
# As in GSM8K. On any line but the last it may be a Markdown heading, so only a number counts there.
_AFTER_HASHES = re.compile(r"####(?!#)\s*+([^\n#]*+\Z|[^\w\n#]*+\d[^A-Za-z\n#]*+$)", re.MULTILINE)
_ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
# If only this separates two boxes, they are alternatives. Otherwise the second corrects the first.
_BETWEEN_ALTERNATIVES = re.compile(
    r"(?:[\W_]|\\(?:text|q?quad)|\b(?:or|and|maybe|perhaps|possibly|else|[a-z])\b)*+", re.IGNORECASE
)
_STATEMENT = re.compile(
    r"(?:\banswer(?: to [^.\n]{1,40}?)? (?:is|would be)\b|答案[是为]|(?P<label>\banswer\**:))[\s:*]*+"
    r"(?:(?<=\n)- )?(?:(?:about|approximately|exactly) )?",  # On a new line, a hyphen and a space are a bullet.
    re.IGNORECASE,
)
_STATEMENT_END = re.compile(r"[.!?]\**(?:\s|\Z)|[\n。]|,? \(?(?:because|since|which)\b")
_SECOND_THOUGHT = re.compile(
    r"\b(?:wait|actually|correction|oops|sorry|maybe|perhaps)\b|(?:\A|[.?]\s+)(?:or|no,)\s", re.IGNORECASE
)
_MAX_LABELLED_WORDS = 3  # "Answer:" also opens whole solutions, so only a short text after it is the result.


@dataclass(frozen=True)
class FinalAnswer:
    """The content of a box, an `<answer>` tag or a `####` line, or else all that follows the reasoning."""

    text: str
    is_boxed: bool = False
    stated: str = ""  # The rest of the sentence, if the text says "the answer is" and does not retract it.


def after_reasoning(completion: str) -> str:
    """The text after the last reasoning block. A block that is never closed leaves none."""
    return _REASONING_START.split(_REASONING_END.split(completion)[-1])[0].strip()


def is_still_reasoning(completion: str) -> bool:
    return bool(_REASONING_START.search(_REASONING_END.split(completion)[-1]))


def final_answer(completion: str) -> FinalAnswer:
    """Narrow the text to its `<answer>` tag, then to its `####` line, then to its box, wherever it has one."""
    text = after_reasoning(completion)
    tagged = _last_with_alternatives(text, [(*tag.span(), tag[1]) for tag in _ANSWER_TAG.finditer(text)])
    if tagged:
        text = " or ".join(tagged)
    after_hashes = _AFTER_HASHES.findall(text)
    if after_hashes and after_hashes[-1].strip():
        text = after_hashes[-1]
    text = text.strip()
    boxed = _last_with_alternatives(text, _boxes(text))
    if boxed:
        return FinalAnswer(", ".join(boxed), is_boxed=True)
    return FinalAnswer(text, stated=_stated(text))


def _boxes(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start, end and content of each `\\boxed{...}`, up to one that is never closed."""
    box = _BOX.search(text)
    while box:
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                content = text[box.end() : brace.start()]
                yield box.start(), brace.end(), content.removesuffix("\\ ")  # Stripping would leave the backslash.
                break
        else:
            return
        box = _BOX.search(text, brace.end())


def _last_with_alternatives(text: str, marked: Iterable[tuple[int, int, str]]) -> list[str]:
    """The last marked answer, with any alternatives that directly precede it."""
    answers: list[str] = []
    previous_end = 0
    for start, end, content in marked:
        if not _BETWEEN_ALTERNATIVES.fullmatch(text, previous_end, start):
            answers.clear()
        answers.append(content.strip())
        previous_end = end
    return list(dict.fromkeys(filter(None, answers)))


def _stated(text: str) -> str:
    """What follows the last "the answer is" or "Answer:", or nothing if the text goes on to doubt it."""
    statements = list(_STATEMENT.finditer(text))
    if not statements:
        return ""
    last = statements[-1]
    stated, *rest = _STATEMENT_END.split(text[last.end() :], maxsplit=1)
    is_solution = last["label"] and len(stated.split()) > _MAX_LABELLED_WORDS
    is_alternative = re.search(r"\b(?:or|maybe|perhaps) the \Z", text[: last.start()][-16:], re.IGNORECASE)
    if is_solution or is_alternative or _SECOND_THOUGHT.search("".join(rest)):
        return ""
    return stated.strip()
