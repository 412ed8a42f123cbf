"""A validated recipe, with each stage wired to its inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Annotated, Any, Protocol

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from pipeline.config.corpus import CorpusSources
from pipeline.config.evaluation import ROLES, Evaluate, Evaluation
from pipeline.config.gates import Criterion, Gate
from pipeline.config.inputs import InputSpec
from pipeline.config.resources import Resources
from pipeline.config.shapes import Shape
from pipeline.config.sources import Source, mixture_weights
from pipeline.config.stage import DataConfig, StageConfig
from pipeline.config.values import (
    BaseConfig,
    Duration,
    Endpoint,
    Name,
    NonNegativeInt,
    TemplateKwargs,
    Text,
    VariableName,
    parse_duration,
)
from pipeline.config.yaml_loader import resolve_flags
from pipeline.core.errors import UsageError, suggest
from pipeline.store.inputs import Judge
from pipeline.store.manifest import BEST_STEP
from pipeline.store.names import JUDGE


class HasConfig(Protocol):
    """What the parser needs of a kind of stage."""

    @property
    def config(self) -> type[StageConfig]: ...

    @property
    def takes_rollout_workers(self) -> bool: ...


Kinds = Mapping[str, HasConfig]


class Logging(BaseConfig):
    tensorboard: bool = True
    """Write event files under `tensorboard/` in the store."""
    wandb: Annotated[Text | None, BeforeValidator(resolve_flags)] = None
    """A Weights & Biases project, as `PROJECT` or `ENTITY/PROJECT`."""


class JudgeConfig(BaseConfig):
    url: Endpoint
    """The base URL of an OpenAI-compatible API, such as `http://localhost:8000/v1`."""
    model: Text
    """The model's name at that endpoint."""
    instructions: Annotated[str, Field(min_length=1)] = "Judge how helpful, correct and harmless the reply is."
    """What to judge a reply by."""
    key_variable: VariableName = "BATON_JUDGE_KEY"
    """The environment variable that holds the API key, if the endpoint needs one."""
    timeout: Duration = "1min"
    """How long to wait for one verdict before trying again."""

    def as_input(self, name: str) -> Judge:
        return Judge(name, self.model, self.instructions, self.url, self.key_variable, parse_duration(self.timeout))


class RecipeConfig(BaseConfig):
    """The top level of a recipe."""

    name: Name
    """The NAME in artifact names, NAME/STAGE:vN. Defaults to the file's name."""
    seed: NonNegativeInt = 0
    """Seeds the weight initialisation, the data order and all sampling."""
    resources: Resources = Resources()
    """The default resources for every stage."""
    evaluate: Evaluate = Evaluate()
    """Evaluations to run after every stage that they apply to."""
    chat_template_kwargs: TemplateKwargs = Field({})
    """Variables for the chat template in every stage and evaluation, such as `{enable_thinking: false}`."""
    judges: dict[Name, JudgeConfig] = Field({})
    """Generative judges, by name. A stage uses one as the reward `judge:NAME`."""
    logging: Logging = Logging()
    """Where to log metrics, in addition to the store."""
    trust_remote_code: bool = False
    """Allow models to run their own custom Python code."""
    stages: Annotated[dict[str, Any], Field(min_length=1)]
    """The stages, keyed by name, in the order in which they run."""
    seeds: dict[Name, NonNegativeInt] = Field({})
    """Other seeds for some stages, by name, such as `{sft: 1}`."""

    @field_validator("seeds")
    @classmethod
    def _check_seeds(cls, seeds: dict[str, int], info: ValidationInfo) -> dict[str, int]:
        stages = info.data.get("stages", seeds)
        unknown = sorted(seeds.keys() - stages.keys())
        if unknown:
            raise ValueError(f"the recipe has no stage `{unknown[0]}`. {suggest(unknown[0], stages)}")
        return seeds


