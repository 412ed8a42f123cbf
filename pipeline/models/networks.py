"""A stock model as the stages use it: rows go in, and one number for each position that is read comes out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pipeline.models.attention import hidden_states
from pipeline.models.chunked_head import cross_entropy, token_logprobs
from pipeline.models.transfer import to_device


@dataclass(frozen=True)
class Row:
    """Token ids, and the positions, in order, whose output is wanted. At each, the target is the next token."""

    ids: np.ndarray
    read: np.ndarray

    @classmethod
    def continuing(cls, ids: Sequence[int] | np.ndarray, given: int = 1) -> "Row":
        """Predict every token after the first `given`."""
        return cls(np.asarray(ids), np.arange(given - 1, len(ids) - 1))

    @classmethod
    def to_score(cls, ids: Sequence[int] | np.ndarray, pad_id: int | None) -> "Row":
        """Read the last token that is not the pad token, as stock classifiers do, even where that token is EOS."""
        return cls(np.asarray(ids), np.flatnonzero(np.asarray(ids) != pad_id)[-1:])

    @property
    def inputs(self) -> np.ndarray:
        """Nothing after the last position read can change an output."""
        return self.ids[: self.read[-1] + 1 if len(self.read) else 1]


# Under ZeRO every rank must make every pass. One with no rows runs this, which reads nothing.
_FILLER = Row(np.zeros(1, dtype=np.int64), np.zeros(0, dtype=np.int64))


def by_row(outputs: Tensor, rows: Sequence[Row]) -> list[np.ndarray]:
    """A network's outputs, on the host, as one array for each row."""
    ends = np.cumsum([len(row.read) for row in rows])
    return np.split(outputs.detach().cpu().numpy(), ends)[:-1] if rows else []


class Network(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def _hidden(self, rows: Sequence[Row]) -> Tensor:
        return hidden_states(self.model, [row.inputs for row in rows], [row.read for row in rows])


class LanguageModel(Network):
    @property
    def head(self) -> nn.Parameter:
        return self.model.get_output_embeddings().weight

    def forward(self, rows: Sequence[Row], temperature: float | None = None) -> Tensor:
        """With a temperature, each target's log-probability. Without, the cross-entropy summed over them all."""
        rows = rows or [_FILLER]
        hidden = self._hidden(rows)
        targets = to_device(np.concatenate([row.ids[row.read + 1] for row in rows]).astype(np.int64), self.device)
        if temperature is None:
            return cross_entropy(hidden, self.head, targets)
        return token_logprobs(hidden, self.head, targets, temperature)


class Scorer(Network):
    """A reward model, or a critic. Stock score heads have no bias, so the config holds the offset."""

    def forward(self, rows: Sequence[Row]) -> Tensor:
        scores = self.model.score(self._hidden(rows or [_FILLER]))[:, 0].float()
        return scores - getattr(self.model.config, "score_offset", 0.0)
