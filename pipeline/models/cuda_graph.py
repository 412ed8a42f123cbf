"""Replaying a decode step as a CUDA graph, which launches its hundreds of small kernels in one call."""

from collections.abc import Callable
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pipeline.core import fallbacks
from pipeline.core.devices import is_out_of_memory
from pipeline.core.errors import one_line

CUDA_GRAPHS = "CUDA graphs"
_TOLERANCE = 2e-2  # Relative. transformers may choose other kernels during a capture, as it does for experts.

Step = Callable[[Tensor], Tensor]

# What was wrong, if anything, with each model's first graph.
_faults: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()


class CudaGraph:
    """Captures a step at its first call, and replays it from then on. The step must be safe to repeat."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

    def run(self, step: Step, ids: Tensor) -> Tensor:
        """Return `step(ids)`, in a buffer that the next call overwrites."""
        if self._model not in _faults:
            _faults[self._model] = self._fault(step, ids)
            fallbacks.record(CUDA_GRAPHS, _faults[self._model])
        if _faults[self._model]:
            return step(ids)
        return self._replay(step, ids)

    def _fault(self, step: Step, ids: Tensor) -> str | None:
        try:
            # A step that waits for the host cannot be captured, and it is safer to find that out beforehand.
            torch.cuda.set_sync_debug_mode("error")
            try:
                expected = step(ids)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            self._replay(step, torch.zeros_like(ids))  # Other ids, to see that a replay reads its input.
            errors = (self._replay(step, ids) - expected).norm(dim=-1) / expected.norm(dim=-1)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return f"a decode step cannot be captured ({one_line(error)})"
        median = float(errors.quantile(0.5))
        if median <= _TOLERANCE:
            return None
        return f"a replayed step's logits differ from the eager ones by {median:.2%}"

    def _replay(self, step: Step, ids: Tensor) -> Tensor:
        if self._captured is None:
            self._captured = _capture(step, ids.clone())
        graph, static_ids, logits = self._captured
        static_ids.copy_(ids)
        graph.replay()
        return logits


def _capture(step: Step, ids: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
    """Return the graph, with its static input and output buffers."""
    graph = torch.cuda.CUDAGraph()
    stream = _capture_stream(ids.device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ids)  # A warm-up, in which cuBLAS allocates this stream's workspace.
    # Other threads, such as NCCL's watchdog, may go on calling CUDA.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        logits = step(ids)
    torch.cuda.current_stream().wait_stream(stream)
    return graph, ids, logits


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
