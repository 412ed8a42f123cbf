"""What training takes of a worker's memory, in bytes. `auto` chooses by these sums, and `baton plan` reports them."""

from dataclasses import dataclass

from pipeline.config.resources import Resources

# What activations may take on CPU, and what is kept of them for each token, layer and unit of width.
_CPU_ACTIVATION_BYTES = 2**30
_ACTIVATIONS_PER_WIDTH = 32
# In fp32: master weights, their gradient, and two moments.
OPTIMIZER_BYTES = 16
_ADAPTER_SHARE = 0.02  # Of the parameters, generously.


@dataclass(frozen=True)
class MemoryFootprint:
    parameters: int
    layers: int
    width: int
    row_tokens: int
    workers: int
    precision: str
    resources: Resources
    gpu_bytes: float | None  # None on CPU.
    adapted: bool = False  # Whether only an adapter is trained.
    learners: int = 1  # Models of this size that are trained,
    frozen: int = 0  # and that are only read.

    @property
    def value_bytes(self) -> int:
        return 2 if self.precision == "bf16" else 4

    @property
    def trained(self) -> float:
        return self.parameters * (_ADAPTER_SHARE if self.adapted else 1)

    def state(self, zero: int) -> float:
        weights, gradients = (self.value_bytes / (self.workers if zero >= sharded else 1) for sharded in (3, 2))
        optimizer = 0 if self.resources.offload_optimizer else OPTIMIZER_BYTES / self.workers
        learner = self.parameters * weights + self.trained * (gradients + optimizer)
        return self.learners * learner + self.frozen * self.parameters * self.value_bytes

    @property
    def row(self) -> int:
        """Its activations, roughly."""
        recomputed = self.resources.activation_checkpointing
        kept = self.layers + _ACTIVATIONS_PER_WIDTH if recomputed else self.layers * _ACTIVATIONS_PER_WIDTH
        return self.row_tokens * self.width * kept * self.value_bytes

    @property
    def zero(self) -> int:
        fitting = (zero for zero in (1, 2) if not self.gpu_bytes or self.state(zero) < self.gpu_bytes / 3)
        return self.resources.zero or next(fitting, 3)

    def micro_batch(self, zero: int) -> int:
        room = (self.gpu_bytes - self.state(zero)) / 3 if self.gpu_bytes else _CPU_ACTIVATION_BYTES
        return self.resources.micro_batch or max(1, int(room // self.row))
