"""Resolving the `auto` resource settings. A checkpoint records the result, since bit-exact resume depends on it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

import torch
from pydantic import Field

from pipeline.config.resources import Resources
from pipeline.config.stage import TrainingConfig
from pipeline.core import fallbacks
from pipeline.core.devices import has_bf16, is_out_of_memory
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.core.hardware import Hardware
from pipeline.data.micro_batches import fixed_sizes
from pipeline.models.compilation import COMPILED_BLOCKS, can_compile
from pipeline.models.fast_paths import PACKING
from pipeline.models.memory import MAX_PACKED_TOKENS, MemoryFootprint, TrainingLayout
from pipeline.models.spec import ModelSpec
from pipeline.store.details import StoredSetup
from pipeline.store.records import Record
from pipeline.training.context import StageContext
from pipeline.training.ladder import Ladder, LayoutTooLarge
from pipeline.training.workloads import frozen_roles, model_shape, stage_models, stage_workload, trainers_footprint

# Compiling takes about a minute and saves a third to a half of the time, so it breaks even after about two minutes.
# These are the FLOPs that one GPU does in that time.
_BREAK_EVEN_FLOPS = 3e16
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class DataProfile:
    """The sizes of a stage's data, in tokens, from which its micro-batches are sized."""

    longest_row: int
    update_tokens: int  # In a typical update's global batch, once it is packed.
    updates: int
    equal_lengths: bool = False  # Whether every row is one sequence, of `longest_row` tokens.
    shared_tokens: int = 0  # Those that packing saves in that batch, by keeping each common prefix once.

    def without_sharing(self) -> "DataProfile":
        """For a hybrid, which computes a prefix again in each sequence that has it."""
        return replace(self, update_tokens=self.update_tokens + self.shared_tokens, shared_tokens=0)


class Setup(Record):
    """The engine, precision and layout that a stage trains with."""

    engine: str
    workers: int
    device: str
    zero: int
    precision: str
    micro_batch: int  # A micro-batch has at most the tokens of this many of the longest row.
    max_rows: int | None = None  # The most rows that it has, however short, if the recipe sets `micro_batch`.
    sequence_parallel: int = 1  # The number of workers that share a micro-batch.
    activation_checkpointing: bool = False
    mlp_tiles: int = 1
    offload_optimizer: bool = False
    threads: int
    compile: bool = False
    sizes: list[int] = Field(default_factory=list)  # The numbers of tokens that the blocks are compiled for.
    out_of_memory_at: int | None = None  # The micro-batch size that was first tried, if memory ran out.
    estimated_bytes: int | None = None  # The expected peak of the GPU's tensors or, on CPU, of the process.

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def max_tokens(self, data: DataProfile) -> int:
        """The most tokens in a packed micro-batch."""
        return max(min(self.micro_batch * data.longest_row, MAX_PACKED_TOKENS), data.longest_row)

    def stored(self) -> StoredSetup:
        return StoredSetup(**self.model_dump(exclude={"estimated_bytes"}, exclude_none=True))

    @property
    def layout(self) -> TrainingLayout:
        return TrainingLayout.of(self)

    @property
    def data_parallel(self) -> int:
        """Among how many workers, or groups of workers, the rows of a batch are divided."""
        return self.workers // self.sequence_parallel

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Wraps the loading of a model. If memory runs out, the stage starts again under a layout that holds less."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise LayoutTooLarge(self.layout, halved=None) from None
            raise


