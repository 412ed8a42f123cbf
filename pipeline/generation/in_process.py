"""What the generators that run a model in this process share: its weights, and the memory for their KV cache."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from pipeline.generation.generator import Generator
from pipeline.models.memory import HOST_KV_BYTES, kv_share, planned_kv_bytes
from pipeline.models.model import LanguageModel


class InProcessGenerator(Generator):
    """It samples from `model` itself, which must be in eval mode whenever it steps."""

    def __init__(self, model: LanguageModel, stop_ids: Collection[int]) -> None:
        super().__init__()
        self.model = model
        self.stop_ids = frozenset(stop_ids)
        # It decides which rows wait, and so the rounding. It never rises, and a run that resumes must restore it.
        self.max_kv_bytes: int | None = None

    def kv_budget(self) -> int:
        """Lower `max_kv_bytes` to what is free now, and return it."""
        device = self.model.device
        if self.max_kv_bytes is None:
            self.max_kv_bytes = _planned_kv_bytes(device)
        self.max_kv_bytes = min(self.max_kv_bytes, _free_kv_bytes(device))
        return self.max_kv_bytes

    @torch.no_grad()
    def load_weights(self, tensors: Iterable[tuple[str, Tensor]], version: int) -> None:
        assert not self.is_busy
        state = None
        for name, tensor in tensors:
            state = state or self.model.hf_model.state_dict()
            state[name].copy_(tensor)
        self.version = version


def _planned_kv_bytes(device: torch.device) -> int:
    """By the GPU's size and the tensors held. What is free varies also with NCCL's buffers and with other processes."""
    if device.type != "cuda":
        return HOST_KV_BYTES
    return planned_kv_bytes(torch.cuda.mem_get_info(device)[1] - torch.cuda.memory_allocated(device))


def _free_kv_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return HOST_KV_BYTES
    cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return kv_share(torch.cuda.mem_get_info(device)[0] + cached_by_torch)
