"""A model in training: building it, and one optimizer step on a global batch."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from pipeline.config.stage import TrainingConfig
from pipeline.core import activity
from pipeline.core.timing import timed
from pipeline.models.frozen import LoraBaseModel, ReferenceModel
from pipeline.models.routing import balancing_coefficient
from pipeline.models.spec import ModelSpec
from pipeline.store.manifest import Metrics
from pipeline.training import state
from pipeline.training.balancing import EXPERT_LOAD, LoadBalancer
from pipeline.training.context import StageContext
from pipeline.training.engine import Engine, TorchEngine
from pipeline.training.optimizer import OptimizerConfig
from pipeline.training.setup import Setup, choose_setup

T = TypeVar("T")

# The learner that becomes the artifact. Its files are at the top of a checkpoint, and any other's in a subfolder.
MAIN = "model"

# Sums over a micro-batch. `loss` is minimised, and the others are logged.
LossSums = Mapping[str, Tensor]


@dataclass(frozen=True)
class LossTerm:
    """One of the losses that an update adds up: `weight * sum(loss(batch)) / count`."""

    batch: Sequence[Any]
    loss: Callable[[Sequence[Any]], LossSums]
    count: int
    weight: float = 1.0
    prefix: str = ""  # Prepended to its metrics' names.


class Learner:
    """A model in training, with its engine and its learning rate."""

    def __init__(self, name: str, engine: Engine, config: TrainingConfig, peak_lr: float) -> None:
        self.name, self.engine = name, engine
        self.config = config.model_copy(update={"lr": peak_lr})  # The stage's settings, with the values that are used.
        self.lr = self.peak_lr = peak_lr
        self._unchecked: list[tuple[Tensor, Tensor]] = []  # Each update's loss and gradient norm.
        coefficient = balancing_coefficient(engine.spec.config)
        self.balancer = None if coefficient is None else LoadBalancer(engine.model, coefficient, engine.pg)

    def __call__(self, *arguments: Any) -> Tensor:
        return self.engine(*arguments)

    def update(
        self, batch: Sequence[T], loss: Callable[[Sequence[T]], LossSums], count: int, *others: LossTerm
    ) -> dict[str, Tensor]:
        """One optimizer step on a global batch, and on any other terms. Returns the means of the loss's sums.

        `count` is the number of tokens or examples in the whole global batch, so the gradient does not depend on how
        the batch is split among ranks and micro-batches. The means stay on the device, so the host need not wait.
        """
        engine, balancer = self.engine, self.balancer
        if balancer:
            balancer.begin(loss, engine.pg.micro_batches(batch, engine.setup.micro_batch), count)
        local = self._accumulate_gradients(LossTerm(batch, loss, count), balancer)
        routing_metrics = balancer.finish(count) if balancer else {}
        for term in others:
            local |= self._accumulate_gradients(term)
        engine.optimizer.updates += 1
        for group in engine.optimizer.param_groups:
            group["lr"] = self.lr
        grad_norm = engine.step()
        means = dict(zip(local, engine.pg.all_reduce(torch.stack(list(local.values()))), strict=True))
        self._unchecked.append((means["loss"], grad_norm))
        return means | routing_metrics | {"grad_norm": grad_norm}

    def check_finite(self) -> None:
        """Raise `NotFinite` if an update since the last call has diverged. This waits for the device."""
        updates, self._unchecked = self._unchecked, []
        for loss, grad_norm in updates:
            for what, value in (("loss", loss), ("gradient", grad_norm)):
                if not math.isfinite(value):
                    raise state.NotFinite(f"the {what} is not finite")

    @timed("forward_backward")
    def _accumulate_gradients(self, term: LossTerm, balancer: LoadBalancer | None = None) -> dict[str, Tensor]:
        """Gradient accumulation over this rank's micro-batches. Returns this rank's part of each mean."""
        engine = self.engine
        totals = torch.zeros((), device=engine.pg.device)
        for micro_batch in engine.pg.micro_batches(term.batch, engine.setup.micro_batch):
            sums = term.loss(micro_batch)
            loss = sums["loss"] + balancer.loss() if balancer else sums["loss"]
            engine.backward(loss * term.weight / term.count)
            totals = totals + torch.stack([value.detach().float() for value in sums.values()])
        return {term.prefix + key: total for key, total in zip(sums, totals / term.count, strict=True)}

    @torch.no_grad()
    def validate(self, terms: Iterable[LossTerm]) -> Metrics:
        """Return the means of a loss's sums over several batches, without updating the model."""
        pg, count = self.engine.pg, 0
        totals = torch.zeros((), device=pg.device)
        for term in terms:
            activity.tick()
            count += term.count
            for micro_batch in pg.micro_batches(term.batch, self.engine.setup.micro_batch):
                sums = term.loss(micro_batch)
                totals = totals + torch.stack([value.float() for value in sums.values()])
        return dict(zip(sums, (pg.all_reduce(totals) / count).tolist(), strict=True))

    @torch.no_grad()
    @timed("scoring")
    def map(self, function: Callable[[Sequence[T]], Sequence[Any]], items: Sequence[T]) -> list[Any]:
        """Run inference sharded over the ranks, in micro-batches of the size that training uses."""
        return self.engine.pg.map(function, items, self.engine.setup.micro_batch)


