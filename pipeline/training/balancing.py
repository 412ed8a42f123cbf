"""Training a mixture of experts with its load-balancing loss, whatever the micro-batches and the world size.

The loss multiplies the router's probabilities by the experts' load over the global batch, which is known only once all
of its micro-batches have run. So the gradient uses the previous update's load. The logged loss uses the current one.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pipeline.core.distributed import ProcessGroup
from pipeline.models.model import Model
from pipeline.models.routing import Routing, router_loss


class LoadBalancer:
    """Collects what a model's routers do during an update, and turns it into a loss and metrics."""

    def __init__(self, model: Model, coefficient: float, pg: ProcessGroup) -> None:
        self._model = model
        self._coefficient = coefficient
        self._pg = pg
        self._experts_per_token = model.hf_model.config.get_text_config().num_experts_per_tok
        # [layers, experts]: the previous update's assignments, divided by its loss's count. A checkpoint stores it.
        self.load: Tensor | None = None
        self._totals: Tensor | None = None  # [2, layers, experts]: this update's `Routing` so far, on this rank.

    def begin(self, forward: Callable[..., object], micro_batches: Iterable[tuple[Any, ...]], count: int) -> None:
        """Begin an update. If there was none before it, measure the load with forward passes alone."""
        if self.load is None:
            for micro_batch in micro_batches:
                self._model.routings = []
                forward(*micro_batch)
                self._collect()
            self.finish(count)
        self._model.routings = []

    def loss(self) -> Tensor | float:
        """The weighted loss of the forward passes since the last call, to be divided by the update's count."""
        routing = self._collect()
        if routing is None or self.load is None:
            return 0.0
        return self._coefficient * router_loss(self.load, routing.probabilities, self._tokens(self.load))

    def finish(self, count: int) -> dict[str, Tensor]:
        """End the update, and return its metrics. An expert's load is 1 if it gets an even share of its layer's."""
        totals = self._totals
        self._totals = None
        self._model.routings = None
        if totals is None:  # The model does not give its router logits.
            return {}
        assignments, probabilities = self._pg.all_reduce(totals)
        self.load = assignments / count
        relative_load = assignments / assignments.mean()
        return {
            "router_loss": router_loss(assignments, probabilities, self._tokens(assignments)),
            "expert_load_max": relative_load.max(),
            "expert_load_min": relative_load.min(),
        }

    def _collect(self) -> Routing | None:
        routings = self._model.routings
        self._model.routings = []
        if not routings:
            return None
        sums = torch.stack([torch.stack(routing) for routing in routings]).sum(0)
        self._totals = sums.detach() + (0 if self._totals is None else self._totals)
        return Routing(*sums)

    def _tokens(self, assignments: Tensor) -> Tensor:
        return assignments[0].sum() / self._experts_per_token
