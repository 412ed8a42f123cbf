"""A conversation of many turns, kept within the model's context."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from baton.cli.console import say, write
from pipeline.core.errors import UsageError
from pipeline.data.rows import Message
from pipeline.generation.generator import (
    EncodedPrompt,
    GenerationParams,
    TextGenerator,
    encode_chat,
    max_new_tokens_for,
)


@dataclass
class Dialogue:
    generator: TextGenerator
    params: GenerationParams
    system: list[Message]  # One or none. It is never forgotten.
    turns: list[Message] = field(default_factory=list)  # All that was said, user and assistant in turn.
    forgotten: int = 0  # How many of the first the model no longer sees.

    def hear(self, text: str) -> int:
        """Take the user's message, and return how many more exchanges were forgotten to leave room for a reply.

        A message that cannot fit raises UsageError, and changes nothing.
        """
        turns, context = [*self.turns, Message(role="user", content=text)], self.generator.spec.context
        longest = context - min(self.params.max_tokens or context, context // 2)
        first = self.forgotten
        while len((cue := self._cue(turns[first:])).ids) > longest and first + 1 < len(turns):
            first += 2
        max_new_tokens_for(cue, context, 1)
        before, self.turns, self.forgotten = self.forgotten, turns, first
        return (first - before) // 2

    def answer(self) -> Iterator[str]:
        """As much of it as is taken becomes part of the conversation."""
        params = replace(self.params, seed=self.params.seed + len(self.turns) // 2)
        lines = self.generator.requests([self._cue(self.turns[self.forgotten :])], params)
        self.turns.append(reply := Message(role="assistant", content=""))
        for [piece] in self.generator.stream(lines):
            piece = piece if reply["content"] else piece.lstrip()
            reply["content"] += piece
            yield piece

    def _cue(self, turns: list[Message]) -> EncodedPrompt:
        return encode_chat(self.generator.spec, self.system + turns)


def converse(dialogues: Mapping[str, Dialogue], aside: bool) -> None:
    """With `aside`, the replies too go to standard error."""
    for name, dialogue in dialogues.items():
        if dialogue.generator.spec.product == "base":
            say(f"{name} has not been taught to chat, so it continues a plain transcript.", "dim")
    for text in _messages():
        if text.strip() in ("/quit", "/exit"):
            return
        for name, dialogue in dialogues.items():
            if text.strip() == "/reset":
                dialogue.turns, dialogue.forgotten = [], 0
            elif text.strip():
                _exchange(name, dialogue, text, f"{name}: " * (len(dialogues) > 1), aside)


def _exchange(name: str, dialogue: Dialogue, text: str, label: str, aside: bool) -> None:
    try:
        forgotten = dialogue.hear(text)
    except UsageError as error:
        say(f"{name}: {error}", "red")
        return
    if forgotten:
        kept = " The system message is kept." if dialogue.system else ""
        say(f"The context of {name} is full, so its {2 * forgotten} oldest turns are dropped.{kept}", "dim")
    write(label, aside)
    with suppress(KeyboardInterrupt):  # Ends this reply, and not the conversation.
        for piece in dialogue.answer():
            write(piece, aside)
    write("\n", aside)


def _messages() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n") for line in sys.stdin.buffer)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  # Gives `input` editing and a history.
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> " if sys.stdout.isatty() else "")
    say("")
