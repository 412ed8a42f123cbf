"""What PPO, GRPO and distillation share: a policy that trains on its own episodes, which a rollout source gives it."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.config.rollouts import RLConfig, RolloutConfig
from pipeline.config.schedule import Schedule
from pipeline.core.devices import CPU, align_on_host
from pipeline.core.rng import permutation
from pipeline.data.default_templates import CONTINUATION_TEMPLATE
from pipeline.episodes.toolbox import Toolbox
from pipeline.episodes.trajectory import Trajectory
from pipeline.generation.local import local_generator
from pipeline.models.batch import PackedBatch
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from pipeline.rewards.loading import Loader
from pipeline.rewards.weighted import WeightedRewards
from pipeline.rl.metrics import sampling_metrics
from pipeline.rl.prompts import load_prompts, rollout_profile
from pipeline.rl.remote import RemoteSampler
from pipeline.rl.rollout import ScoredEpisode, TokenLayout
from pipeline.rl.sampler import Sampler, TrainerSampler
from pipeline.rl.shares import BLOCK_EPISODES, Scorer, load_invariant
from pipeline.rl.source import EpisodeBatch, RolloutSource
from pipeline.rl.vllm_sampler import VLLMSampler
from pipeline.store.details import BeforeAndAfter, Details
from pipeline.store.manifest import Metrics, Summary
from pipeline.store.rollouts import KeptRollout
from pipeline.training.context import StageContext
from pipeline.training.learner import build_learner
from pipeline.training.source import starting_model
from pipeline.training.task import Task

_SAMPLES_SHOWN = 4
_IN_FLIGHT = "rollouts/in-flight.json"  # In a checkpoint.
# A branch keeps its parent's batches in flight if it changes only these, which decide no episode and no reward.
_TRAINING_KEYS = {
    *("steps", "epochs", "lr", "warmup_steps", "decay", "weight_decay", "max_grad_norm", "embedding_lr_factor"),
    *("kl_coef", "kl_target", "kl_budget", "reference", "teacher", "hold_length", "unfinished", "unfinished_penalty"),
    *("clip", "clip_high", "importance_cap", "loss", "advantage", "iterations", "best", "best_by", "best_grader"),
    *("critic_lr", "critic_warmup", "value_clip", "gamma", "gae_lambda", "ppo_epochs", "mini_batches"),
}


class _UnloadedModel(FrozenModel):
    """A reward model that runs on the rollout workers. The trainers need only its spec."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.model = None