@dataclass(frozen=True)
class StageSpec:
    """A stage's config, with its inputs, resources, evaluations and gates resolved."""

    name: str
    config: StageConfig
    inputs: dict[str, str]  # Maps a role to an earlier stage's name, or to a reference outside the recipe.
    shape: Shape
    resources: Resources
    logging: Logging
    corpus: str | None  # Its model's pretraining corpus, if the recipe shows it.
    evaluations: list[Evaluation]
    every: int | None  # The interval in steps between evaluations during training.
    gates: list[Gate]
    best: Criterion | None = None
    corpus_sources: CorpusSources | None = None  # Of its `corpus` input, once they are known.
    test_sets: Mapping[str, list[Source]] = field(default_factory=dict)  # What it is decontaminated against, by task.
    test_benchmarks: Sequence[str] = ()  # Likewise: the harness's tasks, whose data is fetched only if the stage runs.
    inherited: list[str] = field(default_factory=list)  # Of a branch: the keys whose values are its parent's.

    @property
    def evaluates_in_training(self) -> bool:
        is_scheduled = self.every is not None or self.best is not None
        return is_scheduled and any(evaluation.task.periodic for evaluation in self.evaluations)

    def uses(self) -> list[tuple[str, str, InputSpec]]:
        """List the dependencies of the stage and its evaluations, as (recipe key, name, requirements)."""
        needs = self.config.all_needs()
        uses = [(role, source, needs.get(role, InputSpec(None, ()))) for role, source in self.inputs.items()]
        for evaluation in self.evaluations:
            for role, source in evaluation.inputs.items():
                uses.append((f"evaluate.{role}", source, ROLES.get(role, InputSpec(None, ()))))
        if self.config.code:
            uses.append(("kind", self.config.kind, InputSpec(None, ())))
        return uses

    def sources(self) -> list[str]:
        """Return the distinct names of its dependencies."""
        return list(dict.fromkeys(source for _, source, _ in self.uses()))

    def data(self) -> list[Source]:
        """Return the data sources of the stage, except those in the store, and of its evaluations."""
        sources = [source for source in self.config.sources() if not source.stored]
        sources += chain(*self.test_sets.values())
        for evaluation in self.evaluations:
            sources += chain(*evaluation.sources)
        return sources

    def weights(self) -> list[float] | None:
        return mixture_weights(self.config.sources())

    def metrics(self) -> list[str]:
        """Return the name of every metric that the finished stage will have."""
        metrics = list(self.config.reported())
        if self.best:
            metrics.append(BEST_STEP)
        if "held_out_loss" in metrics and self.corpus_sources and len(self.corpus_sources.names) > 1:
            metrics += [f"held_out_loss.{name}" for name in self.corpus_sources.names]
        for evaluation in self.evaluations:
            metrics += evaluation.metrics
        return metrics


@dataclass(frozen=True)
class Recipe:
    """A parsed and validated recipe."""

    name: str
    seed: int
    stages: dict[str, StageSpec]
    document: dict[str, Any]  # Has absolute paths, so it parses to the same recipe from any folder.

    @property
    def trust_remote_code(self) -> bool:
        return self.document.get("trust_remote_code", False)

    @property
    def judges(self) -> dict[str, Judge]:
        """The judges, keyed by the names by which stages refer to them."""
        blocks = self.document.get("judges", {})
        return {JUDGE + name: JudgeConfig(**block).as_input(JUDGE + name) for name, block in blocks.items()}

    def seed_of(self, stage: str) -> int:
        return self.document.get("seeds", {}).get(stage, self.seed)

    def with_sources(self, transform: Callable[[Source], Source]) -> "Recipe":
        """Return a copy with `transform` applied to every data source. `document` is left unchanged."""

        def transform_stage(stage: StageSpec) -> StageSpec:
            config = stage.config
            if isinstance(config, DataConfig):
                config = config.model_copy(update={"data": list(map(transform, config.data))})
            evaluations = [evaluation.with_sources(transform) for evaluation in stage.evaluations]
            test_sets = {task: list(map(transform, sources)) for task, sources in stage.test_sets.items()}
            return replace(stage, config=config, evaluations=evaluations, test_sets=test_sets)

        return replace(self, stages={name: transform_stage(stage) for name, stage in self.stages.items()})

    def downstream_of(self, name: str) -> list[str]:
        """Return the stages that are made from this one, directly or not."""
        downstream: list[str] = []
        for stage in self.stages.values():
            if {name, *downstream} & set(stage.inputs.values()):
                downstream.append(stage.name)
        return downstream

    def until(self, last: str | None) -> "Recipe":
        """Return a copy without the stages after `last`."""
        names = list(self.stages)
        if last is not None and last not in names:
            raise UsageError(f"The recipe has no stage `{last}`. {suggest(last, names)}")
        kept = names[: names.index(last) + 1] if last else names
        return replace(self, stages={name: self.stages[name] for name in kept})
