"""`baton.Stage`, the base class of a custom stage."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import ConfigDict

from pipeline.config.shapes import Workload
from pipeline.config.sources import RowOptions
from pipeline.config.stage import ChatDataConfig, FineTuningConfig
from pipeline.core.errors import suggest
from pipeline.data.rows import Message

if TYPE_CHECKING:
    from torch import Tensor


_LAYOUTS = ("chat", "ranked", "prompts")


class Stage(ChatDataConfig, FineTuningConfig):
    """Fine-tuning with a custom loss. A subclass's annotated attributes become recipe keys."""

    model_config = ConfigDict(use_attribute_docstrings=False)

    revision = 1
    product = "chat"
    layout = "chat"
    metrics = (*FineTuningConfig.metrics, "examples_per_second")
    tuned_lr, lr_falloff = 2e-4, 0.65
    reports: ClassVar[tuple[str, ...]] = ()  # The names of the extra metrics that `loss` returns.
    uses_reference: ClassVar[bool] = False  # Whether `loss` gets a frozen reference model's log-probabilities.

    @abstractmethod
    def conversations(self, row: Any) -> list[list[Message]]:
        """Return the conversations to run through the model for this row. An empty list drops the row."""

    @abstractmethod
    def loss(self, row: Any, logprobs: list[Tensor], reference: list[Tensor] | None) -> Tensor | Mapping[str, Any]:
        """Return one row's loss, given the log-probabilities of the assistant's tokens in each of its conversations."""

    @classmethod
    def check_definition(cls) -> None:
        if cls.layout not in _LAYOUTS:
            raise ValueError(f"`{cls.layout}` is no layout. {suggest(str(cls.layout), _LAYOUTS)}")
        if isinstance(cls.reports, str):
            raise ValueError(f'`reports` is a tuple of names, as in `("{cls.reports}",)`')
        cls.model_rebuild()

    def row_options(self) -> RowOptions:
        """The stage gets disputed pairs too, each with its `dispute`."""
        return RowOptions(self.chat_template_kwargs, keep_disputed_pairs=True)

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        workload = super().workload(context, data_tokens)
        if not self.uses_reference:
            return workload
        return replace(workload, passes=4, reference_role=None if self.adapter else "reference")

    def reported(self) -> tuple[str, ...]:
        return (*self.metrics, *self.reports)
