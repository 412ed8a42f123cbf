"""Planning a `trl` stage. Checking it imports TRL, and so torch."""

from dataclasses import replace
from typing import Any

from pipeline.config.recipe import StageSpec
from pipeline.data.sources import files_of
from pipeline.io.files import DataFile
from pipeline.planning.checks import CheckContext
from pipeline.planning.estimates import Estimate, EstimateContext, Output
from pipeline.planning.kind import Kind
from pipeline.planning.reward_checks import check_probes, check_rewards
from pipeline.planning.storage import WEIGHT_BYTES
from pipeline.store.inputs import UserFunction
from pipeline.store.manifest import Manifest
from pipeline.training.workers import Workers
from stages.trl.arguments import check_stage
from stages.trl.config import ACCUMULATION, TRLConfig
from stages.trl.data import read_dataset

# For each parameter: its fp32 weight and AdamW's two moments. DeepSpeed's checkpoint has two bf16 copies besides.
_CHECKPOINT_BYTES = 12
_DEEPSPEED_CHECKPOINT_BYTES = 16


class TRLKind(Kind[Workers]):
    shares_workers = False  # accelerate keeps global state.

    def check(self, stage: StageSpec, context: CheckContext) -> None:
        config = stage.config
        assert isinstance(config, TRLConfig)
        with context.at(stage):
            check_stage(config, stage.resources)
            files = files_of(config.sources())
            if files:
                row_options = [config.args.get(key) for key in ("dataset_text_field", "completion_only_loss")]
                reading = config.trainer, row_options, config.max_bad_rows, files
                context.checks.once(_check_data, config, files, depends_on=reading)
        context.warnings.extend(_ignored_resources(stage))
        # TRL gives a user's function more arguments than a row has columns.
        rewards = {role: context.ready.get(stage.inputs.get(role, "")) for role in config.reward_weights()}
        roles = [role for role, reward in rewards.items() if not isinstance(reward, UserFunction)]
        check_rewards(stage, roles, stage, context)
        check_probes(stage, context)

    def estimate(self, stage: StageSpec, context: EstimateContext) -> tuple[Estimate, Output]:
        """Of a trainer's costs, only what it stores is known."""
        config = stage.config
        assert isinstance(config, TRLConfig)
        estimate, output = super().estimate(stage, context)
        dimensions = output.shape.dimensions
        if not dimensions:
            return estimate, output
        per_parameter = WEIGHT_BYTES
        if not config.lora:  # With it, a checkpoint has only the adapter.
            checkpoint = _DEEPSPEED_CHECKPOINT_BYTES if stage.resources.on_deepspeed else _CHECKPOINT_BYTES
            per_parameter += checkpoint * _checkpoints_kept(config)
        return replace(estimate, stored_bytes=per_parameter * dimensions.parameters), output

    def recipe_block(self, block: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        """The global batch is written out, since naming the workers would multiply the one that `args` gives."""
        args = {key: value for key, value in block.get("args", {}).items() if key != ACCUMULATION}
        return block | {"args": args, "batch_size": manifest.origin.settings["global_batch"]}


def _ignored_resources(stage: StageSpec) -> list[str]:
    """The recipe's top-level `resources` may have keys for its other stages. In this stage's own they are refused."""
    resources = stage.resources
    asked_for = {"sequence_parallel": (resources.sequence_parallel or 1) > 1, "compile": resources.compile}
    return [
        f"`resources.{key}` has no effect on `stages.{stage.name}`, as it is for Baton's own trainer."
        for key, is_asked_for in asked_for.items()
        if is_asked_for
    ]


def _checkpoints_kept(config: TRLConfig) -> int:
    """The last step is not saved as a checkpoint."""
    steps = config.args.get("max_steps")
    if isinstance(steps, int) and steps > 0 and isinstance(config.checkpoint_every, int):
        return min((steps - 1) // config.checkpoint_every, config.keep_checkpoints)
    return config.keep_checkpoints


def _check_data(config: TRLConfig, files: list[DataFile]) -> None:
    """Unlike `read_dataset`, this leaves no rows in the cache of checks."""
    read_dataset(config, files)
