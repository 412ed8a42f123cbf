"""The kinds of the stages that run in the training loop."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pipeline.config.recipe import StageSpec
from pipeline.config.reference import ReferenceConfig
from pipeline.config.rollouts import RLConfig, RolloutConfig
from pipeline.config.shapes import Dimensions
from pipeline.config.stage import TrainingConfig
from pipeline.core.errors import Diverged
from pipeline.planning.checks import CheckContext
from pipeline.planning.estimates import Estimate, EstimateContext, Output
from pipeline.planning.generator_checks import check_generator
from pipeline.planning.kind import Kind
from pipeline.planning.model_checks import check_starting_model
from pipeline.planning.reference_checks import check_reference
from pipeline.planning.reward_checks import check_probes, check_rewards
from pipeline.planning.training_estimates import estimate_training
from pipeline.store.manifest import Manifest, Snapshot
from pipeline.training.context import StageRun
from pipeline.training.workers import Workers


class TrainingKind(Kind[Workers]):
    """Its config is a `TrainingConfig`, and its task a `Task`."""

    shown_settings: ClassVar[tuple[str, ...]] = ("lr", "batch_size")  # Those that `baton plan` shows as resolved.

    def check(self, stage: StageSpec, context: CheckContext) -> None:
        super().check(stage, context)
        self.check_model(stage, context)

    def check_model(self, stage: StageSpec, context: CheckContext) -> None:
        with context.at(stage, "from"):
            check_starting_model(stage, context, lambda model_config: self.model_changes(stage, model_config))
        if isinstance(stage.config, ReferenceConfig):
            with context.at(stage, "reference"):
                check_reference(stage, context)

    def estimate(self, stage: StageSpec, context: EstimateContext) -> tuple[Estimate, Output]:
        gains_template = stage.config.product != "base"
        shape = replace(context.shape, has_chat_template=True) if gains_template else context.shape
        output = Output(shape, context.tokenizer)
        dimensions = context.shape.dimensions
        if not dimensions:
            parameters = context.artifact.snapshot.manifest.details.parameters if context.artifact else None
            return Estimate(parameters=parameters), output
        config = self.resolved_config(stage, dimensions, context)
        values = {key: getattr(config, key) for key in self.shown_settings}
        settings = {key: value for key, value in values.items() if value is not None}
        estimate = estimate_training(replace(stage, config=config), dimensions, context)
        return replace(estimate, settings=settings), output

    def run(self, stage_run: StageRun, workers: Workers) -> Snapshot:
        from pipeline.training.loop import Trainer
        from pipeline.training.task import Task

        task_class: type[Task] = self.load_task()
        return Trainer(task_class, stage_run, workers).train()

    def resolved_settings(self, stage: StageSpec, parameters: int | None) -> dict[str, Any]:
        settings = super().resolved_settings(stage, parameters)
        if parameters is not None:
            settings["lr"] = _config_of(stage).learning_rate(parameters)
        return settings

    def check_artifact(self, stage: StageSpec, artifact: Snapshot) -> list[str]:
        divergence = artifact.manifest.details.divergence
        if not divergence:
            return []
        if divergence.lasting and _config_of(stage).stop_on_divergence:
            raise Diverged.of(divergence.message)
        return [f"Warning: {divergence.message}"]

    def model_changes(self, stage: StageSpec, model_config: dict[str, Any]) -> Mapping[str, Any]:
        """What the stage changes in the config of its starting model."""
        return {}

    def resolved_config(self, stage: StageSpec, dimensions: Dimensions, context: EstimateContext) -> TrainingConfig:
        """The config, with a value for each setting that depends on the model's size."""
        config = _config_of(stage)
        return config.model_copy(update={"lr": config.learning_rate(dimensions.parameters)})


class RolloutKind(TrainingKind):
    """Its config is a `RolloutConfig`, and its task an `OnPolicyTask`."""

    takes_rollout_workers = True

    def check(self, stage: StageSpec, context: CheckContext) -> None:
        super().check(stage, context)
        config = stage.config
        assert isinstance(config, RolloutConfig)
        if isinstance(config, RLConfig):
            check_rewards(stage, config.reward_weights(), stage, context)
            check_probes(stage, context)
        if config.generator:
            with context.at(stage, "generator"):
                check_generator(stage, config, context)
        changed = config.model_dump(exclude_defaults=True)
        for key, reason in config.idle_keys().items():
            if key in changed:
                context.warnings.append(f"`stages.{stage.name}.{key}` has no effect, as {reason}.")

    def recipe_block(self, block: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        """A server's URL is no stored setting, so vLLM's default stands for it."""
        if "generator" in manifest.origin.settings:
            return block | {"generator": {"vllm": "http://localhost:8000"}}
        return block


def _config_of(stage: StageSpec) -> TrainingConfig:
    assert isinstance(stage.config, TrainingConfig)
    return stage.config
