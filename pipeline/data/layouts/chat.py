"""Documents, conversations, prompts and questions."""

import re
from collections.abc import Callable, Iterator
from string import ascii_uppercase
from typing import Any

from pipeline.data.layouts.fields import Fields, as_list, as_number, as_text, brief, unpacked
from pipeline.data.layouts.turns import (
    best_conversation,
    check_prompt,
    implicit_prompt,
    is_tree,
    opening,
    turns_in,
    with_system,
)
from pipeline.data.rows import Choices, Conversation, Document, Message, Prompt, Question, with_reply
from pipeline.data.stats import Dropped, Malformed

OnRepair = Callable[[str], None]

_SPELLED_END = re.compile(r"(<\|(endoftext|end_of_text|im_end|eot_id|end)\|>|(?<!<s>)</s>)\s*\Z")


def without_spelled_end(reply: str, on_repair: OnRepair) -> str:
    """Older fine-tuning files end each reply with the stop token in writing. The template adds the real one."""
    if (end := _SPELLED_END.search(reply, max(0, len(reply) - 40))) and (end[1] != "</s>" or "<s>" not in reply):
        on_repair("a spelled-out end token is removed")
        return reply[: end.start()]
    return reply


def document(fields: Fields, on_repair: OnRepair) -> Iterator[Document]:
    if not fields.has_column("text"):
        raise fields.lacking("`text`")
    if not (text := as_text(fields.get("text"), "the text")).strip():
        raise Dropped("the text is empty")
    yield Document(text)


def _whole_conversation(fields: Fields) -> list[Message]:
    if is_tree(fields):
        return best_conversation(fields)
    turns = opening(fields)
    answered = fields.get("messages") is not None and turns and turns[-1]["role"] == "assistant"
    if not answered and fields.has_column("completion") and (turns or fields.has_column("prompt")):
        return turns + turns_in(fields.get("completion"), "assistant", "the completion", literal=True)
    if not answered and (chosen := fields.get("chosen")) is not None:
        reply = turns_in(chosen, "assistant", "`chosen`")
        if reply[0]["role"] != "assistant":
            return with_system(reply, fields)
        if not turns and not fields.has_column("prompt") and isinstance(rejected := fields.get("rejected"), str):
            turns, [better, _] = implicit_prompt([reply[0]["content"], rejected])
            return with_reply(turns, better)
        return turns + reply
    if not turns and isinstance(side := fields.get("response_a"), list):
        return turns_in(side, "assistant", "a response")
    return turns or with_system(_transcript(fields), fields)


def _transcript(fields: Fields) -> list[Message]:
    text = fields.get("text")
    return turns if isinstance(text, str) and len(turns := turns_in(text, "assistant", "the text")) > 1 else []


def _tidied(turns: list[Message], on_repair: OnRepair) -> list[Message]:
    kept: list[Message] = []
    for turn in turns:
        said = without_spelled_end(turn["content"], on_repair) if turn["role"] == "assistant" else turn["content"]
        if said.strip() or turn["role"] == "tool":
            kept.append(Message(role=turn["role"], content=said))
        elif turn["role"] == "assistant":
            # The question goes with its missing answer, or the next reply would seem to answer it.
            while kept and kept[-1]["role"] == "user":
                kept.pop()
            on_repair("a turn with an empty reply is removed")
        else:
            raise Dropped("the prompt is empty")
    return kept


def conversation(fields: Fields, on_repair: OnRepair) -> Iterator[Conversation]:
    turns = _whole_conversation(fields)
    if not fields.has_column("messages") and not any(turn["role"] == "assistant" for turn in turns):
        raise fields.lacking("`messages`, or `prompt` and `completion`")
    if str(fields.values.get("label")).lower() == "false":  # As in data for KTO.
        raise Dropped("the reply is labelled as bad")
    kept = _tidied(turns, on_repair)
    while kept and kept[-1]["role"] != "assistant":
        kept.pop()
        on_repair("a last turn with no reply is removed")
    if not kept:
        raise Dropped("there is no reply")
    yield Conversation(check_prompt(kept))


def prompt(fields: Fields, on_repair: OnRepair) -> Iterator[Prompt]:
    """From any chat or ranked row: the conversation up to its last reply."""
    turns = _whole_conversation(fields)
    if not turns and not fields.has_column("prompt") and not fields.has_column("messages"):
        if not fields.has_column("text"):
            raise fields.lacking("`prompt` or `messages`")
        turns = turns_in(fields.get("text"), "user", "the text")
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    yield Prompt(check_prompt(_tidied(turns, on_repair)), fields.record)


def question(fields: Fields, on_repair: OnRepair) -> Iterator[Question]:
    [row] = conversation(fields, on_repair)
    # Beside a worked solution there may be the bare answer.
    bare = fields.values.get("answer") if "solution" in fields.values else None
    yield Question(check_prompt(row.messages[:-1]), as_text(bare, "the answer") or row.messages[-1]["content"])


def multiple_choice(fields: Fields, on_repair: OnRepair) -> Iterator[Choices]:
    if not fields.has_column("choices") or not fields.has_column("prompt"):
        raise fields.lacking("`query`, `choices` and `gold`")
    listed, labels = unpacked(fields.get("choices")), []
    if isinstance(listed, dict):  # As ARC is published.
        labels = as_list(listed.get("label", []), "the choices' labels")
        listed = listed.get("text")
    choices = [as_text(choice, "a choice").strip() for choice in as_list(listed, "`choices`")]
    if not (query := as_text(fields.get("prompt"), "the query")).strip():
        raise Dropped("the query is empty")
    if len(choices) < 2 or not all(choices):
        raise Dropped("a choice is empty, or there is only one")
    given = (fields.get("gold"), fields.values.get("answer"), fields.values.get("label"))
    gold = next((each for each in given if each is not None), None)
    place = _place(gold, choices, [as_text(label, "a label") for label in labels])
    if given[0] is None and isinstance(gold, str) and gold.isdigit() and gold in set(choices) - {choices[place]}:
        raise Malformed(f"the answer {brief(gold)} may be a choice's text or its number. Give its number as `gold`")
    yield Choices(query, choices, place)


def _place(gold: Any, choices: list[str], labels: list[str]) -> int:
    """A choice's label, its number from 0, its letter, or its text."""
    text = as_text(gold, "`gold`").strip()
    if text in labels[: len(choices)]:
        return labels.index(text)
    try:
        number = as_number(gold, "`gold`")
    except Malformed:
        for names in (list(ascii_uppercase[: len(choices)]), choices):
            if text in names:
                return names.index(text)
    else:
        if number in range(len(choices)) and not isinstance(gold, bool):
            return int(number)
    raise Malformed(f"`gold` should number one of the {len(choices)} choices, counting from 0, and is {brief(gold)}")
