"""Generated answers against known ones."""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from pipeline.data.examples import fitting_prompt
from pipeline.data.rows import Question
from pipeline.evaluation.subject import Subject
from pipeline.generation.decoder import Request, decode
from pipeline.generation.sampling import Sampling
from pipeline.store.manifest import Metrics

Verdict = Literal["right", "wrong", "declined"]
Asked = tuple[tuple[int, ...], str]

_NUMBER = re.compile(r"(?<![\w.])-?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")
_DECLINING = re.compile(
    r"\b(do not know|don.t know|not sure|no idea|cannot (say|answer|tell)|can.t (say|answer|tell))\b"
)


def verdict(reply: str, answer: str) -> Verdict:
    """The known answer is what follows `####`, if it has that. A reply must end on it, or on that number."""
    if not reply.strip() or _DECLINING.search(reply.lower()):
        return "declined"
    expected = answer.rpartition("####")[2].strip()
    if _NUMBER.fullmatch(expected):
        given = [Decimal(number.replace(",", "")) for number in _NUMBER.findall(reply)]
        return "right" if given[-1:] == [Decimal(expected.replace(",", ""))] else "wrong"
    words = re.findall(r"\w+", expected.lower())
    return "right" if words and re.findall(r"\w+", reply.lower())[-len(words) :] == words else "wrong"


def encode(subject: Subject, question: Question) -> tuple[Asked, bool]:
    prompt = fitting_prompt(subject.blueprint.chat, question.prompt, subject.blueprint.context // 2)
    return (prompt, question.answer), False


def measure(subject: Subject, questions: Sequence[Asked], temperature: float, max_new_tokens: int) -> Metrics:
    blueprint = subject.blueprint
    requests = [Request(prompt, ("answers", row)) for row, (prompt, _) in enumerate(questions)]
    longest = max(len(request.prompt) for request in requests)
    room = min(max_new_tokens, blueprint.context - longest)
    replies = subject.map(
        lambda batch: decode(subject.network, batch, Sampling(temperature), room, blueprint.stop_ids), requests, longest
    )
    verdicts = Counter(
        verdict(blueprint.chat.decode(reply.ids), answer) for reply, (_, answer) in zip(replies, questions, strict=True)
    )
    return {name: verdicts[name] / len(questions) for name in ("right", "wrong", "declined")}
