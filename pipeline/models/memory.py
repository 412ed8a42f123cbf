"""Estimates of a worker's training memory, in bytes. `auto` settings follow them, and `baton plan` reports them."""

from dataclasses import dataclass

from pipeline.config.resources import Resources

_CPU_ACTIVATION_BYTES = 2**30  # The activation budget on CPU.
_ACTIVATIONS_PER_WIDTH = 32  # Values saved for the backward pass, per token, layer and unit of width.
# Per parameter, all in fp32: the master weight, its gradient, and two moments.
OPTIMIZER_BYTES = 16
_ADAPTER_FRACTION = 0.02  # A generous estimate of a LoRA adapter's size, relative to the model's.


@dataclass(frozen=True)
class MemoryFootprint:
    """The memory that one worker needs, and the ZeRO stage and micro-batch size that fit."""

    parameters: int
    layers: int
    width: int
    row_tokens: int
    workers: int
    precision: str
    resources: Resources
    gpu_bytes: float | None  # None on CPU.
    adapted: bool = False  # Whether only a LoRA adapter is trained.
    learners: int = 1  # The number of trained models of this size.
    frozen: int = 0  # The number of frozen models of this size.

    @property
    def value_bytes(self) -> int:
        return 2 if self.precision == "bf16" else 4

    @property
    def trained(self) -> float:
        """The number of trainable parameters in one model."""
        return self.parameters * (_ADAPTER_FRACTION if self.adapted else 1)

    def state(self, zero: int) -> float:
        """Bytes of weights, gradients and optimizer state per worker, at this ZeRO stage."""
        weights = self.value_bytes / (self.workers if zero >= 3 else 1)
        gradients = self.value_bytes / (self.workers if zero >= 2 else 1)
        optimizer = 0 if self.resources.offload_optimizer else OPTIMIZER_BYTES / self.workers
        learner = self.parameters * weights + self.trained * (gradients + optimizer)
        return self.learners * learner + self.frozen * self.parameters * self.value_bytes

    @property
    def activation_bytes(self) -> int:
        """Approximate bytes of activations per sequence."""
        recomputed = self.resources.activation_checkpointing
        saved = self.layers + _ACTIVATIONS_PER_WIDTH if recomputed else self.layers * _ACTIVATIONS_PER_WIDTH
        return self.row_tokens * self.width * saved * self.value_bytes

    @property
    def zero(self) -> int:
        """The configured ZeRO stage, or else the lowest at which the model state fits in a third of GPU memory."""
        fitting = (zero for zero in (1, 2) if not self.gpu_bytes or self.state(zero) < self.gpu_bytes / 3)
        return self.resources.zero or next(fitting, 3)

    def micro_batch(self, zero: int) -> int:
        """The configured micro-batch size, or else the number of sequences that fit in the activation budget."""
        budget = (self.gpu_bytes - self.state(zero)) / 3 if self.gpu_bytes else _CPU_ACTIVATION_BYTES
        return self.resources.micro_batch or max(1, int(budget // self.activation_bytes))
