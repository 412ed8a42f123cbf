"""The sizes of models and workloads, as far as they are known before anything runs."""

from dataclasses import dataclass, replace
from typing import Any, Self

_NAMES = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "width": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head"),
    "context": ("max_position_embeddings", "n_positions"),
    "vocab_size": ("vocab_size",),
}
_UNGATED = ("gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "opt", "bloom", "falcon", "phi")


@dataclass(frozen=True)
class Dimensions:
    layers: int
    width: int
    heads: int
    context: int
    vocab_size: int
    kv_width: int
    parameters: int  # Exact for Qwen3, Llama and GPT-2.

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self | None:
        """None where it leaves a size to transformers' defaults."""
        given = [next((config[key] for key in keys if config.get(key)), None) for keys in _NAMES.values()]
        if len(sizes := [each for each in given if isinstance(each, int)]) < len(given):
            return None
        layers, width, heads, context, vocab_size = sizes
        family, head_width = config.get("model_type"), config.get("head_dim") or width // heads
        kv_width = (config.get("num_key_value_heads") or heads) * head_width
        feed_forward = (2 if family in _UNGATED else 3) * width * (config.get("intermediate_size") or 4 * width)
        experts = config.get("num_local_experts") or config.get("num_experts") or 1
        block = 2 * width * (heads * head_width + kv_width) + experts * feed_forward + 2 * width
        block += 11 * width if family == "gpt2" else 2 * head_width if family == "qwen3" else 0  # Biases and norms.
        outer = vocab_size * width * (1 if config.get("tie_word_embeddings", True) else 2) + width
        outer += (context + 1) * width if family == "gpt2" else 0
        return cls(layers, width, heads, context, vocab_size, kv_width, outer + layers * block)


def forward_flops(parameters: int, layers: int, width: int, length: int) -> int:
    """For each token, as the PaLM paper counts them. The backward pass takes twice as many."""
    return 2 * parameters + 4 * layers * width * length


@dataclass(frozen=True)
class Shape:
    """What can be told of a stage's result before anything runs."""

    vocab_size: int | None = None
    context: int | None = None
    dimensions: Dimensions | None = None
    tokens: int | None = None  # Of a corpus.
    config: dict[str, Any] | None = None  # Of a model from outside the recipe.


@dataclass(frozen=True)
class Workload:
    """What a training stage asks of the hardware, for estimates. Rows are taken to be as long as they may be."""

    tokens: int | None
    length: int
    rows: int  # In one update.
    row_tokens: int
    passes: float = 3  # Forward passes' worth of work for each token.
    utilisation: float = 0.3  # The share of the hardware's peak that it is assumed to reach.
    trained: int = 1  # Models.
    frozen: int = 0
    sampled: int = 0  # Rows that are decoded at once.

    def in_pairs(self, counted_by_steps: bool) -> Self:
        """As if every row were a ranked pair. The size of the data has both replies in it already."""
        tokens = self.tokens and self.tokens * (2 if counted_by_steps else 1)
        return replace(self, tokens=tokens, row_tokens=2 * self.length)
