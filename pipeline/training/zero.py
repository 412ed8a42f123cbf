"""The DeepSpeed engine. Every use of DeepSpeed's internals is in this file, which is why its version is pinned."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.utils import set_z3_leaf_module
from pydantic import ValidationError
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from pipeline.core.errors import UsageError
from pipeline.core.timing import timed
from pipeline.models import lora
from pipeline.models.conversion import converting_for, persistent_buffers
from pipeline.models.frozen import FrozenModel
from pipeline.models.layers import blocks_of
from pipeline.models.memory import MAX_BUCKET_NUMEL
from pipeline.models.model import LinearHeadLM, Model
from pipeline.models.spec import ModelSpec
from pipeline.training.engine import Engine
from pipeline.training.gathered_experts import free_experts_after_use
from pipeline.training.optimizer import shape_of
from pipeline.training.sharding import ParamShard, Partition, ShardedTensor, even_spans

# On CPU, DeepSpeed would compile a shared-memory collective at first use, which takes minutes and needs a compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

_NORM_CHUNK_NUMEL = 2**25  # On CPU, the norm of a longer fp32 tensor loses precision.


def init_deepspeed(device: torch.device) -> None:
    """Have DeepSpeed use the process group that exists already."""
    deepspeed.init_distributed("nccl" if device.type == "cuda" else "gloo", auto_mpi_discovery=False)


class ZeroEngine(Engine):
    """DeepSpeed ZeRO stage 1, 2 or 3. To DeepSpeed every rank is data-parallel, whatever its place in the mesh."""

    @cached_property
    def _config(self) -> dict[str, Any]:
        on_gpu = self.pg.device.type == "cuda"
        # DeepSpeed allocates each bucket in full, and its default size is 500 million elements.
        bucket = min(self.spec.parameters + 1024, MAX_BUCKET_NUMEL)
        zero: dict[str, Any] = {
            "stage": self.setup.zero,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket + bucket % 2,
            "overlap_comm": on_gpu,
        }
        if self.setup.offload_optimizer:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
        zero |= self._resources.deepspeed.get("zero_optimization", {})
        if self.setup.zero == 1:  # It cannot overlap communication when the caller manages gradient accumulation.
            zero["overlap_comm"] = False
        try:
            DeepSpeedZeroConfig(**zero)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UsageError(f"`resources.deepspeed` has a bad `{fault['loc'][0]}`: {fault['msg']}.") from None
        return self._resources.deepspeed | {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": self._optimizer_config.max_grad_norm,
            # The gradient norm reveals an overflow anyway, so skip this check's extra scan and collective.
            "bf16": {
                "enabled": self.setup.precision == "bf16",
                "check_grad_overflow": False,
                "immediate_grad_update": True,  # Frees each bf16 gradient as soon as it is added to the fp32 sum.
            },
            "data_types": {"grad_accum_dtype": "fp32"},
            "timers": {"throughput": {"synchronized": False}},
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def _build(self) -> Model:
        self._frozen: list[ShardedFrozenModel] = []
        init_deepspeed(self.pg.device)
        if self.setup.zero < 3:
            return super()._build()
        model = _build_sharded(self.spec, self.setup.dtype, self.pg.device, self._config, self._probe)
        recomputes_experts = self.setup.activation_checkpointing or lora.expert_wrappers(model)
        if not recomputes_experts:
            free_experts_after_use(model)
        return model

    def _probe(self, stock: PreTrainedModel) -> None:
        with _gathered_block_by_block(stock):
            super()._probe(stock)

    def _partition(self) -> list[Partition]:
        self._engine, self._zero, _, _ = deepspeed.initialize(
            model=self.model, optimizer=self.optimizer, config=self._config
        )
        if isinstance(self._zero, BF16_Optimizer):
            _patch_bf16_optimizer(self._zero, self._optimizer_config.max_grad_norm)
            self._engine.enable_backward_allreduce = self.pg.size > 1
            # Each group's gradients are one flat buffer. A bucket of several would be a copy of them all, in fp32.
            self._engine.allreduce_gradients = partial(self._engine.allreduce_gradients, bucket_size=0)
        if self.pg.size > 1:  # A backward pass ends with this, which waits for what it has not overlapped.
            self._engine.allreduce_gradients = timed("communication")(self._engine.allreduce_gradients)
        names = {id(parameter): name for name, parameter in self.model.hf_model.named_parameters()}
        if self.setup.zero == 3:
            return list(self._zero3_partitions(names))
        return list(self._zero12_partitions(names))

    def _zero12_partitions(self, names: dict[int, str]) -> Iterator[Partition]:
        """ZeRO 1 and 2 flatten and concatenate a group's parameters, and give each rank one contiguous range."""
        if isinstance(self._zero, BF16_Optimizer):  # DeepSpeed's ZeRO 1 for bf16 weights with fp32 gradients.
            flats = self._zero.fp32_groups_flat_partition
            groups = self._zero.bf16_groups
        else:
            flats = self._zero.single_partition_of_fp32_groups
            groups = self._zero.bit16_groups
        for group, flat in enumerate(flats):
            shards = []
            for parameter in groups[group]:
                start = offset = numel = 0
                mapping = parameter._hp_mapping  # None if this rank holds no part of the parameter.
                if mapping:
                    start = mapping.lp_fragment_address.start
                    numel = mapping.lp_fragment_address.numel
                    offset = mapping.hp_fragment_address.start
                shards.append(ParamShard(names[id(parameter)], parameter.shape, start, offset, numel))
            yield Partition(flat, shards, group)

    def _zero3_partitions(self, names: dict[int, str]) -> Iterator[Partition]:
        """ZeRO 3 pads each parameter to a multiple of the world size, and gives each rank one shard of it."""
        for index, flat in enumerate(self._zero.fp32_partitioned_groups_flat):
            parameters = self._zero.fp16_groups[index]
            sizes = [parameter.partition_numel() for parameter in parameters]
            shards = []
            for parameter, size, offset in zip(parameters, sizes, accumulate(sizes, initial=0), strict=False):
                start = min(self.pg.rank * size, parameter.ds_numel)
                numel = min(size, parameter.ds_numel - start)
                shards.append(ParamShard(names[id(parameter)], shape_of(parameter), start, offset, numel))
            yield Partition(flat, shards, self._zero.sub_group_to_group_id[index])

    def _forward(self, *arguments: Any) -> Tensor:
        return self._engine(*arguments)

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages gradients over the ranks, and the engine must sum them.
        self._engine.backward(loss * self.pg.size, scale_wrt_gas=False)

    def step(self) -> Tensor:
        # DeepSpeed reduces the last gradients, clips them, calls `PartitionedOptimizer.step`, and gathers the weights.
        with timed("communication" if self.pg.size > 1 else "optimizer"):
            self._engine.step()
        # DeepSpeed reports a non-finite norm as an overflow, or in bf16 as -1.
        norm = torch.as_tensor(math.nan if self._zero.overflow else self._engine.get_global_grad_norm())
        norm = norm.to(self.pg.device, non_blocking=True)
        return norm.where(norm >= 0, math.nan)

    def assign(self, name: str, value: Tensor) -> None:
        with deepspeed.zero.GatheredParameters(self.model.hf_model.get_parameter(name), modifier_rank=0):
            super().assign(name, value)

    def sharded_parameter(self, name: str) -> ShardedTensor:
        if self.setup.zero < 3:
            return super().sharded_parameter(name)
        parameter: Any = self.model.hf_model.get_parameter(name)
        spans = even_spans(parameter.ds_numel, self.pg.size)
        span = spans[self.pg.rank]
        return ShardedTensor(parameter.ds_shape, spans, parameter.ds_tensor[: span.stop - span.start])

    def unsharded(self) -> Any:
        """Under ZeRO 3, gather the weights into a full replica.

        Every ZeRO 3 forward pass is a collective, so ranks whose completions end at different times would hang.
        """
        if self.setup.zero < 3:
            return super().unsharded()
        self._zero.empty_partition_cache()  # A pass without gradients may leave prefetched parameters in flight.
        for name, parameter in self.model.named_parameters():  # By name, since PEFT reorders the experts' stacks.
            with deepspeed.zero.GatheredParameters(parameter):
                self._replica.get_parameter(name).copy_(parameter.data)
        copies = persistent_buffers(self._replica.hf_model)
        for name, buffer in persistent_buffers(self.model.hf_model).items():
            copies[name].copy_(buffer)
        return self._replica.eval()

    @cached_property
    def _replica(self) -> Model:
        return FrozenModel(self.spec, self.setup.dtype, self.pg.device).model

    def load_frozen(self, spec: ModelSpec) -> FrozenModel:
        if self.setup.zero < 3:
            with self.setup.loading():
                return super().load_frozen(spec)
        with self.setup.loading():
            frozen = ShardedFrozenModel(spec, self.setup.dtype, self.pg.device, self._config)
        self._frozen.append(frozen)
        return frozen

    def close(self) -> None:
        for engine in (self._engine, *(frozen.model for frozen in self._frozen)):
            engine.destroy()
            # Under ZeRO 3, a model can outlive its engine through references that the garbage collector cannot see.
            if self.setup.zero == 3:
                for parameter in engine.module.parameters():
                    parameter.ds_tensor = None
                    parameter.ds_secondary_tensor = None


