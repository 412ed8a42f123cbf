"""The ladder of layouts: every way to run a stage on its workers, from the fastest to the slowest.

A rung is one combination of ZeRO stage, sequence parallelism, recomputation and offload that agrees with what the
recipe sets, with the largest micro-batch that leaves room. A stage starts on the first rung that fits. If it runs out
of memory anyway, it halves the micro-batch, and then steps down to a rung that needs less.

The times are estimates, so a rung that can cost far more than its estimate ranks lower than its time says: see `_rank`.

`baton plan` and the workers ask the same ladder, so this file imports no torch.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from pipeline.config.resources import Resources
from pipeline.core.errors import BatonError, UsageError
from pipeline.models.memory import MemoryFootprint, TrainingLayout, mlp_tiles
from pipeline.training.speed import sampling_seconds, update_seconds

ZERO_STAGES = (1, 2, 3)

# Shares of a GPU's memory. The rest is left for fragmentation, and for the estimate's error.
_FIT_SHARE = 0.9  # A layout fits if it needs no more than this.
_GROWTH_SHARE = 0.75  # A micro-batch grows only up to this, since more rows gain little.
_RETRY_SHARE = 0.9  # Of the memory of a layout that proved too large.
_EFFICIENT_TOKENS = 4096  # A micro-batch of fewer on a worker leaves its GPU waiting, and grows up to `_FIT_SHARE`.
_CPU_ACTIVATION_BYTES = 2**30
_SPLIT_MARGIN = 1.2  # How much faster than whole rows sequence parallelism must promise to be.
_FAST_LINK = 100e9  # Bytes a second. NVLink is above it, and PCIe and networks are below.
_MIN_SPLIT_TOKENS = 2048  # A worker's share of the longest row. With less, splitting saves too little memory.
_LAYOUT_KEYS = {"zero", "micro_batch", "sequence_parallel", "activation_checkpointing", "offload_optimizer"}

# transformers reads the emptied parameters of these, or calls their modules as often as the data decides.
_FAIL_UNDER_ZERO_3 = {"dbrx", "deepseek_v4", "gemma3n_text", "marian", "pegasus", "roformer", "rwkv", "xlstm"}


class LayoutTooLarge(BatonError):
    """A stage ran out of memory. It is started again from its last checkpoint, further down the ladder.

    `halved` is a micro-batch of half the rows that were in use: 0 if that was one row, and None if the models were
    still being loaded.
    """

    def __init__(self, layout: TrainingLayout, halved: int | None) -> None:
        super().__init__(layout, halved)
        self.layout = layout
        self.halved = halved

    def __str__(self) -> str:
        return f"Ran out of memory under {self.layout}, with `resources.micro_batch: {self.layout.micro_batch}`."


def split_refusal(size: int, reason: str) -> UsageError:
    return UsageError(f"`resources.sequence_parallel` is {size}, but {reason}. Change it, or unset it.")


def _helps_one_worker(layout: TrainingLayout) -> bool:
    """It has nothing to shard, but ZeRO 3 offloads the gradients with the optimizer."""
    return layout.zero == 1 or (layout.zero == 3 and layout.offload_optimizer)


@dataclass(frozen=True)
class Ladder:
    """The layouts of one stage on its workers."""

    footprint: MemoryFootprint
    resources: Resources
    packs: bool  # Whether the model's rows are packed, as splitting them and tiling the MLP both need.

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The fields of the layout that the recipe sets."""
        return self.resources.model_dump(include=_LAYOUT_KEYS, exclude_unset=True, exclude_none=True)

    @property
    def plain(self) -> TrainingLayout:
        """The layout that saves no more memory than the recipe asks for."""
        return self._filled(TrainingLayout(**self.settings))

    def choose(self) -> TrainingLayout:
        """The fastest layout that fits, or else the leanest. A CPU's memory is not the workers' own to plan with."""
        self.check()
        if not self.footprint.hardware.is_gpu:
            return self.plain
        return self.fastest_that_fits() or self.leanest()

    def check(self) -> None:
        """Refuse a `sequence_parallel` that the workers or the model do not allow."""
        size = self.resources.sequence_parallel or 1
        reason = self._why_not_split(size)
        if reason:
            raise split_refusal(size, reason)

    def fastest_that_fits(self) -> TrainingLayout | None:
        """A layout that would leave no memory to spare is chosen only if the others are last resorts."""
        fitting = [rung for rung in self._rungs if self.fits(rung)]
        return min(fitting, key=lambda rung: (self._last_resorts(rung), not self.has_room_for(rung)), default=None)

    def leanest(self) -> TrainingLayout:
        return min(self._rungs, key=self._training_bytes)

    def needs(self, layout: TrainingLayout) -> float:
        """The memory that a worker must have."""
        return self.footprint.overhead + self.footprint.peak(layout)

    def fits(self, layout: TrainingLayout) -> bool:
        return self.needs(layout) <= self.footprint.hardware.memory

    def has_room_for(self, layout: TrainingLayout) -> bool:
        """Whether it fits with memory to spare."""
        return self.needs(layout) <= _FIT_SHARE * self.footprint.hardware.memory

    def under_zero(self, layout: TrainingLayout, zero: int) -> TrainingLayout:
        """The layout under another ZeRO stage, with the micro-batch that it would have there."""
        return self._filled(replace(layout, zero=zero))

    def below(self, failure: LayoutTooLarge) -> TrainingLayout:
        """The layout to go on with after running out of memory. It never holds more state, so the steps end."""
        failed = failure.layout
        if self._why_not_split(failed.sequence_parallel):  # The number of workers has changed since.
            return self.choose()
        if failure.halved:
            return replace(failed, micro_batch=failure.halved)

        state = self.footprint.state
        is_loading = failure.halved is None
        held = state if is_loading else self._training_bytes
        limit = held(replace(failed, micro_batch=1))
        target = _RETRY_SHARE * limit
        rungs = (
            self._rungs if is_loading else sorted((self._within(rung, target) for rung in self._rungs), key=self._rank)
        )
        leaner = [rung for rung in rungs if held(rung) < limit and state(rung) <= state(failed)]
        if not leaner:
            advice = "Use more workers or `lora`, or lower `max_length`."
            fixed = [f"`resources.{key}`" for key in self.settings if key != "micro_batch"]
            if fixed:
                advice += f" Baton keeps {' and '.join(fixed)} as the recipe has it, so unsetting that may help too."
            raise BatonError(f"It ran out of memory under {failed}, and no layout needs less. {advice}")
        enough = (rung for rung in leaner if held(rung) <= target and self.fits(rung))
        return next(enough, min(leaner, key=self._training_bytes))

    def seconds(self, layout: TrainingLayout) -> float:
        """The time of one optimizer step, with its share of the sampling."""
        footprint = self.footprint
        workload = footprint.workload
        seconds = update_seconds(footprint, layout)
        if not workload.sampled:
            return seconds
        sampling = sampling_seconds(footprint, self.decode_batch(layout))
        return seconds + sampling * workload.rows / workload.sampled

    def decode_batch(self, layout: TrainingLayout) -> int:
        return self.footprint.decode_batch(self.footprint.between_updates(layout))

    @cached_property
    def _rungs(self) -> list[TrainingLayout]:
        footprint = self.footprint
        workers = footprint.hardware.workers
        row_tokens = footprint.workload.row_tokens
        most_parts = max(min(workers, row_tokens // _MIN_SPLIT_TOKENS), 1)
        options: dict[str, list[Any]] = {
            "zero": list(ZERO_STAGES) if self._can_shard_weights else [1, 2],
            "sequence_parallel": [size for size in range(1, most_parts + 1) if not self._why_not_split(size)],
            "activation_checkpointing": [False, True],
            "offload_optimizer": [False, True] if footprint.on_deepspeed else [False],
        }
        options |= {key: [value] for key, value in self.settings.items()}
        layouts = [TrainingLayout(**dict(zip(options, values, strict=True))) for values in product(*options.values())]
        if workers == 1 and "zero" not in self.settings:
            layouts = list(filter(_helps_one_worker, layouts))
        if self.packs and not footprint.dims.experts_per_token:
            tiled = [replace(layout, mlp_tiles=mlp_tiles(row_tokens // layout.sequence_parallel)) for layout in layouts]
            layouts += [layout for layout in tiled if layout.mlp_tiles > 1]
        return sorted(map(self._filled, layouts), key=self._rank)

    @property
    def _can_shard_weights(self) -> bool:
        models = self.footprint.models
        sharded = filter(None, [*models.learners, models.reference, *models.reward_models])
        return not any(dims.family in _FAIL_UNDER_ZERO_3 for dims in sharded)

    def _rank(self, layout: TrainingLayout) -> tuple[tuple[bool, ...], float]:
        """Split rows make a group wait for its slowest worker eight times a layer, which no estimate counts."""
        margin = _SPLIT_MARGIN if layout.sequence_parallel > 1 else 1
        return self._last_resorts(layout), margin * self.seconds(layout)

    def _last_resorts(self, layout: TrainingLayout) -> tuple[bool, ...]:
        """Which of them it takes, the worst first.

        A host that runs out of memory kills the workers. PCIe and networks are often far slower than their rating.
        """
        footprint = self.footprint
        size = layout.sequence_parallel
        splits_over_slow_link = size > 1 and footprint.hardware.all_to_all_bandwidth(size) < _FAST_LINK
        ignores_compile = layout.zero == 3 and bool(self.resources.compile) and not footprint.dims.experts_per_token
        return layout.offload_optimizer, splits_over_slow_link, ignores_compile

    def _why_not_split(self, size: int) -> str | None:
        workers = self.footprint.hardware.workers
        if workers % size:
            return f"it must divide the number of workers, which is {workers}"
        if size > 1 and not self.packs:
            return "this model's rows are not packed, so they cannot be split"
        return self.footprint.dims.why_not_split(size)

    def _filled(self, layout: TrainingLayout) -> TrainingLayout:
        """The layout with the recipe's micro-batch, or else with as many rows as there is room for."""
        if self.resources.micro_batch:
            return layout
        footprint = self.footprint
        if not footprint.hardware.is_gpu:
            rows = math.floor(_CPU_ACTIVATION_BYTES / footprint.row_activations(layout))
            return replace(layout, micro_batch=max(rows, 1))
        memory = footprint.hardware.memory
        roomy = self._rows_within(layout, _GROWTH_SHARE * memory - footprint.overhead)
        fitting = self._rows_within(layout, _FIT_SHARE * memory - footprint.overhead)
        efficient = math.ceil(_EFFICIENT_TOKENS * layout.sequence_parallel / footprint.workload.row_tokens)
        return replace(layout, micro_batch=max(roomy, min(efficient, fitting)))

    def _within(self, layout: TrainingLayout, limit: float) -> TrainingLayout:
        """The layout with its micro-batch lowered, as far as one row, until training holds no more than `limit`."""
        return replace(layout, micro_batch=min(self._rows_within(layout, limit), layout.micro_batch))

    def _rows_within(self, layout: TrainingLayout, limit: float) -> int:
        footprint = self.footprint
        room = limit - footprint.state(layout) - footprint.beside_activations(layout)
        return max(math.floor(room / footprint.row_activations(layout)), 1)

    def _training_bytes(self, layout: TrainingLayout) -> float:
        return self.footprint.state(layout) + self.footprint.backward(layout)
