"""Wrappers around a stock Hugging Face model, which map token sequences to one output per loss position."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from pipeline.core.devices import to_device
from pipeline.data.sequences import TokenSequence
from pipeline.models.attention import DenseBatch, PackedSequences, supports_packing
from pipeline.models.chunked_loss import Head, LogitTransform, cross_entropy, token_logprobs
from pipeline.models.routing import Routing

RouterLogits = Sequence[Tensor] | None  # One for each layer that has experts, if they were asked for.

_CHUNK_TOKENS = 256  # Tokens whose logits are materialised at once when no gradient is needed.

# Under ZeRO every rank must run every micro-batch. A rank with no data runs this, which has no loss positions.
_DUMMY_SEQUENCE = TokenSequence(np.zeros(1, dtype=np.int64), np.zeros(0, dtype=np.int64))


def split_by_sequence(outputs: Tensor, sequences: Sequence[TokenSequence]) -> list[np.ndarray]:
    """Copy a model's flat outputs to the host, and split them into one array per sequence."""
    ends = np.cumsum([len(sequence.loss_positions) for sequence in sequences])
    return np.split(outputs.detach().cpu().numpy(), ends)[:-1] if sequences else []


class Model(nn.Module):
    """The base wrapper. It batches sequences, packed or padded, and runs the backbone on them."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.hf_model = model
        # While this is a list, each forward pass with gradients adds what a mixture of experts' routers did.
        self.routings: list[Routing] | None = None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def backbone(self, ids: Tensor, **options: Any) -> tuple[Tensor, RouterLogits]:
        output = self.hf_model.base_model(ids, **options)
        return output.last_hidden_state, output.get("router_logits")

    def _hidden(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """The backbone's output at the loss positions, as [N, width]. No sequence attends to another."""
        inputs, can_pack = [sequence.inputs for sequence in sequences], supports_packing(self.hf_model)
        longest = max(map(len, inputs))
        token_indices: np.ndarray
        options: dict[str, Any] = {"use_cache": False}
        if can_pack and any(len(tokens) < longest for tokens in inputs):
            backend = PackedSequences(inputs, self.device)
            ids, token_indices = backend.ids, backend.token_indices
            options |= {"position_ids": backend.positions, "backend": backend}
        else:
            padded = np.stack([np.pad(tokens.astype(np.int64), (0, longest - len(tokens))) for tokens in inputs])
            ids, token_indices = to_device(padded, self.device), np.arange(padded.size).reshape(padded.shape)
            options |= {"backend": DenseBatch()} if can_pack else {}
        routings = self.routings if torch.is_grad_enabled() else None
        options |= {} if routings is None else {"output_router_logits": True}
        output, router_logits = self.backbone(ids, **options)
        rows = list(zip(token_indices, sequences, strict=True))
        if routings is not None and router_logits:
            tokens = np.concatenate([indices[: len(sequence.inputs)] for indices, sequence in rows])
            counts = np.bincount(tokens, minlength=ids.numel()) * (sequences[0] is not _DUMMY_SEQUENCE)
            token_counts = to_device(counts.astype(np.float32), self.device)
            routings.append(Routing.of(router_logits, token_counts, self.hf_model.config.get_text_config()))
        loss_indices = np.concatenate([indices[sequence.loss_positions] for indices, sequence in rows])
        return output.flatten(0, 1).index_select(0, to_device(loss_indices, self.device))


class LanguageModel(Model):
    """Any causal language model, run by its own forward pass. Its `backbone` therefore includes the LM head."""

    def backbone(self, ids: Tensor, **options: Any) -> tuple[Tensor, RouterLogits]:
        output = self.hf_model(ids, **options)
        return output.logits, output.get("router_logits")

    def last_hidden(self, ids: Tensor, ends: Tensor | None = None, **options: Any) -> Tensor:
        """The backbone's output at each sequence's last token. If they are packed in one row, `ends` locates those."""
        if ends is None:
            return self.backbone(ids, logits_to_keep=1, **options)[0][:, -1]
        return self.backbone(ids, logits_to_keep=ends, **options)[0][0]

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.float()

    def forward(self, sequences: Sequence[TokenSequence], temperature: float | None = None) -> Tensor:
        """Return each target's log-probability at `temperature` or, if that is None, the summed cross-entropy."""
        return self._likelihoods(*self._hidden_and_targets(sequences), temperature)

    def _likelihoods(self, hidden: Tensor, targets: Tensor, temperature: float | None) -> Tensor:
        losses = F.cross_entropy(self.logits(hidden) / (temperature or 1), targets, reduction="none")
        return losses.sum() if temperature is None else -losses

    @torch.no_grad()
    def predictions(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Return [N, 2]: each target's log-probability, and whether it is the greedy (argmax) token."""
        parts = []
        chunks = (tensor.split(_CHUNK_TOKENS) for tensor in self._hidden_and_targets(sequences))
        for hidden, targets in zip(*chunks, strict=True):
            logprobs = self.logits(hidden).log_softmax(-1)
            parts.append(torch.stack([logprobs.gather(1, targets[:, None])[:, 0], logprobs.argmax(-1) == targets], 1))
        return torch.cat(parts)

    def _hidden_and_targets(self, sequences: Sequence[TokenSequence]) -> tuple[Tensor, Tensor]:
        sequences = sequences or [_DUMMY_SEQUENCE]
        targets = np.concatenate([sequence.ids[sequence.loss_positions + 1] for sequence in sequences]).astype(np.int64)
        return self._hidden(sequences), to_device(targets, self.device)


class LinearHeadLM(LanguageModel):
    """A language model whose head is a linear layer, so that its logits can be computed in chunks of tokens."""

    backbone = Model.backbone

    def __init__(self, model: PreTrainedModel, transform: LogitTransform) -> None:
        super().__init__(model)
        self._transform = transform

    def last_hidden(self, ids: Tensor, ends: Tensor | None = None, **options: Any) -> Tensor:
        hidden = self.backbone(ids, **options)[0]
        return hidden[:, -1] if ends is None else hidden[0, ends]

    def logits(self, hidden: Tensor) -> Tensor:
        layer = self.hf_model.get_output_embeddings()
        return self._transform.apply_(layer(hidden.to(layer.weight.dtype)).float())

    def _likelihoods(self, hidden: Tensor, targets: Tensor, temperature: float | None) -> Tensor:
        layer = self.hf_model.get_output_embeddings()
        head, hidden = Head(layer.weight, layer.bias, self._transform), hidden.to(layer.weight.dtype)
        if temperature is None:
            return cross_entropy(hidden, head, targets)
        return token_logprobs(hidden, head, targets, temperature)


class ScoreModel(Model):
    """A reward model or a critic (value model). Stock score heads have no bias, so the config holds the offset."""

    def forward(self, sequences: Sequence[TokenSequence]) -> Tensor:
        return self.logits(sequences) - getattr(self.hf_model.config, "score_offset", 0.0)

    def logits(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """The raw scores without the offset, as transformers returns them."""
        return self.hf_model.score(self._hidden(sequences or [_DUMMY_SEQUENCE]))[:, 0].float()
