"""The sizes of models and workloads, as far as they are known before anything runs."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

_CONFIG_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "width": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head"),
    "context": ("max_position_embeddings", "n_positions"),
    "vocab_size": ("vocab_size",),
}
_PACKED_HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "lfm2_moe")
_FULL = "full_attention"
_SLIDING = "sliding_attention"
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
    lm_head_parameters: int  # Those of them in an LM head that is not tied to the embeddings.
    family: str | None
    query_width: int
    mlp_width: int  # Of all the MLPs that one token passes through in a layer.
    experts_per_token: int  # Zero in a dense model.
    experts: int  # In all its layers together.
    expert_width: int
    dense_mlp_widths: tuple[int, ...]  # Of each MLP that every token passes through, shared experts included.
    idle_parameters: int  # Those of the experts that a token is not routed to.
    windows: tuple[int, ...]  # For each layer that has a KV cache: its sliding window, or 0.
    has_plain_attention: bool  # Whether tokens meet only in softmax attention, as sequence parallelism needs.
    heads_divisor: int  # The greatest common divisor of its layers' head counts. In most models that is `heads`.
    linear_width: int  # Of the values in a layer of linear attention, or 0.
    state_bytes: int  # What those layers keep of a sequence that is being generated, in fp32.

    @property
    def packs(self) -> bool:
        """Whether its rows are expected to be packed. A worker checks."""
        return self.has_plain_attention or self.family in _PACKED_HYBRIDS

    def why_not_split(self, size: int) -> str | None:
        """Why its rows cannot be split among this many workers."""
        if self.heads % size:
            return f"it must divide the model's {self.heads} attention heads"
        if self.heads_divisor % size:
            return f"it must divide {self.heads_divisor}, as this model's layers have different numbers of heads"
        if size > 1 and not self.has_plain_attention:
            return "a model with linear attention or convolutions cannot be split"
        return None

    @property
    def kv_heads(self) -> int:
        return self.heads * self.kv_width // self.query_width

    @property
    def has_gated_mlp(self) -> bool:
        return self.family not in _UNGATED_MLP_FAMILIES

    @property
    def embedding_parameters(self) -> int:
        """With the LM head's."""
        return self.vocab_size * self.width + self.lm_head_parameters

    @property
    def expert_parameters(self) -> int:
        return self.experts * (3 if self.has_gated_mlp else 2) * self.width * self.expert_width

    @property
    def layer_expert_parameters(self) -> int:
        """Of one layer's experts, on average."""
        return self.expert_parameters // self.layers

    def split_kv_width(self, sequence_parallel: int) -> int:
        """KV heads are repeated until each worker of a group can have equally many."""
        return self.kv_width * math.lcm(self.kv_heads, sequence_parallel) // self.kv_heads

    def without_lm_head(self) -> Self:
        """A reward model or a critic on this backbone."""
        return replace(self, parameters=self.parameters - self.lm_head_parameters, lm_head_parameters=0)

    def forward_flops(self, length: int) -> int:
        """The forward FLOPs per token, as the PaLM paper counts them. The backward pass costs twice as much."""
        return 2 * (self.parameters - self.idle_parameters) + 4 * self.layers * self.query_width * length

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self | None:
        """Read a Hugging Face config. Return None if it leaves a dimension to transformers' defaults."""
        config = config | (config.get("text_config") or {})  # A multimodal model's language model.
        sizes = [_first_set(config, *keys) for keys in _CONFIG_KEYS.values()]
        if not all(size and isinstance(size, int) for size in sizes):
            return None
        layers, width, heads, context, vocab_size = sizes
        family = config.get("model_type")
        head_dim = config.get("head_dim") or width // heads
        query_width = heads * head_dim
        kv_width = (config.get("num_key_value_heads") or heads) * head_dim

        dense_width = _widest(config.get("intermediate_size") or 4 * width)
        experts = _first_set(config, "num_local_experts", "num_experts", "n_routed_experts")
        experts_per_token = 0
        expert_layers = 0
        mlp_width = dense_width
        if experts:
            experts_per_token = config.get("num_experts_per_tok") or 1
            expert_layers = _expert_layers(config, layers)
            mlp_width = _widest(config.get("moe_intermediate_size") or dense_width)
        shared_experts = config.get("n_shared_experts") or 0
        shared_width = config.get("shared_expert_intermediate_size") or shared_experts * mlp_width
        dense_mlp_widths = (dense_width,) * (layers - expert_layers)
        if shared_width:
            dense_mlp_widths += (shared_width,) * expert_layers
        mlp_widths = expert_layers * experts * mlp_width + sum(dense_mlp_widths)
        mlp_matrices = 2 if family in _UNGATED_MLP_FAMILIES else 3

        attention_and_norms = 2 * width * (query_width + kv_width) + 2 * width
        lm_head = vocab_size * width if _has_own_lm_head(config) else 0
        outside_blocks = vocab_size * width + lm_head + width
        if family == "gpt2":  # Its biases, and its position embeddings.
            attention_and_norms += 11 * width
            outside_blocks += (context + 1) * width
        elif family == "qwen3":  # The norms of its queries and keys.
            attention_and_norms += 2 * head_dim
        layer_types = _layer_types(config, layers)
        attention_layers = [kind for kind in layer_types if kind in (_FULL, _SLIDING)]
        window = config.get("sliding_window") or 0
        linear_width = _first_set(config, "linear_num_value_heads") * _first_set(config, "linear_value_head_dim")
        state_values = layer_types.count("linear_attention") * linear_width * _first_set(config, "linear_key_head_dim")
        return cls(
            layers=layers,
            width=width,
            heads=heads,
            context=context,
            vocab_size=vocab_size,
            kv_width=kv_width,
            parameters=outside_blocks + layers * attention_and_norms + mlp_matrices * width * mlp_widths,
            lm_head_parameters=lm_head,
            family=family,
            query_width=query_width,
            mlp_width=max(experts_per_token, 1) * mlp_width + shared_width,
            experts_per_token=experts_per_token,
            experts=expert_layers * experts,
            expert_width=mlp_width if experts else 0,
            dense_mlp_widths=dense_mlp_widths,
            idle_parameters=expert_layers * (experts - experts_per_token) * mlp_matrices * width * mlp_width,
            windows=tuple(window if kind == _SLIDING else 0 for kind in attention_layers),
            has_plain_attention=attention_layers == layer_types,
            heads_divisor=math.gcd(heads, *_other_head_counts(config)),
            linear_width=linear_width,
            state_bytes=4 * state_values,
        )


