"""Encodes rows as token sequences that fit a model's context length.

A row encoder returns the example and whether it was truncated, or raises `Dropped`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from pipeline.config.sources import Layout
from pipeline.core import activity
from pipeline.core.distributed import ProcessGroup
from pipeline.core.files import DataFile
from pipeline.data.chat_template import ChatTokenizer
from pipeline.data.layouts import read_rows
from pipeline.data.rows import Conversation, Message, Ranking, with_reply
from pipeline.data.stats import DataStats, Dropped

T = TypeVar("T")

_ROWS_PER_CHUNK = 2**14


@dataclass(frozen=True)
class TokenSequence:
    """Token ids, and the loss mask as ascending positions. The target at each position is the next token."""

    ids: np.ndarray
    loss_positions: np.ndarray

    @classmethod
    def for_lm(cls, ids: Sequence[int] | np.ndarray, prompt_length: int = 1) -> "TokenSequence":
        """Build a sequence with a loss on every token after the first `prompt_length`."""
        return cls(np.asarray(ids), np.arange(prompt_length - 1, len(ids) - 1))

    @classmethod
    def for_reward(cls, ids: Sequence[int] | np.ndarray, pad_id: int | None) -> "TokenSequence":
        """Build a sequence scored at its last non-pad token, as Hugging Face classifiers do, even if pad is EOS."""
        return cls(np.asarray(ids), np.flatnonzero(np.asarray(ids) != pad_id)[-1:])

    @property
    def inputs(self) -> np.ndarray:
        """The ids up to the last loss position. In a causal model, later tokens cannot affect the outputs."""
        return self.ids[: self.loss_positions[-1] + 1 if len(self.loss_positions) else 1]


def read_examples(
    files: Iterable[DataFile],
    layout: Layout,
    encode: Callable[[Any], tuple[T, bool]],
    stats: DataStats,
    pg: ProcessGroup,
    limit: int | None = None,
) -> list[T]:
    """Read and encode rows. Each rank encodes a shard of them, and every rank gets all the examples."""

    def try_encode(row: Any) -> tuple[T, bool] | str:
        activity.tick()
        try:
            return encode(row)
        except Dropped as reason:
            return str(reason)

    examples, rows = [], islice(read_rows(files, layout, stats), limit)
    while chunk := list(islice(rows, _ROWS_PER_CHUNK)):
        for result in pg.map(lambda shard: list(map(try_encode, shard)), chunk, _ROWS_PER_CHUNK):
            if isinstance(result, str):
                stats.drop_kept(result)
            else:
                examples.append(result[0])
                stats.truncated += result[1]
    return examples


def encode_prompt(chat: ChatTokenizer, messages: list[Message], max_length: int) -> tuple[int, ...]:
    """Encode a prompt, or drop it if it is longer than `max_length` tokens."""
    ids = chat.prompt(messages, max_length)
    if len(ids) > max_length:
        raise Dropped(f"the prompt is longer than {max_length} tokens")
    return tuple(ids)


def encode_conversation(chat: ChatTokenizer, max_length: int, conversation: Conversation) -> tuple[TokenSequence, bool]:
    """Encode for SFT. A truncated reply gets no end-of-turn token, so it does not teach the model to stop early."""
    encoded = chat.with_loss_mask(conversation.messages, max_length)
    positions = np.flatnonzero(encoded.loss_mask[1:max_length]).astype(np.int32)
    if not len(positions):
        raise Dropped(f"the prompt is longer than {max_length - 1} tokens")
    return TokenSequence(encoded.ids[:max_length], positions), bool(encoded.loss_mask[max_length:].any())


@dataclass(frozen=True)
class RankedGroup:
    """The encoded responses to one prompt, and the preferences among them."""

    rows: list[TokenSequence]
    preferred: np.ndarray  # [K, K]; [i, j] is true if response i is preferred to response j.

    @property
    def tokens(self) -> int:
        return sum(len(row.ids) for row in self.rows)


def encode_ranking(chat: ChatTokenizer, max_length: int, ranking: Ranking) -> tuple[RankedGroup, bool]:
    """Encode the prompt with each response. Responses that are identical after truncation count as tied."""
    encode_prompt(chat, ranking.prompt, max_length - 1)
    full = [chat.conversation(with_reply(ranking.prompt, response), max_length) for response in ranking.responses]
    truncated = [ids[:max_length] for ids in full]
    scores = np.array(ranking.scores)
    preferred = (scores[:, None] > scores) & np.array([[one != other for other in truncated] for one in truncated])
    if not preferred.any():
        raise Dropped(f"the responses do not differ within {max_length} tokens")
    rows = [TokenSequence.for_reward(np.array(ids, dtype=np.int32), chat.tokenizer.pad_token_id) for ids in truncated]
    return RankedGroup(rows, preferred), truncated != full
