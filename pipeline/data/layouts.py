"""Records to rows."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from pipeline.data.account import Account, Dropped, Malformed
from pipeline.data.files import DataFile
from pipeline.data.readers import read_records
from pipeline.data.rows import Conversation, Document, Message, Prompt, Question, Ranking, with_reply

Layout = Literal["text", "chat", "ranked", "prompts", "answers"]


def _field(record: dict[str, Any], *names: str) -> Any:
    for name in names:
        if record.get(name) is not None:
            return record[name]
    raise Malformed(f"expected a column {' or '.join(names)}, and found {', '.join(record)}")


def _turns(value: Any) -> list[Message]:
    return [Message(role="user", content=value)] if isinstance(value, str) else value


def _document(record: dict[str, Any]) -> Document:
    return Document(_field(record, "text"))


def _prompt(record: dict[str, Any]) -> Prompt:
    return Prompt(_turns(_field(record, "prompt", "question")))


def _conversation(record: dict[str, Any]) -> Conversation:
    if "messages" in record:
        return Conversation(record["messages"])
    return Conversation(with_reply(_prompt(record).prompt, _field(record, "completion", "response", "answer")))


def _ranking(record: dict[str, Any]) -> Ranking:
    if "chosen" in record:
        return Ranking(_prompt(record).prompt, [record["chosen"], _field(record, "rejected")], [1, 0])
    if len(set(_field(record, "scores"))) < 2:
        raise Dropped("no response is preferred to another")
    return Ranking(_prompt(record).prompt, _field(record, "responses"), _field(record, "scores"))


def _question(record: dict[str, Any]) -> Question:
    return Question(_prompt(record).prompt, _field(record, "answer"))


_PARSERS: dict[Layout, Callable[[dict[str, Any]], Any]] = {
    "text": _document,
    "chat": _conversation,
    "ranked": _ranking,
    "prompts": _prompt,
    "answers": _question,
}


def read_rows(files: Iterable[DataFile], layout: Layout, account: Account) -> Iterator[Any]:
    for file in files:
        for where, record in read_records(file):
            try:
                if isinstance(record, Malformed):
                    raise record
                row = _PARSERS[layout](record | {ours: record.get(theirs) for ours, theirs in file.columns.items()})
            except Malformed as error:
                account.malformed(f"{file.path}, {where}", str(error))
            except Dropped as reason:
                account.dropped[str(reason)] += 1
            else:
                account.kept += 1
                yield row
