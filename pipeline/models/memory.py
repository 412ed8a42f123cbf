"""Estimates of a worker's memory under a layout, in bytes. pipeline/training/ladder.py chooses layouts by them.

The limits that decide how much memory a kernel takes are here too, since this file imports no torch.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, fields, replace
from typing import Self

from pipeline.config.shapes import Dimensions, Workload
from pipeline.core.hardware import Hardware
from pipeline.models.sizes import StageModels

MAX_BUCKET_NUMEL = 10**8  # Of DeepSpeed's buffers for gradient reduction.
PAGE = 64  # The tokens in a page of the KV cache. Of 32, 64 and 128, this is the fastest on an H100.
PREFILL_TOKENS = 2048  # The most in one pass.
MAX_DECODE_BATCH = 512
HOST_KV_BYTES = 2 * 2**30  # The KV cache's limit on CPU.
# In a micro-batch. More would keep a GPU no busier, and the host's work on the block mask grows with the square.
MAX_PACKED_TOKENS = 2**16
MAX_VERSIONS_SHARE = 1 / 16  # Of a GPU, for the copies of the weights that a lag needs. Larger ones go to the host.
FUSED_NORM_FAMILIES = ("qwen3", "qwen3_moe", "qwen2", "qwen2_moe", "llama", "mistral", "smollm3", "phi3")

# A worker's fixed overhead: the imported libraries on CPU, and the CUDA context with NCCL's buffers on a GPU.
_PROCESS_BYTES = 0.7e9
_CUDA_BYTES = 2e9
_KV_SHARE = 0.85  # Of the free memory. The rest is for a pass's activations and logits.
_KV_SLACK = 1.5  # The cache grows by doubling, so it ends at once to twice what its rows need.
_MIN_DECODE_BATCH = 4  # The KV cache must hold this many rows of full length. It takes more if memory is free.
_LONGEST_UNTILED = 16_384
_TILE_TOKENS = 8192
# For each of a token's values in linear attention, as counted on plain torch's delta rule.
_LINEAR_SAVED_BYTES = 22  # What a layer saves, beyond what softmax attention would.
_LINEAR_WORKING_BYTES = 42  # What the backward pass recomputes, in one layer at a time.
_QK_NORM_FAMILIES = ("qwen3", "qwen3_moe", "gemma3_text", "olmo2", "olmo3", "olmoe")
_FOUR_NORM_FAMILIES = ("gemma2", "gemma3_text")


def loss_chunk_tokens(vocab_size: int, on_gpu: bool) -> int:
    """The tokens in a chunk of the loss. A GPU needs thousands, since each chunk adds to the whole head's gradient."""
    logits = 2**30 if on_gpu else 2**22
    return max(logits // vocab_size // 256, 1) * 256


def mlp_tiles(tokens: int) -> int:
    """Into how many tiles the MLP is cut, if it is tiled, on a worker that holds this many tokens of a row."""
    return math.ceil(tokens / _TILE_TOKENS) if tokens > _LONGEST_UNTILED else 1


def kv_share(free_bytes: float) -> int:
    """What the KV cache may take. It is rounded down to three bits, so that two runs seldom differ in it."""
    share = int(_KV_SHARE * max(free_bytes, 0))
    dropped_bits = max(share.bit_length() - 3, 0)
    return share >> dropped_bits << dropped_bits


def planned_kv_bytes(room: float) -> int:
    """The KV cache's limit on a GPU whose tensors leave this much room."""
    return kv_share(room - min(_CUDA_BYTES, room / 2))


def generation_bytes(dims: Dimensions, workload: Workload, value_bytes: int, rows: int) -> float:
    """The KV pages, states, logits and prefill of `rows` completions of full length that are sampled at once."""
    prompt_tokens = max(workload.length - workload.completion_tokens, 0)
    prompts = math.ceil(rows / workload.group_size) if dims.has_plain_attention else rows  # Hybrids share none.
    pages = 0
    for window in dims.windows:
        if 0 < window < workload.length:
            pages += rows * (math.ceil(window / PAGE) + 1)
        else:
            shared = prompt_tokens // PAGE
            pages += prompts * shared + rows * (math.ceil(workload.length / PAGE) - shared)
    kv_cache = pages * PAGE * 2 * dims.kv_width * value_bytes
    prefill = min(prompts * prompt_tokens, PREFILL_TOKENS) * 3 * dims.mlp_width * value_bytes
    return kv_cache + prefill + rows * (dims.state_bytes + 16 * dims.vocab_size)


@dataclass(frozen=True)
class TrainingLayout:
    """How a step is spread over the workers and over time. Each field trades speed for memory, and changes only
    rounding. The defaults save nothing."""

    zero: int = 1
    micro_batch: int = 1  # In rows of the greatest length.
    sequence_parallel: int = 1  # The number of workers that share a micro-batch.
    activation_checkpointing: bool = False
    mlp_tiles: int = 1
    offload_optimizer: bool = False

    @classmethod
    def of(cls, setup: object) -> Self:
        """The layout of a setup, whether it is in use or stored."""
        return cls(**{field.name: getattr(setup, field.name) for field in fields(cls)})

    def __str__(self) -> str:
        parts = [f"ZeRO {self.zero}"]
        if self.sequence_parallel > 1:
            parts.append(f"sequence parallelism over {self.sequence_parallel} workers")
        if self.activation_checkpointing:
            parts.append("activation checkpointing")
        if self.mlp_tiles > 1:
            parts.append("a tiled MLP")
        if self.offload_optimizer:
            parts.append("the optimizer in host memory")
        return ", ".join(parts)


@dataclass(frozen=True)
class MemoryFootprint:
    """The memory that one worker needs."""

    models: StageModels
    workload: Workload
    hardware: Hardware
    on_deepspeed: bool = True

    @property
    def dims(self) -> Dimensions:
        """The policy's."""
        return self.models.policy

    def beside_rollout_workers(self) -> Self:
        """A trainer's footprint, if other workers sample and hold the reward models."""
        models = replace(self.models, reward_models=(), classifiers=())
        return replace(self, models=models, workload=replace(self.workload, sampled=0))

    def peak(self, layout: TrainingLayout) -> float:
        """The least peak of the tensors: what is always there, plus the most that one phase of a step must add."""
        # DeepSpeed reduces the gradients in the model's precision, all at once under ZeRO 1.
        reduced = max(map(self.models.trained_in, self.models.learners)) * self.value_bytes if self.on_deepspeed else 0
        optimizer_step = reduced if layout.zero == 1 else reduced / self.hardware.workers
        training = self.state(layout) + max(self.backward(layout), optimizer_step)
        return max(training, self.between_updates(layout) + self.least_generation())

    def expected_peak(self, layout: TrainingLayout) -> float:
        """That peak or, if it is higher, the one at which the KV cache takes what it can use of the free memory."""
        held = self.between_updates(layout)
        wanted = self.generation(min(self.sampled_per_worker, MAX_DECODE_BATCH))
        return max(self.peak(layout), held + min(_KV_SLACK * wanted, self.kv_budget(held)))

    @property
    def overhead(self) -> float:
        """What a worker takes beside its tensors."""
        return _CUDA_BYTES if self.hardware.is_gpu else _PROCESS_BYTES

    def state(self, layout: TrainingLayout) -> float:
        """Every model's weights, plus each trained one's fp32 gradients, master weights, moments and buffers."""
        buffers = sum(self._buffer_bytes(dims, layout.zero) for dims in self.models.learners)
        return self._weights(layout) + self._gradients(layout) + self._optimizer(layout) + buffers

    def between_updates(self, layout: TrainingLayout) -> float:
        """What a worker holds while it samples. ZeRO 2 has freed its gradients."""
        gradients = 0 if layout.zero == 2 and self.on_deepspeed else self._gradients(layout)
        return self._weights(layout) + gradients + self._optimizer(layout)

    def backward(self, layout: TrainingLayout) -> float:
        """What one micro-batch's forward and backward passes add."""
        rows = self.micro_batch_rows(layout)
        tokens = rows * self.workload.row_tokens / layout.sequence_parallel
        return rows * self.row_activations(layout) + self.beside_activations(layout, tokens)

    def row_activations(self, layout: TrainingLayout) -> float:
        """The activations that a worker keeps of one row. The policy and the critic are updated in turn."""
        return max(self._row_activations(dims, layout) for dims in self.models.learners)

    def beside_activations(self, layout: TrainingLayout, tokens: float = math.inf) -> float:
        """What those passes add that does not grow with the rows, once there are enough for a chunk of the loss."""
        return max(self._loss(tokens), self._gathered_experts(layout) + self._merged_experts())

    def generation(self, rows: int) -> float:
        return generation_bytes(self.dims, self.workload, self.kv_bytes, rows)

    def least_generation(self) -> float:
        return self.generation(min(self.sampled_per_worker, _MIN_DECODE_BATCH))

    def kv_budget(self, held_bytes: float) -> float:
        """The KV cache's limit, beside the worker's other tensors."""
        return planned_kv_bytes(self.hardware.memory - held_bytes) if self.hardware.is_gpu else HOST_KV_BYTES

    def decode_batch(self, held_bytes: float) -> int:
        """How many completions of full length a worker samples at once, beside its other tensors."""
        batches = range(1, min(self.sampled_per_worker, MAX_DECODE_BATCH) + 1)
        return max(bisect_right(batches, self.kv_budget(held_bytes), key=self.generation), 1)

    def rows_per_group(self, layout: TrainingLayout) -> int:
        """The rows of an update that one worker gets, or one group of workers that share their micro-batches."""
        return math.ceil(self.workload.separate_rows * layout.sequence_parallel / self.hardware.workers)

    def micro_batch_rows(self, layout: TrainingLayout) -> float:
        """The most that a micro-batch really holds, in rows of the greatest length."""
        rows = min(layout.micro_batch, self.rows_per_group(layout))
        if self.workload.equal_lengths or not self.dims.packs:
            return rows
        return min(rows, max(MAX_PACKED_TOKENS / self.workload.row_tokens, 1))

    @property
    def sampled_per_worker(self) -> int:
        return math.ceil(self.workload.sampled / self.hardware.workers)

    @property
    def offloaded(self) -> float:
        """What offloading puts on all the hosts together. That is two copies of the gradients too."""
        return self.models.optimizer_bytes + 8 * self.models.trained

    @property
    def value_bytes(self) -> int:
        return 2 if self.hardware.precision == "bf16" else 4

    @property
    def kv_bytes(self) -> int:
        """Of one value in the KV cache, which on CPU is in fp32."""
        return self.value_bytes if self.hardware.is_gpu else 4

    def _weights(self, layout: TrainingLayout) -> float:
        models = self.models
        parameters: float = models.learner_parameters + models.frozen_parameters
        if layout.zero == 3 and self.on_deepspeed:
            parameters /= self.hardware.workers
            if self.workload.sampled or self.workload.evaluated:
                parameters += self.dims.parameters  # Generation and evaluation run on an unsharded replica.
        return (parameters + models.classifier_parameters) * self.value_bytes

    def _gradients(self, layout: TrainingLayout) -> float:
        """Sharded gradients are offloaded with the optimizer, but in bf16 ZeRO 2 first sums them on the GPU."""
        if layout.zero == 1:
            return 4 * self.models.trained
        sums_on_host = layout.offload_optimizer and (layout.zero == 3 or self.hardware.precision == "fp32")
        return 0 if sums_on_host else 4 * self.models.trained / self.hardware.workers

    def _optimizer(self, layout: TrainingLayout) -> float:
        return 0 if layout.offload_optimizer else self.models.optimizer_bytes / self.hardware.workers

    def _buffer_bytes(self, dims: Dimensions, zero: int) -> float:
        """DeepSpeed's buckets and, under ZeRO 3, the embedding and its gradient, which are gathered whole."""
        if not self.on_deepspeed:
            return 0
        numel = min(dims.parameters, MAX_BUCKET_NUMEL) * (2 if self.hardware.is_gpu else 1)
        if zero == 3:
            numel += 2 * dims.vocab_size * dims.width
        return numel * self.value_bytes

    def _row_activations(self, dims: Dimensions, layout: TrainingLayout) -> float:
        """A critic of another architecture is split and tiled only as far as it can be."""
        split = math.gcd(layout.sequence_parallel, dims.heads_divisor) if dims.has_plain_attention else 1
        block_input = dims.width * self.value_bytes
        mlp_values = dims.mlp_width * (4 if dims.has_gated_mlp else 5) + 2 * dims.experts_per_token * dims.width
        mlp = mlp_values * self.value_bytes
        layer = self._activations_outside_mlp(dims, split)
        per_token: float = 4 * block_input
        if layout.mlp_tiles > 1 and not dims.experts_per_token:
            per_token += 1.5 * mlp / layout.mlp_tiles  # One tile at a time is recomputed, with its gradients.
        else:
            layer += mlp
        if layout.activation_checkpointing:
            per_token += dims.layers * block_input + layer
        else:
            per_token += dims.layers * layer
        linear_layers = 1 if layout.activation_checkpointing else dims.layers - len(dims.windows)
        per_token += dims.linear_width * (linear_layers * _LINEAR_SAVED_BYTES + _LINEAR_WORKING_BYTES)
        return per_token * self.workload.row_tokens / split

    def _activations_outside_mlp(self, dims: Dimensions, sequence_parallel: int) -> float:
        """The bytes that one layer's norms and attention save for each token."""
        on_gpu = self.hardware.is_gpu
        normed = dims.width * (4 if dims.family in _FOUR_NORM_FAMILIES else 2)
        if dims.family in _QK_NORM_FAMILIES:
            normed += dims.query_width + dims.kv_width
        # A stock RMSNorm saves its input and its normalised value, in fp32. LayerNorm is fused too.
        is_fused = (on_gpu and dims.family in FUSED_NORM_FAMILIES) or not dims.has_gated_mlp
        norms = normed * (self.value_bytes if is_fused else 8)
        kv_width = dims.split_kv_width(sequence_parallel) if on_gpu else 2 * dims.query_width
        attention = 2 * dims.query_width + 2 * kv_width
        if sequence_parallel > 1:  # Attention's output is saved on both sides of the all-to-all.
            attention += dims.query_width
        return norms + (2 * dims.width + attention) * self.value_bytes

    def _gathered_experts(self, layout: TrainingLayout) -> float:
        """ZeRO 3 gathers one layer's experts and their gradient. This is what they take beyond the embedding's room."""
        if layout.zero < 3 or not self.on_deepspeed:
            return 0
        copies = 1 if self.models.lora else 2
        excess = copies * self.dims.layer_expert_parameters - 2 * self.dims.vocab_size * self.dims.width
        return max(excess, 0) * self.value_bytes

    def _merged_experts(self) -> float:
        """PEFT adds an adapter to a whole copy of a layer's experts. One layer at a time has it and its gradient."""
        if not self.models.lora:
            return 0
        return 2 * self.dims.layer_expert_parameters * self.value_bytes

    def _loss(self, tokens: float) -> float:
        """One chunk of logits, and the LM head's gradient, which is accumulated in fp32."""
        if not self.workload.has_lm_head:
            return 0
        vocab_size = self.dims.vocab_size
        logits = min(tokens, loss_chunk_tokens(vocab_size, self.hardware.is_gpu)) * vocab_size * self.value_bytes
        trains_head = not self.models.lora or self.models.adapts_embeddings
        head = vocab_size * self.dims.width if trains_head else 0
        plain_softmax = 0 if self.hardware.is_gpu else 8 * logits / self.value_bytes
        return 4 * head + max(logits + plain_softmax, head * self.value_bytes)
