"""The recipe keys of an `average` stage."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, ValidationInfo, model_validator

from pipeline.config.inputs import InputSpec
from pipeline.config.shapes import Shape
from pipeline.config.stage import StageConfig
from pipeline.config.values import ModelReference, Positive, one_or_more
from pipeline.store.manifest import Product

_MODELS: tuple[Product, ...] = ("base", "chat", "reward")
_COUNTS_AS = {"base": "pretrain", "chat": "sft", "reward": "reward"}


class AverageConfig(StageConfig):
    revision = 1
    unfingerprinted = StageConfig.unfingerprinted | {"makes"}

    start: Annotated[list[ModelReference], one_or_more(str)] = Field(alias="from")
    """The models to average: stages, artifacts, checkpoints, folders or Hub models."""
    weights: list[Positive] | None = None
    """One for each model. They are scaled to sum to one, and are equal by default."""
    allow_different_configs: bool = False
    """Average models that differ in a setting such as the RoPE base. The result has the first chat model's config."""
    makes: Literal["base", "chat", "reward"] | None = None
    """The kind of model, for evaluations and later stages. Defaults to that of the stages in `from`, or to `chat`."""

    _stage_products: list[Any] = PrivateAttr([])  # Of the models in `from`. None for one from outside the recipe.

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        if len(self.start) < 2:
            raise ValueError("`from` must list at least two models, as in `[mine/sft@100, mine/sft@200]`")
        if self.weights is not None and len(self.weights) != len(self.start):
            raise ValueError(f"`from` lists {len(self.start)} models, and `weights` has {len(self.weights)} numbers")
        products = (info.context or {}).get("products", {})
        self._stage_products = [products.get(name) for name in self.start]
        return self

    @property
    def product(self) -> Product:  # type: ignore[override]
        if self.makes:
            return self.makes
        if "reward" in self._stage_products:
            return "reward"
        return "base" if set(self._stage_products) == {"base"} else "chat"

    def shares(self) -> list[float]:
        """The weights, scaled to sum to one."""
        weights = [Fraction(str(weight)) for weight in self.weights or [1] * len(self.start)]
        return [float(weight / sum(weights)) for weight in weights]

    def needs(self) -> dict[str, InputSpec]:
        roles = ["from", *(f"from.{number}" for number in range(2, len(self.start) + 1))]
        return {role: InputSpec(name, _MODELS) for role, name in zip(roles, self.start, strict=True)}

    def counts_as(self) -> str:
        return _COUNTS_AS[self.product]

    def fingerprinted_settings(self) -> dict[str, Any]:
        return super().fingerprinted_settings() | {"weights": self.shares()}

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        return inputs["from"]