class OnPolicyTask(Task):
    """Holds the policy, and the source of its episodes. A subclass's `step` begins with `sample`."""

    def __init__(self, context: StageContext[RolloutConfig], group_size: int = 1, resample_tied: bool = False) -> None:
        config = context.config
        self.config = config
        self.seed = context.seed
        start = starting_model(context, "chat", CONTINUATION_TEMPLATE)
        self.start = start
        toolbox = Toolbox.load(config, context.inputs)
        prompts = load_prompts(context, start, toolbox)
        self.data_stats = prompts.stats
        self.schedule = Schedule.of(config, prompts.steps, max_default_warmup=20)
        self.data = rollout_profile(config, prompts, start.context)
        embedding_factor = config.embedding_factor(start.parameters)
        self.policy = build_learner(context, start, self.data, embedding_lr_factor=embedding_factor)
        self.learners = [self.policy]

        self.max_new_tokens = config.completion_length(start.context)
        # With any of these, the clock decides which rows are decoded together. That must not change a bit.
        batch_invariant = bool(config.has_tools or config.lag or context.rollout_workers)
        self.scorer = self._load_scorer(context, toolbox, batch_invariant)
        sampler = self._build_sampler(context, toolbox, batch_invariant)
        self.source = RolloutSource(prompts, sampler, self.seed, group_size, resample_tied, config.lag)
        checkpoint = context.checkpoint
        if checkpoint and _IN_FLIGHT in checkpoint.manifest.files:
            self.source.loads(checkpoint.path(_IN_FLIGHT).read_text())
        self._initial_completions = [] if checkpoint else [example.text for example in self._examples()]

    def _load_scorer(self, context: StageContext[RolloutConfig], toolbox: Toolbox, batch_invariant: bool) -> Scorer:
        engine = self.policy.engine
        setup = engine.setup
        device = context.pg.device
        load: Loader = engine.load_frozen
        if context.rollout_workers:
            device = CPU
            load = _UnloadedModel
        elif batch_invariant and setup.zero < 3:  # The engine might compile a model, which a worker does not.
            load = partial(load_invariant, dtype=setup.dtype, device=device)
        rewards = None
        if isinstance(context.config, RLConfig):
            rewards = WeightedRewards.load(context.config, context.inputs, setup.dtype, device, load, toolbox)
        if not batch_invariant:
            return Scorer(rewards, setup.micro_batch, batch_invariant)
        # The setup's micro-batch depends on what else the trainers hold.
        return Scorer(rewards, min(context.resources.micro_batch or BLOCK_EPISODES, BLOCK_EPISODES), batch_invariant)

    def _build_sampler(self, context: StageContext[RolloutConfig], toolbox: Toolbox, batch_invariant: bool) -> Sampler:
        engine = self.policy.engine
        if context.config.generator:
            return VLLMSampler(context, self.start, toolbox, self.scorer, self.policy)
        if context.rollout_workers:
            return RemoteSampler(context, context.rollout_workers, self.scorer, engine)
        model = engine.unsharded()
        if batch_invariant and model is not engine.model:
            align_on_host(model)
        compiled = engine.setup.compile
        generator = local_generator(model, self.start.stop_ids, compiled=compiled, batch_invariant=batch_invariant)
        return TrainerSampler(context.config, self.start, toolbox, self.scorer, engine, model, generator)

    def sample(self, step: int) -> tuple[EpisodeBatch, Metrics]:
        """This step's episodes, and their metrics."""
        batch = self.source.batch(step)
        episodes = [episode for group in batch.sampled for episode in group]
        return batch, sampling_metrics(episodes, self.config.has_tools) | self.source.sampler.metrics()

    def logprobs(self, model: Callable[[PackedBatch, float], Tensor], layout: TokenLayout) -> Tensor:
        """[N] log-probabilities of the sampled tokens, under the policy or a frozen model."""
        outputs = self.policy.score(lambda batch: model(batch, self.config.temperature), layout.sequences)
        return torch.from_numpy(np.concatenate(outputs))

    def keep_rollouts(self, step: int, episodes: Sequence[ScoredEpisode], advantages: Sequence[float]) -> None:
        """The prompts are shuffled, since they are sorted by length and the store may keep only the first few."""
        kept = map(partial(_kept_rollout, step), episodes, advantages)
        by_prompt = [list(group) for _, group in groupby(kept, key=lambda rollout: rollout.prompt)]
        order = permutation((self.seed, "kept", step), len(by_prompt))
        self.rollouts = [rollout for index in order for rollout in by_prompt[index]]

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        """Warn of each key that the recipe sets and that has no effect."""
        chosen = self.config.model_dump(exclude_defaults=True)
        idle = self.idle_keys()
        return {key: f"Warning: `{key}` has no effect, as {reason}." for key, reason in idle.items() if key in chosen}

    def idle_keys(self) -> dict[str, str]:
        return self.config.idle_keys()

    def resolved_settings(self) -> dict[str, Any]:
        return super().resolved_settings() | {
            "max_new_tokens": self.max_new_tokens,
            "embedding_lr_factor": self.config.embedding_factor(self.start.parameters),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"before": self._initial_completions} | self.source.sampler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._initial_completions = state.get("before", [])
        self.source.sampler.load_state_dict(state)

    def finish_in_flight(self, poll: Callable[[], None]) -> None:
        self.source.finish_open(poll)

    def write_files(self, folder: Path) -> None:
        """Sampling these batches again would need weights that are gone, and a tool or a judge might answer anew."""
        if self.source.ready:
            path = folder / _IN_FLIGHT
            path.parent.mkdir(exist_ok=True)
            path.write_text(self.source.dumps())

    def branch(self, changed: Collection[str]) -> None:
        """Batches that are dropped are sampled again, on the same prompts, from the checkpoint's weights."""
        if not _TRAINING_KEYS.issuperset(changed):
            self.source.ready.clear()

    def close(self) -> None:
        self.source.sampler.close()
        super().close()

    def finish(self) -> Summary:
        """Show a few prompts' completions before and after training, with the same sampling noise."""
        samples = [
            BeforeAndAfter(prompt=_prompt_text(after), before=before, after=after.text)
            for before, after in zip(self._initial_completions, self._examples(), strict=False)
        ]
        return Summary(details=Details(samples=samples))

    def _examples(self) -> list[Trajectory]:
        first_batch = self.source.prompts.load(1)
        order = permutation((self.seed, "samples"), len(first_batch))
        prompts = [first_batch[index] for index in order[:_SAMPLES_SHOWN]]
        with self.source.sampling():
            return self.source.sample(prompts, (self.seed, "samples"))


def _kept_rollout(step: int, episode: ScoredEpisode, advantage: float) -> KeptRollout:
    trajectory = episode.trajectory
    return KeptRollout.of(
        step,
        _prompt_text(trajectory),
        trajectory.text,
        episode.score,
        episode.rewards,
        advantage,
        trajectory.messages,
        trajectory.prompt_messages,
    )


def _prompt_text(trajectory: Trajectory) -> str:
    return trajectory.messages[trajectory.prompt_messages - 1]["content"]
