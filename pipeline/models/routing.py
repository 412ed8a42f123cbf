"""The load-balancing loss of a mixture of experts (Fedus et al., 2021), as transformers defines it.

    router_loss = experts * sum over the experts of (fraction of tokens routed to it) * (its mean router probability)

Both factors are averaged over all layers. With an even load, the loss is the number of experts per token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig


class Routing(NamedTuple):
    """Each expert's token count and router probability, as [layers, experts], summed over some tokens."""

    assignments: Tensor
    probabilities: Tensor

    @classmethod
    def of(cls, router_logits: Sequence[Tensor], token_counts: Tensor, config: PreTrainedConfig) -> "Routing":
        """Sum over one forward pass. `token_counts` is zero for padding, and above one for a shared prefix."""
        assignments = []
        probabilities = []
        for logits in router_logits:
            probs = logits.flatten(0, -2).float().softmax(-1)
            chosen = probs.topk(config.num_experts_per_tok).indices
            assignments.append(token_counts @ torch.zeros_like(probs).scatter_(1, chosen, 1))
            probabilities.append(token_counts @ probs)
        return cls(torch.stack(assignments), torch.stack(probabilities))


def balancing_coefficient(config: PreTrainedConfig) -> float | None:
    """The weight of the load-balancing loss, or None if the model has none."""
    config = config.get_text_config()
    if not getattr(config, "num_experts_per_tok", None):
        return None
    return getattr(config, "router_aux_loss_coef", None)


def router_loss(assignments: Tensor, probabilities: Tensor, tokens: Tensor) -> Tensor:
    """The loss from sums over `tokens` tokens. It is linear in `probabilities`, so micro-batches' parts add up."""
    fractions = assignments.mean(0) / tokens
    mean_probabilities = probabilities.mean(0) / tokens
    return len(fractions) * (fractions @ mean_probabilities)
