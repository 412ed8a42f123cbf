"""The DeepSpeed engine. Every use of DeepSpeed's internals is in this file, which is why its version is pinned."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

import deepspeed
from torch import Tensor
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from pipeline.models.frozen import FrozenModel
from pipeline.models.model import LinearHeadLM, Model
from pipeline.training.engine import Engine
from pipeline.training.optimizer import ParamShard, Partition, shape_of

# On CPU, DeepSpeed would compile a shared-memory collective at first use, which takes minutes and needs a compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

_MAX_BUCKET = 10**8


class ZeroEngine(Engine):
    @cached_property
    def _config(self) -> dict[str, Any]:
        on_gpu = self.pg.device.type == "cuda"
        # Buckets are allocated whole, and the default size is 500 million values.
        bucket = min(self.spec.parameters + 1024, _MAX_BUCKET)
        zero: dict[str, Any] = {
            "stage": self.setup.zero,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket + bucket % 2,
            # ZeRO 1 cannot overlap when the caller decides how many passes make a step.
            "overlap_comm": on_gpu and self.setup.zero > 1,
        }
        if self._resources.offload_optimizer:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": self._optimizer_config.max_grad_norm,
            # The gradient's norm shows an overflow too, and saves a pass and a collective.
            "bf16": {"enabled": self.setup.precision == "bf16", "check_grad_overflow": False},
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def _build(self) -> Model:
        deepspeed.init_distributed("nccl" if self.pg.device.type == "cuda" else "gloo", auto_mpi_discovery=False)
        if self.setup.zero < 3:
            return super()._build()
        # While this lives, transformers builds under `zero.Init`, so that no rank ever holds the whole model.
        sharding = HfDeepSpeedConfig(self._config)  # noqa: F841
        try:
            model = self.spec.build(self.setup.dtype)
        finally:
            unset_hf_deepspeed_config()
        for buffer in model.buffers():
            buffer.data = buffer.data.to(self.pg.device)
        if isinstance(model, LinearHeadLM) or self.spec.padded:
            # The chunked head, and TRL's, read these without calling the module that owns them.
            for parameter in model.hf_model.get_output_embeddings().parameters():
                deepspeed.zero.register_external_parameter(model, parameter)
        return model

    def _partition(self) -> list[Partition]:
        self._engine, self._zero, _, _ = deepspeed.initialize(
            model=self.model, optimizer=self.optimizer, config=self._config
        )
        names = {id(parameter): name for name, parameter in self.model.hf_model.named_parameters()}
        return list(self._sliced_parameters(names) if self.setup.zero == 3 else self._sliced_groups(names))

    def _sliced_groups(self, names: dict[int, str]) -> Iterator[Partition]:
        """ZeRO 1 and 2 lay a group's parameters end to end, and give each rank one stretch."""
        for group, flat in enumerate(self._zero.single_partition_of_fp32_groups):
            pieces = []
            for parameter in self._zero.bit16_groups[group]:
                start = offset = numel = 0
                if mapping := parameter._hp_mapping:
                    start, numel = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
                    offset = mapping.hp_fragment_address.start
                pieces.append(ParamShard(names[id(parameter)], parameter.shape, start, offset, numel))
            yield Partition(flat, pieces, group)

    def _sliced_parameters(self, names: dict[int, str]) -> Iterator[Partition]:
        """ZeRO 3 pads each parameter to a multiple of the ranks, and gives each rank one slice of it."""
        for index, flat in enumerate(self._zero.fp32_partitioned_groups_flat):
            parameters = self._zero.fp16_groups[index]
            sizes = [parameter.partition_numel() for parameter in parameters]
            pieces = []
            for parameter, size, offset in zip(parameters, sizes, accumulate(sizes, initial=0), strict=False):
                start = min(self.pg.rank * size, parameter.ds_numel)
                numel = min(size, parameter.ds_numel - start)
                pieces.append(ParamShard(names[id(parameter)], shape_of(parameter), start, offset, numel))
            yield Partition(flat, pieces, self._zero.sub_group_to_group_id[index])

    def _forward(self, *arguments: Any) -> Tensor:
        return self._engine(*arguments)

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over the ranks.
        self._engine.backward(loss * self.pg.size, scale_wrt_gas=False)

    def step(self) -> float:
        self._engine.step()
        # A norm that is not finite shows as an overflow, or in bf16 as -1.
        norm = math.nan if self._zero.overflow else float(self._engine.get_global_grad_norm())
        return norm if norm >= 0 else math.nan

    def assign(self, name: str, value: Tensor) -> None:
        with deepspeed.zero.GatheredParameters(self.model.hf_model.get_parameter(name), modifier_rank=0):
            super().assign(name, value)

    def full_parameter(self, name: str) -> Tensor:
        with deepspeed.zero.GatheredParameters(self.model.hf_model.get_parameter(name)):
            return super().full_parameter(name)

    def unsharded(self) -> Any:
        """Under ZeRO 3 every forward pass is a collective, so ranks whose replies end at different times would hang."""
        if self.setup.zero < 3:
            return super().unsharded()
        for parameter, copy in zip(self.model.parameters(), self._twin.parameters(), strict=True):
            with deepspeed.zero.GatheredParameters(parameter):
                copy.copy_(parameter.data)
        return self._twin.eval()

    @cached_property
    def _twin(self) -> Model:
        return FrozenModel(self.spec, self.setup.dtype, self.pg.device).model

    def close(self) -> None:
        self._engine.destroy()
