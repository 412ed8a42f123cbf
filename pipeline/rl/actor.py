"""The policy side of an RL stage: its prompts, the policy that completes them, the reference model and the rewards."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pipeline.config.rewards import RolloutConfig
from pipeline.core import activity
from pipeline.core.rng import Key
from pipeline.core.timing import timed
from pipeline.data.default_templates import CONTINUATION_TEMPLATE
from pipeline.data.rows import Prompt
from pipeline.data.sequences import TokenSequence, encode_prompt
from pipeline.generation.engine import Completion, Request, generate
from pipeline.generation.replies import ReplyFormat
from pipeline.generation.sampling import SamplingParams
from pipeline.models.memory import GENERATION_BATCH_FACTOR
from pipeline.models.model import split_by_sequence
from pipeline.models.spec import ModelSpec
from pipeline.rewards import Rewards
from pipeline.rl.rollout import Episode, RolloutPrompt
from pipeline.training.context import StageContext
from pipeline.training.learner import build_learner, load_reference
from pipeline.training.task import Batches


class Actor:
    """Holds the prompts, policy, reference model and rewards of an RL stage, and samples episodes."""

    def __init__(self, context: StageContext[RolloutConfig]) -> None:
        config = context.config
        self.temperature = config.temperature
        self.start = start = ModelSpec(context.inputs["from"].folder(), "chat", template=CONTINUATION_TEMPLATE)
        self._reply_format = ReplyFormat(start)
        self.max_new_tokens = config.completion_length(start.context)
        max_prompt_length = config.row_length(start.context) - self.max_new_tokens

        def encode(row: Prompt) -> tuple[RolloutPrompt, bool]:
            return RolloutPrompt(row, encode_prompt(start.chat, row, max_prompt_length)), False

        self.prompts = Batches(context, encode, length=lambda prompt: len(prompt.ids))
        self.longest = self.prompts.longest + self.max_new_tokens
        embedding_factor = config.embedding_factor(start.parameters)
        self.policy = build_learner(context, start, self.longest, embedding_lr_factor=embedding_factor)
        self.reference = load_reference(start, self.policy) if config.needs_reference else None
        engine = self.policy.engine
        self.rewards = Rewards.load(config, context.inputs, engine.setup.dtype, context.pg.device, engine.load_frozen)

    @timed("generation")
    def sample(self, prompts: Sequence[RolloutPrompt], key: Key) -> list[tuple[Completion, str]]:
        """Sample one completion for each prompt, and decode it."""
        engine, sampling = self.policy.engine, SamplingParams(self.temperature)
        sampler = engine.unsharded()
        with activity.phase("generating"):
            completions = engine.pg.map(
                lambda requests: generate(sampler, requests, self.start.stop_ids),
                [Request(prompt.ids, (*key, row), sampling, self.max_new_tokens) for row, prompt in enumerate(prompts)],
                engine.setup.micro_batch * GENERATION_BATCH_FACTOR,
            )
        return [
            (completion, self._reply_format.text(prompt.ids, completion.content_ids, prompt.row.tools))
            for prompt, completion in zip(prompts, completions, strict=True)
        ]

    def episodes(self, prompts: Sequence[RolloutPrompt], key: Key) -> list[Episode]:
        """Sample one completion for each prompt, and score it."""
        completions, texts = zip(*self.sample(prompts, key), strict=True)
        samples = [(prompt.row, text) for prompt, text in zip(prompts, texts, strict=True)]
        engine = self.policy.engine
        parts = self.rewards.by_name(samples, engine.pg, engine.setup.micro_batch)
        totals, are_scored = map(self.rewards.total, parts), map(self.rewards.is_scored, parts)
        return list(map(Episode, prompts, completions, texts, parts, totals, are_scored))

    def policy_logprobs(self, sequences: Sequence[TokenSequence]) -> list[np.ndarray]:
        return self.policy.map(lambda batch: split_by_sequence(self.policy(batch, self.temperature), batch), sequences)

    def reference_logprobs(self, sequences: Sequence[TokenSequence]) -> list[np.ndarray]:
        assert self.reference
        return self.policy.map(partial(self.reference.logprobs, temperature=self.temperature), sequences)
