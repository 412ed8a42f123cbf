"""The packed batch: what every stage gives a model for one forward pass.

Shapes: B rows of L tokens, N loss positions, S sequences.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pipeline.core.devices import to_device
from pipeline.data.packing import Packing
from pipeline.data.sequences import TokenSequence
from pipeline.models.attention import AttentionBackend


@dataclass(frozen=True)
class PackedBatch:
    """Sequences on the device. A model maps it to [N] outputs: each sequence's loss positions, end to end.

    It may have no sequences, since under ZeRO every rank must run every micro-batch.
    """

    sequences: Sequence[TokenSequence]
    packing: Packing
    attention: AttentionBackend | None  # None for a model that keeps transformers' attention.
    device: torch.device
    fixed_size: bool = False  # Whether it is padded to one of the sizes that the blocks are compiled for.

    @cached_property
    def ids(self) -> Tensor:
        """[B, L]"""
        return to_device(self.packing.ids, self.device)

    @cached_property
    def positions(self) -> Tensor:
        """[1, L]"""
        return to_device(self.packing.positions[None], self.device)

    @cached_property
    def targets(self) -> Tensor:
        """[N], the token after each loss position."""
        return self._concatenated([sequence.ids[sequence.loss_positions + 1] for sequence in self.sequences])

    @cached_property
    def lengths(self) -> list[int]:
        """How many loss positions each sequence has."""
        return [len(sequence.loss_positions) for sequence in self.sequences]

    @cached_property
    def sequence_indices(self) -> Tensor:
        """[N], the sequence that each loss position belongs to."""
        return to_device(np.arange(len(self.lengths)).repeat(self.lengths), self.device)

    @cached_property
    def token_counts(self) -> Tensor:
        """[B * L], how many sequences each token is in: zero for padding, and more than one for a shared prefix."""
        counts = np.zeros(self.packing.ids.size, np.float32)
        for indices in self.packing.token_indices:
            counts[indices] += 1
        return to_device(counts, self.device)

    def at_loss_positions(self, outputs: Tensor) -> Tensor:
        """Select [N, ...] from [B, L, ...]."""
        outputs = outputs.flatten(0, 1)
        if self.packing.is_dense and sum(self.lengths) == len(outputs):
            return outputs
        pairs = zip(self.packing.token_indices, self.sequences, strict=True)
        loss_indices = [indices[sequence.loss_positions] for indices, sequence in pairs]
        return outputs.index_select(0, self._concatenated(loss_indices))

    def sum_by_sequence(self, outputs: Tensor) -> Tensor:
        """Sum [N] to [S]."""
        return outputs.new_zeros(len(self.sequences)).index_add(0, self.sequence_indices, outputs)

    def _concatenated(self, parts: list[np.ndarray]) -> Tensor:
        return to_device(np.concatenate([np.zeros(0, np.int64), *parts], dtype=np.int64), self.device)
