"""Rows as token sequences that fit a model's context.

Each encoder also returns whether it truncated the row, or raises `Dropped`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from pipeline.config.sources import Layout
from pipeline.core.distributed import ProcessGroup
from pipeline.core.files import DataFile
from pipeline.data.chat_template import ChatTokenizer
from pipeline.data.layouts import read_rows
from pipeline.data.rows import Conversation, Message, Ranking, with_reply
from pipeline.data.stats import DataStats, Dropped

T = TypeVar("T")

_ROWS_AT_ONCE = 2**14


@dataclass(frozen=True)
class TokenSequence:
    """Token ids, and the positions, in order, whose output is wanted. At each, the target is the next token."""

    ids: np.ndarray
    loss_positions: np.ndarray

    @classmethod
    def for_lm(cls, ids: Sequence[int] | np.ndarray, prompt_length: int = 1) -> "TokenSequence":
        """Predict every token after the first `given`."""
        return cls(np.asarray(ids), np.arange(prompt_length - 1, len(ids) - 1))

    @classmethod
    def for_reward(cls, ids: Sequence[int] | np.ndarray, pad_id: int | None) -> "TokenSequence":
        """Read the last token that is not the pad token, as stock classifiers do, even where that token is EOS."""
        return cls(np.asarray(ids), np.flatnonzero(np.asarray(ids) != pad_id)[-1:])

    @property
    def inputs(self) -> np.ndarray:
        """Nothing after the last position read can change an output."""
        return self.ids[: self.loss_positions[-1] + 1 if len(self.loss_positions) else 1]


def read_examples(
    files: Iterable[DataFile],
    layout: Layout,
    encode: Callable[[Any], tuple[T, bool]],
    stats: DataStats,
    pg: ProcessGroup,
    limit: int | None = None,
) -> list[T]:
    """Every rank gets them all, and encodes a share."""

    def attempt(row: Any) -> tuple[T, bool] | str:
        try:
            return encode(row)
        except Dropped as reason:
            return str(reason)

    examples, rows = [], islice(read_rows(files, layout, stats), limit)
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        for result in pg.map(lambda share: list(map(attempt, share)), some, _ROWS_AT_ONCE):
            if isinstance(result, str):
                stats.drop_kept(result)
            else:
                examples.append(result[0])
                stats.truncated += result[1]
    return examples


def encode_prompt(chat: ChatTokenizer, messages: list[Message], room: int) -> tuple[int, ...]:
    ids = chat.prompt(messages)
    if len(ids) > room:
        raise Dropped(f"the prompt is longer than {room} tokens")
    return tuple(ids)


def encode_conversation(chat: ChatTokenizer, max_length: int, conversation: Conversation) -> tuple[TokenSequence, bool]:
    """A reply that is cut short gets no end of turn, so it does not teach the model to stop early."""
    encoded = chat.with_loss_mask(conversation.messages)
    read = np.flatnonzero(encoded.assistant[1:max_length]).astype(np.int32)
    if not len(read):
        raise Dropped(f"the prompt is longer than {max_length - 1} tokens")
    return TokenSequence(encoded.ids[:max_length], read), bool(encoded.assistant[max_length:].any())


@dataclass(frozen=True)
class RankedGroup:
    """The responses to one prompt."""

    rows: list[TokenSequence]
    preferred: np.ndarray  # [K, K], true where the first response is better than the second.

    @property
    def tokens(self) -> int:
        return sum(len(row.ids) for row in self.rows)


def encode_ranking(chat: ChatTokenizer, max_length: int, ranking: Ranking) -> tuple[RankedGroup, bool]:
    encode_prompt(chat, ranking.prompt, max_length - 1)
    whole = [chat.conversation(with_reply(ranking.prompt, response)) for response in ranking.responses]
    cut = [ids[:max_length] for ids in whole]
    scores = np.array(ranking.scores)
    preferred = (scores[:, None] > scores) & np.array([[one != other for other in cut] for one in cut])
    if not preferred.any():
        raise Dropped(f"the responses do not differ within {max_length} tokens")
    rows = [TokenSequence.for_reward(np.array(ids, dtype=np.int32), chat.tokenizer.pad_token_id) for ids in cut]
    return RankedGroup(rows, preferred), cut != whole