def choose_setup(context: StageContext[TrainingConfig], spec: ModelSpec, data: DataProfile, node_size: int) -> Setup:
    """Choose a setup from the device's total memory, not its free memory, so that a machine always chooses the same.

    With the engine, world size and device of its checkpoint, a stage repeats the earlier choices, but for those that
    the recipe sets. Otherwise only fp32 is kept.
    """
    resources = context.resources
    pg = context.pg
    engine = "deepspeed" if resources.on_deepspeed else "torch"
    stored = context.checkpoint.manifest.details.setup if context.checkpoint else None
    earlier = None
    if stored and (stored.engine, stored.workers, stored.device) == (engine, pg.size, pg.device.type):
        earlier = stored
    precision = "bf16" if has_bf16(pg.device) else "fp32"
    if stored and (earlier or stored.precision == "fp32"):
        precision = stored.precision

    hardware = _hardware(pg, resources.precision or precision)
    ladder = _ladder(context, spec, data, replace(hardware, node_size=node_size))
    layout, out_of_memory_at = _choose_layout(context, ladder, data, earlier)
    setup = Setup(
        engine=engine,
        workers=pg.size,
        device=pg.device.type,
        precision=hardware.precision,
        max_rows=resources.micro_batch or (earlier.max_rows if earlier else None),
        threads=torch.get_num_threads(),
        out_of_memory_at=out_of_memory_at,
        estimated_bytes=_estimated_bytes(ladder, layout),
        **asdict(layout),
    )
    if earlier and resources.cpus_per_worker is None:
        setup = setup.model_copy(update={"threads": earlier.threads})

    if earlier and resources.compile is None and setup.zero == earlier.zero:
        is_compiled = earlier.compile and can_compile(setup.device)
    else:
        is_compiled = _should_compile(context, spec, data, setup, ladder.footprint.workload.length)
    if not is_compiled:
        return setup
    multiple = spec.fast_paths(setup.dtype, pg.device).kernels.token_multiple
    sizes = _compiled_sizes(setup, data, ladder.footprint.workload.rows, multiple)
    return setup.model_copy(update={"compile": True, "sizes": sizes})


def _hardware(pg: ProcessGroup, precision: str) -> Hardware:
    if pg.device.type != "cuda":
        return Hardware.cpus(pg.size, precision)
    gpu = torch.cuda.get_device_properties(pg.device)
    return Hardware.gpus(gpu.name, pg.size, precision, gpu.total_memory)


def _ladder(context: StageContext[TrainingConfig], spec: ModelSpec, data: DataProfile, hardware: Hardware) -> Ladder:
    config = context.config
    workload = stage_workload(config, spec.context, None, context.evaluates)
    workload = replace(
        workload,
        length=min(workload.length, data.longest_row),
        row_tokens=data.longest_row,
        mean_row_tokens=data.update_tokens / workload.rows,
    )
    roles = [role for role in frozen_roles(config, workload) if role in context.inputs]
    shapes = {role: model_shape(context.inputs[role]) for role in roles}
    adapts_embeddings = bool(spec.lora and (spec.adds_turn_tokens or spec.trained_tokens))
    models = stage_models(config, workload, spec.dimensions, shapes, adapts_embeddings)
    resources = context.resources
    footprint = MemoryFootprint(models, workload, hardware, resources.on_deepspeed)
    paths = spec.fast_paths(_DTYPES[hardware.precision], context.pg.device)
    return Ladder(trainers_footprint(footprint, config, resources), resources, packs=PACKING in paths.enabled)


def _choose_layout(
    context: StageContext[TrainingConfig], ladder: Ladder, data: DataProfile, earlier: StoredSetup | None
) -> tuple[TrainingLayout, int | None]:
    """Return the layout and, if the stage has ever run out of memory, the micro-batch size that it first tried."""
    layout = ladder.choose()
    if data.equal_lengths and not context.resources.micro_batch:
        micro_batch = _balanced_micro_batch(layout.micro_batch, ladder.footprint.rows_per_group(layout))
        layout = replace(layout, micro_batch=micro_batch)

    out_of_memory_at = None
    if earlier:
        settings = dict(ladder.settings)
        if settings.get("micro_batch") in (None, earlier.out_of_memory_at):  # That size is known to be too large.
            settings.pop("micro_batch", None)
            out_of_memory_at = earlier.out_of_memory_at
        resumed = replace(TrainingLayout.of(earlier), **settings)
        # A layout that has run on this hardware stays, whatever the estimate says of it.
        has_run = resumed == TrainingLayout.of(earlier) and _has_same_hardware(context, ladder.footprint.hardware)
        if has_run or ladder.fits(resumed) or not ladder.footprint.hardware.is_gpu:
            layout = resumed

    if context.out_of_memory:
        return ladder.below(context.out_of_memory), out_of_memory_at or layout.micro_batch
    return layout, out_of_memory_at


