"""Finding the turn tokens that a base model has embeddings for, but was never trained on.

Such rows only ever got the gradient that every unseen token gets, or were set to one value on purpose. So they are
copies of each other, and under frozen embeddings the model cannot tell the end of a turn from any of them.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.stats import Dropped
from pipeline.data.tokenizer import ChatTokenizer

_SAME_DIRECTION = 0.995  # The cosine above which two rows are copies.
_NEGLIGIBLE_NORM = 0.01  # Relative to the median row's.


def turn_tokens(chat: ChatTokenizer) -> list[int]:
    """The added tokens that the chat template puts around a plain exchange."""
    try:
        ids = chat.conversation([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    except Dropped:
        return []
    return sorted(set(ids) & chat.tokenizer.added_tokens_decoder.keys())


def untrained(tokens: Sequence[int], embeddings: Tensor) -> list[int]:
    """The tokens whose embedding is nearly zero, or a copy of another token's."""
    norms = embeddings.norm(dim=1)
    untrained_tokens = []
    for token in tokens:
        if token >= len(embeddings):
            continue
        cosines = embeddings @ F.normalize(embeddings[token], dim=0) / norms.clamp(min=torch.finfo().tiny)
        if norms[token] < _NEGLIGIBLE_NORM * norms.median() or (cosines > _SAME_DIRECTION).sum() > 1:
            untrained_tokens.append(token)
    return untrained_tokens