class ShardedFrozenModel(FrozenModel):
    """A frozen model whose weights are sharded by ZeRO 3. Every forward pass is a collective."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, config: dict[str, Any]) -> None:
        zero = {key: value for key, value in config["zero_optimization"].items() if key != "offload_optimizer"}
        config = config | {"zero_optimization": zero}
        self.spec = spec
        self.model = deepspeed.initialize(model=_build_sharded(spec, dtype, device, config), config=config)[0]
        self.model.requires_grad_(False).eval()


def _patch_bf16_optimizer(zero: BF16_Optimizer, max_grad_norm: float) -> None:
    """Replace the gradient accumulation and the step of ZeRO 1 in bf16 with versions that work on its flat buffers.

    DeepSpeed's own step synchronises with the host, and clips parameter by parameter. Its clipping also skips a
    parameter that got no gradient on this rank, although the all-reduce has given it the other ranks' gradients.
    """
    chunks = [chunk for flat in zero.fp32_groups_gradients_flat for chunk in flat.split(_NORM_CHUNK_NUMEL)]
    for weights, gradient in zip(
        zero.fp32_groups_flat_partition, zero.fp32_groups_gradient_flat_partition, strict=True
    ):
        weights.grad = gradient

    def accumulate(parameter: Tensor, group: int, index: int, clear_lp_grads: bool) -> None:
        if parameter.grad is not None:
            zero.fp32_groups_gradients[group][index].view_as(parameter).add_(parameter.grad)

    @torch.no_grad()
    def step() -> None:
        """Every rank has the whole reduced gradient, and updates its own partition."""
        zero._global_grad_norm = torch.nn.utils.get_total_norm(chunks)
        torch.nn.utils.clip_grads_with_norm_(zero.fp32_groups_flat_partition, max_grad_norm, zero._global_grad_norm)
        zero.optimizer.step()
        zero.update_lp_params()

    zero.overflow = False
    zero._update_hp_grad = accumulate
    zero.step = step


def _build_sharded(
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    config: dict[str, Any],
    inspect: Callable[[PreTrainedModel], None] | None = None,
) -> Model:
    with converting_for(spec.skeleton):
        model = spec.build(dtype, device, _zero_init(config), inspect)
    for wrapper in lora.expert_wrappers(model):
        set_z3_leaf_module(wrapper, True)  # All the parameters within it are then gathered when it is called.
    if isinstance(model, LinearHeadLM):
        # The chunked loss reads the LM head's weights without calling its module.
        for parameter in model.hf_model.get_output_embeddings().parameters():
            deepspeed.zero.register_external_parameter(model, parameter)
    return model


@contextmanager
def _gathered_block_by_block(model: PreTrainedModel) -> Iterator[None]:
    """Let a model that ZeRO 3 has sharded run before it has an engine. Unsharded parameters are left as they are."""
    nested = {inner for block in blocks_of(model) for child in block.children() for inner in child.modules()}
    blocks = [block for block in blocks_of(model) if block not in nested]  # Gathers of one parameter cannot nest.
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    outside_blocks = [parameter for parameter in model.parameters() if parameter not in in_blocks]
    gathered: list[ExitStack] = []

    def gather(block: torch.nn.Module, *_: object) -> None:
        gathered.append(ExitStack())
        gathered[-1].enter_context(deepspeed.zero.GatheredParameters(list(block.parameters())))

    with deepspeed.zero.GatheredParameters(outside_blocks), ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(gather))
            hooks.enter_context(block.register_forward_hook(lambda *_: gathered.pop().close()))
        yield


@contextmanager
def _zero_init(config: dict[str, Any]) -> Iterator[None]:
    """Make transformers build under `zero.Init`, so that no rank ever holds the full model."""
    sharding = HfDeepSpeedConfig(config)  # noqa: F841  transformers keeps only a weak reference to it.
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