def _has_same_hardware(context: StageContext[TrainingConfig], hardware: Hardware) -> bool:
    assert context.checkpoint
    environment = context.checkpoint.manifest.details.environment
    return environment is None or environment.hardware == hardware.name


def _estimated_bytes(ladder: Ladder, layout: TrainingLayout) -> int:
    footprint = ladder.footprint
    peak = footprint.expected_peak(layout)
    if not footprint.hardware.is_gpu:
        peak += footprint.overhead
    return int(peak)


def _should_compile(
    context: StageContext[TrainingConfig], spec: ModelSpec, data: DataProfile, setup: Setup, length: int
) -> bool:
    flops = 3 * spec.dimensions.forward_flops(length) * data.update_tokens * data.updates
    if setup.max_rows == 1 and not data.equal_lengths:  # A lone row would be padded by as much as compiling saves.
        flops = 0
    if not worth_compiling(flops, setup, context.resources):
        return False
    reason = _why_not_compiled(spec, data, setup, context.pg.device)
    if reason and context.resources.compile:
        fallbacks.record(COMPILED_BLOCKS, reason)
    return reason is None


def worth_compiling(flops: int, setup: Setup, resources: Resources) -> bool:
    """Whether `torch.compile` is wanted. By default that is on a GPU, in a stage that is long enough to repay it."""
    if resources.compile is not None:
        if resources.compile and not can_compile(setup.device):
            raise UsageError("`resources.compile` needs a C++ compiler, and on GPUs Triton. Install one, or unset it.")
        return resources.compile
    return setup.device == "cuda" and flops / setup.workers >= _BREAK_EVEN_FLOPS and can_compile(setup.device)


def _why_not_compiled(spec: ModelSpec, data: DataProfile, setup: Setup, device: torch.device) -> str | None:
    if setup.engine == "deepspeed" and setup.zero == 3:
        return "ZeRO 3 gathers weights in hooks, which would break every block's graph"
    if spec.dimensions.experts_per_token:
        return "the shapes of a mixture's experts depend on the data"
    paths = spec.fast_paths(setup.dtype, device)
    if PACKING not in paths.enabled:
        return None if data.equal_lengths else "this model's rows are padded, so their shapes depend on the data"
    if paths.kernels.on_gpu and not paths.kernels.gpu_attention(data.equal_lengths, setup.dtype, device):
        return "plain attention on a whole micro-batch would take too much memory"
    return None


def _balanced_micro_batch(micro_batch: int, rank_rows: int) -> int:
    """The smallest micro-batch that covers a rank's rows in as few passes as this one does."""
    passes = math.ceil(rank_rows / micro_batch)
    return math.ceil(rank_rows / passes)


def _compiled_sizes(setup: Setup, data: DataProfile, update_rows: int, multiple: int) -> list[int]:
    """The micro-batch sizes, in tokens, to compile the blocks for."""
    if data.equal_lengths:
        rank_rows = math.ceil(update_rows / setup.data_parallel)
        full_rows = min(rank_rows, setup.micro_batch)
        last_rows = rank_rows % setup.micro_batch
        return sorted(rows * data.longest_row for rows in {full_rows, last_rows} if rows)
    typical_tokens = data.update_tokens // setup.data_parallel
    if setup.max_rows:
        typical_tokens = min(typical_tokens, data.update_tokens * setup.max_rows // update_rows)
    return fixed_sizes(typical_tokens, data.longest_row, setup.max_tokens(data), multiple)
