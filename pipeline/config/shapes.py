"""The sizes of models and workloads, as far as they are known before anything runs."""

from dataclasses import dataclass, replace
from typing import Any, Self

_CONFIG_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "width": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head"),
    "context": ("max_position_embeddings", "n_positions"),
    "vocab_size": ("vocab_size",),
}
_UNGATED_MLP_FAMILIES = ("gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "opt", "bloom", "falcon", "phi")


@dataclass(frozen=True)
class Dimensions:
    """A transformer's dimensions and parameter count."""

    layers: int
    width: int
    heads: int
    context: int
    vocab_size: int
    kv_width: int
    parameters: int  # Exact for Qwen3, Llama and GPT-2.
    family: str | None
    query_width: int
    mlp_width: int  # Of all the MLPs that one token passes through in a layer.
    experts_per_token: int  # Zero in a dense model.
    idle_parameters: int  # Those of the experts that a token is not routed to.

    @property
    def has_gated_mlp(self) -> bool:
        return self.family not in _UNGATED_MLP_FAMILIES

    def forward_flops(self, length: int) -> int:
        """The forward FLOPs per token, as the PaLM paper counts them. The backward pass costs twice as much."""
        return 2 * (self.parameters - self.idle_parameters) + 4 * self.layers * self.query_width * length

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self | None:
        """Read a Hugging Face config. Return None if it leaves a dimension to transformers' defaults."""
        config = config | (config.get("text_config") or {})  # A multimodal model's language model.
        given = [next((config[key] for key in keys if config.get(key)), None) for keys in _CONFIG_KEYS.values()]
        if len(sizes := [size for size in given if isinstance(size, int)]) < len(given):
            return None
        layers, width, heads, context, vocab_size = sizes
        family, head_dim = config.get("model_type"), config.get("head_dim") or width // heads
        kv_width = (config.get("num_key_value_heads") or heads) * head_dim
        experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts") or 0
        active = (config.get("num_experts_per_tok") or 1) if experts else 0
        dense_width = config.get("intermediate_size") or 4 * width
        dense_width = max(dense_width) if isinstance(dense_width, list) else dense_width
        mlp_width = (experts and config.get("moe_intermediate_size")) or dense_width
        mlp_width = max(mlp_width) if isinstance(mlp_width, list) else mlp_width
        shared_width = (
            config.get("shared_expert_intermediate_size") or (config.get("n_shared_experts") or 0) * mlp_width
        )
        matrices = 2 if family in _UNGATED_MLP_FAMILIES else 3
        expert_layers = _expert_layers(config, layers) if experts else 0
        mlp_widths = expert_layers * (experts * mlp_width + shared_width) + (layers - expert_layers) * dense_width
        block = 2 * width * (heads * head_dim + kv_width) + 2 * width
        block += 11 * width if family == "gpt2" else 2 * head_dim if family == "qwen3" else 0  # Biases and norms.
        outside_blocks = vocab_size * width * (1 if config.get("tie_word_embeddings", True) else 2) + width
        outside_blocks += (context + 1) * width if family == "gpt2" else 0
        parameters = outside_blocks + layers * block + matrices * width * mlp_widths
        active_width = (active or 1) * mlp_width + shared_width
        return cls(
            layers,
            width,
            heads,
            context,
            vocab_size,
            kv_width,
            parameters,
            family,
            heads * head_dim,
            active_width,
            active,
            idle_parameters=expert_layers * (experts - active) * matrices * width * mlp_width,
        )


def _expert_layers(config: dict[str, Any], layers: int) -> int:
    """How many layers of a mixture have experts. The families each have their own way to make some layers dense."""
    if kinds := config.get("mlp_layer_types"):
        return sum(kind != "dense" for kind in kinds)
    first = config.get("first_k_dense_replace") or config.get("num_dense_layers") or 0
    step = config.get("decoder_sparse_step") or config.get("interleave_moe_layer_step") or 1
    step = config.get("expert_layer_period") or step
    dense = config.get("mlp_only_layers") or ()
    return sum((layer + 1) % step == 0 and layer not in dense for layer in range(first, layers))


@dataclass(frozen=True)
class Shape:
    """What is known about a stage's output before anything runs."""

    vocab_size: int | None = None
    context: int | None = None
    dimensions: Dimensions | None = None
    tokens: int | None = None  # The size of a corpus.
    config: dict[str, Any] | None = None  # The Hugging Face config of a model from outside the recipe.


@dataclass(frozen=True)
class Workload:
    """A training stage's workload, for time and memory estimates. Unmeasured rows have the maximum length."""

    tokens: int | None
    length: int
    rows: int  # Rows per optimizer step.
    row_tokens: int
    passes: float = 3  # Compute per token, in units of one forward pass.
    utilisation: float = 0.3  # The assumed model FLOPs utilisation (MFU).
    trained: int = 1  # The number of trained models.
    frozen: int = 0  # The number of frozen models.
    sampled: int = 0  # The number of sequences generated at once.
    evaluated: bool = False  # Whether the model is evaluated while it trains.
    has_lm_head: bool = True  # A reward model has no logits over the vocabulary.

    def in_pairs(self, counted_by_steps: bool) -> Self:
        """Return the workload when every row is a preference pair.

        A token count derived from steps is doubled. One derived from the data's size already includes both completions.
        """
        tokens = self.tokens and self.tokens * (2 if counted_by_steps else 1)
        return replace(self, tokens=tokens, row_tokens=2 * self.length)
