"""Borrowing a loss from one of TRL's trainers, while Baton's loop and engine do the rest.

TRL's own loop would write checkpoints that hold pickles and depend on the number of workers. This file and the tasks
of `dpo` and `grpo` use TRL's internals, which is why its version is pinned.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from pipeline.training.learner import Learner, LossSums

# How accelerate learns of other ranks. The engine all-reduces the gradients, so each trainer is told that it is alone.
_SINGLE_PROCESS = dict.fromkeys(("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"), "1")
_SINGLE_PROCESS |= {"RANK": "0", "LOCAL_RANK": "-1"}


class LossOnly:
    """A mixin for a TRL trainer, whose data and reference model are then Baton's."""

    def _send_telemetry(self) -> None:
        pass

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset

    _precompute_ref_logps = _prepare_dataset


class TRLLoss:
    """Computes a TRL trainer's loss on a learner's model."""

    def __init__(
        self, trainer_class: type, args_class: type, learner: Learner, args: Mapping[str, Any], **arguments: Any
    ) -> None:
        """The learner's model must be `padded`."""
        self._learner, engine = learner, learner.engine
        self._device = engine.pg.device
        # `use_cpu` only keeps the trainer from choosing a GPU, and moving the model there.
        overrides = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
        with (
            _environment(ACCELERATE_TORCH_DEVICE=str(self._device), **_SINGLE_PROCESS),
            tempfile.TemporaryDirectory() as folder,
        ):
            self._trainer = trainer_class(
                model=engine.model.hf_model,
                # With a nonzero beta, the trainer would load its own reference model.
                args=args_class(folder, **overrides, **{**args, "beta": 0.0}, router_aux_loss_coef=0.0),
                train_dataset=Dataset.from_dict({"prompt": ["unused"]}),
                processing_class=engine.spec.chat.tokenizer,
                **arguments,
            )
        self._trainer.beta = args["beta"]
        self._trainer.current_gradient_accumulation_steps = 1

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Tensor]:
        return self._trainer.data_collator(examples)

    def sums(self, inputs: Mapping[str, Tensor], count: int, logged: Mapping[str, str]) -> LossSums:
        """The loss and the `logged` metrics, as sums over the `count` pairs or tokens that the trainer averaged.

        A rank with an empty micro-batch must still run the forward pass, on any inputs, with a count of zero.
        """
        on_device = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        means = {"loss": self._learner(lambda model: self._trainer.compute_loss(model, on_device))}
        log = self._trainer._metrics.pop("train")
        means |= {name: torch.tensor(log[trl_name][0], device=self._device) for name, trl_name in logged.items()}
        self._trainer._metrics["train"] = type(log)(list)
        return {name: mean * count for name, mean in means.items()}


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    """Restores the whole environment afterwards, since a trainer sets variables of its own."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
