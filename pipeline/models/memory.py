"""Estimates of a worker's training memory, in bytes. `auto` settings follow them, and `baton plan` reports them.

The limits that decide how much memory a kernel takes are here too, since this file imports no torch.
"""

import math
from dataclasses import dataclass

from pipeline.config.resources import Resources
from pipeline.config.shapes import Dimensions, Workload

MAX_BUCKET_NUMEL = 10**8  # Of DeepSpeed's buffers for gradient reduction.
GENERATION_BATCH_FACTOR = 8  # Generation's batch, in training micro-batches.
FUSED_NORM_FAMILIES = ("qwen3", "qwen3_moe", "qwen2", "qwen2_moe", "llama", "mistral", "smollm3", "phi3")

# A worker's fixed overhead: the imported libraries on CPU, and the CUDA context with NCCL's buffers on a GPU.
_PROCESS_BYTES = 0.7e9
_CUDA_BYTES = 2e9
_CPU_ACTIVATION_BYTES = 2**30  # The activation budget on CPU.
_GPU_BUDGET = 0.75  # The rest of a GPU's memory is left for fragmentation, and for the estimate's error.
_ADAPTER_FRACTION = 0.02  # A generous estimate of a LoRA adapter's size, relative to the model's.
_QK_NORM_FAMILIES = ("qwen3", "qwen3_moe", "gemma3_text", "olmo2", "olmo3", "olmoe")
_FOUR_NORM_FAMILIES = ("gemma2", "gemma3_text")


