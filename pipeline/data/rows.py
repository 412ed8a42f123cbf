"""The things that a row can be, whatever the file called its columns."""

from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict


class Message(TypedDict):
    role: str
    content: str


def with_reply(prompt: list[Message], reply: str) -> list[Message]:
    return [*prompt, Message(role="assistant", content=reply)]


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # Ends with the assistant.


@dataclass(frozen=True)
class Prompt:
    prompt: list[Message]
    columns: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # The row as the file has it.


PromptCompletion = tuple[Prompt, str]


@dataclass(frozen=True)
class Ranking:
    prompt: list[Message]
    responses: list[str]
    scores: list[float]  # Higher is better.


@dataclass(frozen=True)
class Question:
    prompt: list[Message]
    answer: str


@dataclass(frozen=True)
class Choices:
    query: str
    choices: list[str]
    gold: int  # Counted from 0.


def row_as_json(row: Any) -> dict[str, Any]:
    return {key: value for key, value in asdict(row).items() if key != "columns"}