def build_learner(
    context: StageContext[TrainingConfig],
    spec: ModelSpec,
    max_tokens: int,
    *,
    name: str = MAIN,
    lr: float | None = None,
    static_flops: int = 0,
    setup: Setup | None = None,
    **optimizer_options: Any,
) -> Learner:
    """Build a model with its optimizer, from the context's checkpoint if there is one.

    `max_tokens` is the most tokens that one row of a batch holds. If every batch has the same shape, `static_flops`
    is the stage's total FLOPs, which decides whether to compile. A stage's later learners pass its first one's `setup`.
    """
    config, checkpoint = context.config, context.checkpoint
    if config.adapter:
        spec = replace(spec, lora=config.adapter, seed=context.seed)
    if checkpoint:
        spec = spec.restored(saved := checkpoint.folder_with(lambda _: True) / subfolder(name))
    if setup is None:
        setup = context.pg.broadcast(lambda: choose_setup(context, spec, max_tokens, static_flops))
        torch.set_num_threads(setup.threads)
    optimizer = OptimizerConfig(config.optimizer, config.weight_decay, config.max_grad_norm, **optimizer_options)
    engine = _engine_class(setup)(spec, optimizer, setup, context.resources, context.pg)
    state.load_weights(engine, spec)
    if checkpoint:
        state.load_optimizer(engine, saved)
        engine.optimizer.updates = checkpoint.manifest.details["updates"][name]
    learner = Learner(name, engine, config, lr or config.learning_rate(spec.parameters))
    if learner.balancer and checkpoint and (load := checkpoint.manifest.details.get(EXPERT_LOAD, {}).get(name)):
        learner.balancer.load = torch.tensor(load, device=context.pg.device)
    return learner


def mean_over(updates: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Average the metrics of several updates, on the device."""
    return {key: torch.stack([update[key] for update in updates]).double().mean() for key in updates[0]}


def load_reference(start: ModelSpec, policy: Learner) -> ReferenceModel:
    """Load the frozen reference model that the policy started from. With LoRA it shares the policy's weights."""
    engine = policy.engine
    return LoraBaseModel(engine) if engine.spec.lora else engine.load_frozen(start)


def subfolder(learner: str) -> str:
    return "" if learner == MAIN else learner


def _engine_class(setup: Setup) -> type[Engine]:
    if setup.engine == "torch":
        return TorchEngine
    from pipeline.training.zero import ZeroEngine  # DeepSpeed is slow to import, and not installed everywhere.

    return ZeroEngine