def _first_set(config: dict[str, Any], *keys: str) -> Any:
    """The value of the first of these keys that is set, or 0. Families have different names for one size."""
    return next((config[key] for key in keys if config.get(key)), 0)


def _has_own_lm_head(config: dict[str, Any]) -> bool:
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    return not config.get("tie_word_embeddings", True) and not is_classifier


def _other_head_counts(config: dict[str, Any]) -> list[int]:
    """Those of the layers that may not have `num_attention_heads`. The families each have their own key."""
    counts = [config.get("swa_num_attention_heads"), config.get("num_sliding_attention_heads")]
    counts += config.get("num_attention_heads_per_layer") or ()
    counts += [layer.get("num_attention_heads") for layer in (config.get("per_layer_config") or {}).values()]
    return [count for count in counts if count]


def _widest(width: int | list[int]) -> int:
    """Some configs give a width for each layer."""
    return max(width) if isinstance(width, list) else width


def _layer_types(config: dict[str, Any], layers: int) -> list[str]:
    """Configs that were saved before transformers had `layer_types` leave the pattern to the family."""
    if config.get("layer_types"):
        return list(config["layer_types"])
    if config.get("full_attn_idxs"):
        return [_FULL if layer in config["full_attn_idxs"] else "conv" for layer in range(layers)]
    interval = config.get("full_attention_interval")
    if interval:
        return ["linear_attention" if (layer + 1) % interval else _FULL for layer in range(layers)]
    if config.get("model_type") in ("mistral", "mixtral", "phi3"):
        return [_SLIDING] * layers
    period = 2 if config.get("model_type") == "gemma2" else config.get("sliding_window_pattern")
    if not isinstance(period, int):
        return [_FULL] * layers
    return [_SLIDING if (layer + 1) % period else _FULL for layer in range(layers)]


def _expert_layers(config: dict[str, Any], layers: int) -> int:
    """How many layers of a mixture have experts. The families each have their own way to make some layers dense."""
    if config.get("mlp_layer_types"):
        return sum(kind != "dense" for kind in config["mlp_layer_types"])
    first = _first_set(config, "first_k_dense_replace", "num_dense_layers")
    step = _first_set(config, "expert_layer_period", "decoder_sparse_step", "interleave_moe_layer_step") or 1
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
    has_chat_template: bool = True  # False only of a model that is known to have none.


@dataclass(frozen=True)
class Workload:
    """A training stage's workload, for time and memory estimates. Unmeasured rows have the maximum length."""

    tokens: int | None
    length: int
    rows: int  # Rows per optimizer step.
    row_tokens: int
    passes: float = 3  # Compute per token, in units of one forward pass, but for that of any reward model.
    critic_passes: float = 0  # Those of them that are a critic's, which is trained too.
    reference_role: str | None = None  # Of a frozen model with weights of its own, such as `teacher`.
    utilisation: float = 0.3  # The assumed model FLOPs utilisation (MFU).
    sampled: int = 0  # The number of sequences generated for one step.
    group_size: int = 1  # How many of them share a prompt.
    completion_tokens: int = 0  # The most that are generated for each.
    mean_row_tokens: float | None = None  # If the rows have been measured.
    equal_lengths: bool = False  # Whether every row has `length` tokens, so that rows are stacked and not packed.
    evaluated: bool = False  # Whether the model is evaluated while it trains.
    has_lm_head: bool = True  # A reward model has no logits over the vocabulary.

    @property
    def update_tokens(self) -> float:
        """The tokens in the global batch of one optimizer step."""
        return self.rows * (self.mean_row_tokens or self.row_tokens)

    @property
    def separate_rows(self) -> int:
        """Those that can go to different workers. A conversation is several if its template rewrites earlier turns."""
        return max(self.rows, math.floor(self.update_tokens / self.row_tokens))

    def in_pairs(self, counted_by_steps: bool) -> Self:
        """Return the workload when every row is a preference pair.

        A token count derived from steps is doubled. One derived from the data's size already includes both completions.
        """
        tokens = 2 * self.tokens if self.tokens and counted_by_steps else self.tokens
        return replace(self, tokens=tokens, row_tokens=2 * self.length)
