"""The row types that data files are parsed into, whatever their columns are called."""

from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict


class Message(TypedDict):
    role: str
    content: str


def with_reply(prompt: list[Message], reply: str) -> list[Message]:
    """Return the prompt followed by one assistant message."""
    return [*prompt, Message(role="assistant", content=reply)]


@dataclass(frozen=True)
class Document:
    """A text for pretraining."""

    text: str


@dataclass(frozen=True)
class Conversation:
    """A conversation for supervised fine-tuning."""

    messages: list[Message]  # The last message is the assistant's.


@dataclass(frozen=True)
class Prompt:
    """A prompt to generate completions for."""

    prompt: list[Message]
    columns: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # The file's original record.


PromptCompletion = tuple[Prompt, str]


@dataclass(frozen=True)
class Ranking:
    """A prompt with scored responses. A preference pair is a ranking of two."""

    prompt: list[Message]
    responses: list[str]
    scores: list[float]  # Higher is better.


@dataclass(frozen=True)
class Question:
    """A prompt with its reference answer."""

    prompt: list[Message]
    answer: str


@dataclass(frozen=True)
class Choices:
    """A multiple-choice question."""

    query: str
    choices: list[str]
    gold: int  # The index of the correct choice, from 0.


def row_as_json(row: Any) -> dict[str, Any]:
    return {key: value for key, value in asdict(row).items() if key != "columns"}
