"""From a stage's config and inputs to its workload and its models, for `baton plan` and the workers alike.

Importing this file imports no torch.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from pipeline.config.resources import Resources
from pipeline.config.rollouts import RLConfig, RolloutConfig
from pipeline.config.shapes import Dimensions, Shape, Workload
from pipeline.config.stage import TrainingConfig
from pipeline.core.errors import UsageError
from pipeline.models.architecture import FAMILIES
from pipeline.models.memory import MemoryFootprint
from pipeline.models.sizes import StageModels
from pipeline.store.folders import has_chat_template, read_model_config
from pipeline.store.inputs import Input

_VOCABULARY_PADDING = 0.01  # Models with one tokenizer may differ by this much in their spare embeddings.


def model_shape(source: Input) -> Shape:
    """The shape of an input, which is empty if that is no model.

    This imports torch, unless the model is of a family that Baton itself pretrains. Another's config may leave sizes
    to transformers' defaults, as Gemma 3's does, and it may have layers that `Dimensions` cannot count.
    """
    try:
        folder = source.folder(weights=False)
        config = read_model_config(folder)
    except UsageError:  # It may be a tokenizer alone, or a function.
        return Shape()
    dimensions = Dimensions.of(config)
    if config["model_type"] not in FAMILIES or not dimensions:
        from pipeline.models.spec import ModelSpec

        with suppress(UsageError):  # The stage's checks report it, if it matters.
            spec = ModelSpec(folder, source.product())
            dimensions = spec.dimensions
            config = spec.config.to_dict()
    vocab_size = dimensions.vocab_size if dimensions else config.get("vocab_size")
    return Shape(vocab_size, dimensions=dimensions, config=config, has_chat_template=has_chat_template(folder))


def stage_workload(config: TrainingConfig, context: int, data_tokens: int | None, evaluated: bool) -> Workload:
    """The workload of a stage whose model has this context."""
    workload = replace(config.workload(context, data_tokens), evaluated=evaluated)
    if not isinstance(config, RolloutConfig):
        return workload
    group_size = max(workload.sampled // config.batch_size, 1)
    return replace(workload, group_size=group_size, completion_tokens=config.max_sampled_tokens(context))


def frozen_roles(config: TrainingConfig, workload: Workload) -> list[str]:
    """The roles of the inputs whose shapes `stage_models` reads."""
    reference = [workload.reference_role] if workload.reference_role else []
    return reference + _reward_model_roles(config)


def stage_models(
    config: TrainingConfig, workload: Workload, policy: Dimensions, inputs: Mapping[str, Shape], adapts_embeddings: bool
) -> StageModels:
    """An input whose dimensions are unknown counts as the policy's size. So does a reference that is its copy."""
    reference = None
    if workload.reference_role:
        reference = inputs.get(workload.reference_role, Shape()).dimensions or policy

    scorer = policy.without_lm_head()
    rewards = [inputs.get(role, Shape()) for role in _reward_model_roles(config)]
    reward_models = tuple(reward.dimensions or scorer for reward in rewards if reward.has_chat_template)
    classifiers = tuple(reward.dimensions or scorer for reward in rewards if not reward.has_chat_template)

    critic = None
    if workload.critic_passes:
        assert isinstance(config, RLConfig)
        is_whole_reward = bool(reward_models) and list(config.reward_weights().values()) == [1]
        critic = reward_models[0] if is_whole_reward and _can_be_critic(reward_models[0], policy, workload) else scorer
    return StageModels(
        policy, critic, reference, reward_models, classifiers, config.optimizer, config.adapter, adapts_embeddings
    )


def trainers_footprint(footprint: MemoryFootprint, config: TrainingConfig, resources: Resources) -> MemoryFootprint:
    """What the rollout workers, if there are any, leave to the trainers: no sampling, and no reward model."""
    if isinstance(config, RolloutConfig) and config.generator:  # A server samples, and the trainers keep the rewards.
        return replace(footprint, workload=replace(footprint.workload, sampled=0))
    return footprint.beside_rollout_workers() if resources.rollout_workers else footprint


def _reward_model_roles(config: TrainingConfig) -> list[str]:
    return config.reward_model_roles() if isinstance(config, RLConfig) else []


def _can_be_critic(reward_model: Dimensions, policy: Dimensions, workload: Workload) -> bool:
    """It needs the policy's vocabulary, which is judged by its size, since the tokenizers may not exist yet."""
    has_same_vocabulary = math.isclose(reward_model.vocab_size, policy.vocab_size, rel_tol=_VOCABULARY_PADDING)
    return has_same_vocabulary and reward_model.context >= workload.row_tokens
