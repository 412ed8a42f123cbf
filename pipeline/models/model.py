"""A stock model as the stages use it: rows go in, and one number for each position that is read comes out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from pipeline.core.devices import to_device
from pipeline.data.sequences import TokenSequence
from pipeline.models.attention import DenseBatch, PackedSequences, supports_packing
from pipeline.models.chunked_loss import cross_entropy, token_logprobs

_CHUNK = 256  # Tokens whose logits exist at once, where no gradient is needed.


# Under ZeRO every rank must make every pass. One with no rows runs this, which reads nothing.
_FILLER = TokenSequence(np.zeros(1, dtype=np.int64), np.zeros(0, dtype=np.int64))


def split_by_sequence(outputs: Tensor, rows: Sequence[TokenSequence]) -> list[np.ndarray]:
    """A network's outputs, on the host, as one array for each row."""
    ends = np.cumsum([len(row.loss_positions) for row in rows])
    return np.split(outputs.detach().cpu().numpy(), ends)[:-1] if rows else []


class Model(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.hf_model = model

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def backbone(self, ids: Tensor, **options: Any) -> Tensor:
        return self.hf_model.base_model(ids, **options).last_hidden_state

    def _hidden(self, rows: Sequence[TokenSequence]) -> Tensor:
        """The trunk's output at the positions that are read, row after row, as [N, width]. No row sees another."""
        inputs, own = [row.inputs for row in rows], supports_packing(self.hf_model)
        longest = max(map(len, inputs))
        if own and any(len(each) < longest for each in inputs):
            backend = PackedSequences(inputs, self.device)
            places: np.ndarray = backend.places
            output = self.backbone(backend.ids, position_ids=backend.positions, use_cache=False, backend=backend)
        else:
            ids = np.stack([np.pad(each.astype(np.int64), (0, longest - len(each))) for each in inputs])
            places = np.arange(ids.size).reshape(ids.shape)
            output = self.backbone(
                to_device(ids, self.device), use_cache=False, **({"backend": DenseBatch()} if own else {})
            )
        wanted = np.concatenate([place[row.loss_positions] for place, row in zip(places, rows, strict=True)])
        return output.flatten(0, 1).index_select(0, to_device(wanted, self.device))


class LanguageModel(Model):
    """Any causal model, by its own forward pass. So its trunk ends in the logits, whatever it does to make them."""

    def backbone(self, ids: Tensor, **options: Any) -> Tensor:
        return self.hf_model(ids, **options).logits

    def last(self, ids: Tensor, **options: Any) -> Tensor:
        """The trunk's output at the end of each row."""
        return self.backbone(ids, logits_to_keep=1, **options)[:, -1]

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float()

    def forward(
        self, rows: Sequence[TokenSequence] | Callable[[nn.Module], Tensor], temperature: float | None = None
    ) -> Tensor:
        """With a temperature, each target's log-probability. Without, the cross-entropy summed over them all.

        A function in place of rows is lent the stock model, so that its pass too goes through the engine.
        """
        return (
            rows(self.hf_model) if callable(rows) else self._likelihoods(*self._hidden_and_targets(rows), temperature)
        )

    def _likelihoods(self, hidden: Tensor, targets: Tensor, temperature: float | None) -> Tensor:
        losses = F.cross_entropy(self.logits(hidden) / (temperature or 1), targets, reduction="none")
        return losses.sum() if temperature is None else -losses

    @torch.no_grad()
    def predictions(self, rows: Sequence[TokenSequence]) -> Tensor:
        """[N, 2]: each target's log-probability, and whether it is the likeliest token."""
        parts = []
        for hidden, targets in zip(*(each.split(_CHUNK) for each in self._hidden_and_targets(rows)), strict=True):
            logprobs = self.logits(hidden).log_softmax(-1)
            parts.append(torch.stack([logprobs.gather(1, targets[:, None])[:, 0], logprobs.argmax(-1) == targets], 1))
        return torch.cat(parts)

    def _hidden_and_targets(self, rows: Sequence[TokenSequence]) -> tuple[Tensor, Tensor]:
        rows = rows or [_FILLER]
        targets = np.concatenate([row.ids[row.loss_positions + 1] for row in rows]).astype(np.int64)
        return self._hidden(rows), to_device(targets, self.device)


class LinearHeadLM(LanguageModel):
    """One whose logits are known to be a plain product, so that they can be formed a few tokens at a time."""

    FAMILIES = ("gpt2", "gpt_neox", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")

    backbone = Model.backbone

    @property
    def head(self) -> nn.Parameter:
        return self.hf_model.get_output_embeddings().weight

    def last(self, ids: Tensor, **options: Any) -> Tensor:
        return self.backbone(ids, **options)[:, -1]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.hf_model.get_output_embeddings()(hidden).float()

    def _likelihoods(self, hidden: Tensor, targets: Tensor, temperature: float | None) -> Tensor:
        if temperature is None:
            return cross_entropy(hidden, self.head, targets)
        return token_logprobs(hidden, self.head, targets, temperature)


class ScoreModel(Model):
    """A reward model, or a critic. Stock score heads have no bias, so the config holds the offset."""

    def forward(self, rows: Sequence[TokenSequence]) -> Tensor:
        return self.logits(rows) - getattr(self.hf_model.config, "score_offset", 0.0)

    def logits(self, rows: Sequence[TokenSequence]) -> Tensor:
        """As plain transformers gives them."""
        return self.hf_model.score(self._hidden(rows or [_FILLER]))[:, 0].float()