def loss_chunk_tokens(vocab_size: int, on_gpu: bool) -> int:
    """The tokens in a chunk of the loss. A GPU needs thousands, since each chunk adds to the whole head's gradient."""
    logits = 2**30 if on_gpu else 2**22
    return max(logits // vocab_size // 256, 1) * 256


@dataclass(frozen=True)
class MemoryFootprint:
    """The memory that one worker needs, and the ZeRO stage and micro-batch size that fit."""

    dims: Dimensions
    workload: Workload
    workers: int
    precision: str
    resources: Resources
    gpu_bytes: float | None  # None on CPU.
    adapted: bool = False  # Whether only a LoRA adapter is trained.

    @property
    def zero(self) -> int:
        """The configured ZeRO stage, or else the lowest at which the model state fits in a third of GPU memory."""
        if self.resources.zero:
            return self.resources.zero
        if not self.gpu_bytes or self.workers == 1:  # With one worker, there is nothing to shard.
            return 1
        for zero in (1, 2):
            if self.state(zero) < self.gpu_bytes / 3:
                return zero
        return 3

    def micro_batch(self, zero: int) -> int:
        """The configured micro-batch size, or else the number of rows that fit in the activation budget."""
        if self.resources.micro_batch:
            return self.resources.micro_batch
        budget: float = _CPU_ACTIVATION_BYTES
        if self.gpu_bytes:
            budget = _GPU_BUDGET * self.gpu_bytes - self.overhead - self.state(zero) - self._loss_bytes(math.inf)
        generation = GENERATION_BATCH_FACTOR * self._generation_row_bytes if self.workload.sampled else 0
        return max(1, int(budget // max(self._training_row_bytes, generation)))

    def peak(self, zero: int) -> float:
        """The peak of the tensors: what is always there, plus the most that one phase of a step adds to it."""
        micro_batch = self.micro_batch(zero)
        rows = min(micro_batch, self._rows_per_worker)
        backward = rows * self._training_row_bytes + self._loss_bytes(rows * self.workload.row_tokens)
        # DeepSpeed reduces the gradients in the model's precision, all at once under ZeRO 1.
        reduced = self.trained * self._value_bytes if self.resources.on_deepspeed else 0
        optimizer_step = reduced if zero == 1 else reduced / self.workers
        sampled = min(GENERATION_BATCH_FACTOR * micro_batch, math.ceil(self.workload.sampled / self.workers))
        return self.state(zero) + max(backward, optimizer_step, sampled * self._generation_row_bytes)

    @property
    def rows_per_reduction(self) -> int:
        """ZeRO 1 reduces the gradients once an update, and the later stages once a micro-batch."""
        if self.zero == 1:
            return self._rows_per_worker
        return min(self._rows_per_worker, self.micro_batch(self.zero))

    @property
    def _rows_per_worker(self) -> int:
        return math.ceil(self.workload.rows / self.workers)

    @property
    def overhead(self) -> float:
        """What a worker takes beside its tensors."""
        return _CUDA_BYTES if self.gpu_bytes else _PROCESS_BYTES

    def state(self, zero: int) -> float:
        """Every model's weights, plus each trained one's fp32 gradients, master weights, Adam moments and buffers."""
        copies: float = self.workload.trained + self.workload.frozen
        if self._is_sharded(zero):
            copies /= self.workers
            if self.workload.sampled or self.workload.evaluated:
                copies += 1  # Generation and evaluation run on an unsharded replica.
        weights = copies * self.dims.parameters * self._value_bytes
        gradients = 4 * self.trained / (self.workers if zero >= 2 else 1)
        optimizer = 0 if self.resources.offload_optimizer else 12 * self.trained / self.workers
        return weights + self.workload.trained * (gradients + optimizer + self._buffer_bytes(zero))

    @property
    def trained(self) -> float:
        """The number of trainable parameters in one model."""
        return self.dims.parameters * (_ADAPTER_FRACTION if self.adapted else 1)

    @property
    def _value_bytes(self) -> int:
        return 2 if self.precision == "bf16" else 4

    def _is_sharded(self, zero: int) -> bool:
        return zero == 3 and self.resources.on_deepspeed

    def _buffer_bytes(self, zero: int) -> float:
        """DeepSpeed's buckets and, under ZeRO 3, the largest parameter and its gradient, which are gathered whole."""
        if not self.resources.on_deepspeed:
            return 0
        numel = min(self.dims.parameters, MAX_BUCKET_NUMEL) * (2 if self.gpu_bytes else 1)
        if zero == 3:
            numel += 2 * self.dims.vocab_size * self.dims.width
        return numel * self._value_bytes

    @property
    def _training_row_bytes(self) -> float:
        """The activations that one row keeps for the backward pass."""
        dims = self.dims
        block_input = dims.width * self._value_bytes
        if self.resources.activation_checkpointing:
            per_token = dims.layers * block_input + self._layer_activations
        else:
            per_token = dims.layers * self._layer_activations
        return self.workload.row_tokens * (per_token + 4 * block_input)

    @property
    def _layer_activations(self) -> float:
        """The bytes that one layer saves for each token."""
        dims = self.dims
        normed = dims.width * (4 if dims.family in _FOUR_NORM_FAMILIES else 2)
        if dims.family in _QK_NORM_FAMILIES:
            normed += dims.query_width + dims.kv_width
        # A stock RMSNorm saves its input and its normalised value, in fp32. LayerNorm is fused too.
        is_fused = (bool(self.gpu_bytes) and dims.family in FUSED_NORM_FAMILIES) or not dims.has_gated_mlp
        norms = normed * (self._value_bytes if is_fused else 8)
        attention = 2 * dims.query_width + 2 * (dims.kv_width if self.gpu_bytes else 2 * dims.query_width)
        mlp = dims.mlp_width * (4 if dims.has_gated_mlp else 5) + 2 * dims.experts_per_token * dims.width
        return norms + (2 * dims.width + attention + mlp) * self._value_bytes

    def _loss_bytes(self, tokens: float) -> float:
        """One chunk of logits, and the LM head's gradient, which is accumulated in fp32."""
        if not self.workload.has_lm_head:
            return 0
        vocab_size = self.dims.vocab_size
        logits = min(tokens, loss_chunk_tokens(vocab_size, bool(self.gpu_bytes))) * vocab_size * self._value_bytes
        head = 0 if self.adapted else vocab_size * self.dims.width
        plain_softmax = 0 if self.gpu_bytes else 8 * logits / self._value_bytes
        return 4 * head + max(logits + plain_softmax, head * self._value_bytes)

    @property
    def _generation_row_bytes(self) -> float:
        """One row's KV cache, which on CPU is in fp32, with its part of a prefill and its logits."""
        dims = self.dims
        kv_cache = 2 * dims.layers * dims.kv_width * (self._value_bytes if self.gpu_bytes else 4)
        return self.workload.length * (kv_cache + dims.mlp_width * self._value_bytes) + 16 * dims.vocab_size
