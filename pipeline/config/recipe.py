"""A whole recipe, checked, with each stage wired to its inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from pipeline.config.evaluation import ROLES, Evaluate, Evaluation
from pipeline.config.gates import Criterion, Gate
from pipeline.config.inputs import InputSpec
from pipeline.config.resources import Resources
from pipeline.config.shapes import Shape
from pipeline.config.sources import Source, weights_of
from pipeline.config.stage import DataConfig, StageConfig
from pipeline.config.values import BaseConfig, Name, NonNegativeInt, Text
from pipeline.core.errors import UsageError, suggest
from pipeline.store.manifest import BEST_STEP


@dataclass(frozen=True)
class Kind:
    """A kind of stage. Its algorithm imports torch, so it is named as `module:attribute`, and imported when it runs."""

    config: type[StageConfig]
    algorithm: str


Kinds = Mapping[str, Kind]


class Logging(BaseConfig):
    tensorboard: bool = True
    """Write event files under `tensorboard/` in the store."""
    wandb: Text | None = None
    """A Weights & Biases project, as `PROJECT` or `ENTITY/PROJECT`."""


class RecipeConfig(BaseConfig):
    name: Name
    """Artifacts are NAME/STAGE:vN. By default the file's name."""
    seed: NonNegativeInt = 0
    """Decides the first weights, the order of the data and every sample."""
    resources: Resources = Resources()
    """For every stage."""
    evaluate: Evaluate = Evaluate()
    """Run after every stage that it fits."""
    logging: Logging = Logging()
    """Where metrics go besides the store."""
    trust_remote_code: bool = False
    """Let models run Python files of their own."""
    stages: Annotated[dict[str, Any], Field(min_length=1)]
    """In order, by name."""


@dataclass(frozen=True)
class StageSpec:
    name: str
    config: StageConfig
    inputs: dict[str, str]  # By role: an earlier stage's name, or a reference to something outside the recipe.
    shape: Shape
    resources: Resources
    logging: Logging
    corpus: str | None  # What its model was pretrained on, as far as the recipe tells.
    evaluations: list[Evaluation]
    every: int | None  # Steps between evaluations within it.
    gates: list[Gate]
    best: Criterion | None = None

    @property
    def on_workers(self) -> bool:
        """Whether it runs on the workers. Tokenizing runs as Ray tasks instead."""
        return self.config.product != "tokens"

    def uses(self) -> list[tuple[str, str, InputSpec]]:
        """All that it and its evaluations take from elsewhere: the recipe's key, what that names, and what will do."""
        needs = self.config.all_needs()
        code = [("kind", self.config.kind, InputSpec(None, ()))] if self.config.code else []
        evaluating = [(role, source) for each in self.evaluations for role, source in each.inputs.items()]
        return (
            [(role, source, needs[role]) for role, source in self.inputs.items()]
            + [(f"evaluate.{role}", source, ROLES[role]) for role, source in evaluating]
            + code
        )

    def sources(self) -> list[str]:
        return list(dict.fromkeys(source for _, source, _ in self.uses()))

    def data(self) -> list[Source]:
        """Its own, but for what is in the store, and its evaluations'."""
        own = [each for each in self.config.sources() if not each.stored]
        return own + [source for each in self.evaluations for data in each.sources for source in data]

    def weights(self) -> list[float] | None:
        return weights_of(self.config.sources())

    def metrics(self) -> list[str]:
        """Every metric that the finished stage will have."""
        own = [*self.config.reported(), *([BEST_STEP] if self.best else [])]
        return own + [name for each in self.evaluations for name in each.metrics]


@dataclass(frozen=True)
class Recipe:
    name: str
    seed: int
    stages: dict[str, StageSpec]
    document: dict[str, Any]  # Parses to the same recipe from any folder.

    @property
    def trust_remote_code(self) -> bool:
        return self.document.get("trust_remote_code", False)

    def with_sources(self, change: Callable[[Source], Source]) -> "Recipe":
        """The same recipe, with every source of data changed. The document stays as it was written."""

        def changed(stage: StageSpec) -> StageSpec:
            config = stage.config
            if isinstance(config, DataConfig):
                config = config.model_copy(update={"data": list(map(change, config.data))})
            evaluations = [each.with_sources(change) for each in stage.evaluations]
            return replace(stage, config=config, evaluations=evaluations)

        return replace(self, stages={name: changed(stage) for name, stage in self.stages.items()})

    def until(self, last: str | None) -> "Recipe":
        names = list(self.stages)
        if last is not None and last not in names:
            raise UsageError(f"The recipe has no stage `{last}`. {suggest(last, names)}")
        kept = names[: names.index(last) + 1] if last else names
        return replace(self, stages={name: self.stages[name] for name in kept})
