"""The policy side of an RL stage: its prompts, the policy that completes them, the reference model and the reward."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.config.rewards import RolloutConfig
from pipeline.core import activity
from pipeline.core.rng import Key, permutation
from pipeline.data.default_templates import CONTINUATION_TEMPLATE
from pipeline.data.rows import Prompt
from pipeline.data.sequences import encode_prompt
from pipeline.generation.engine import Completion, Request, generate
from pipeline.generation.replies import ReplyFormat
from pipeline.generation.sampling import SamplingParams
from pipeline.models.memory import GENERATION_BATCH_FACTOR
from pipeline.models.model import LanguageModel
from pipeline.models.spec import ModelSpec
from pipeline.rewards import load_rewards
from pipeline.store.manifest import Summary
from pipeline.training.context import StageContext
from pipeline.training.learner import build_learner, load_reference
from pipeline.training.task import Batches, Schedule

_SAMPLES_SHOWN = 4


@dataclass(frozen=True)
class RolloutPrompt:
    row: Prompt
    ids: tuple[int, ...]


class Actor:
    """Holds the prompts, policy, reference model and reward of an RL stage, and samples rollouts."""

    def __init__(self, context: StageContext[RolloutConfig], padded: bool = False) -> None:
        config = context.config
        self.temperature, self._seed = config.temperature, context.seed
        self.start = start = ModelSpec(
            context.inputs["from"].folder(), "chat", template=CONTINUATION_TEMPLATE, padded=padded
        )
        self._reply_format = ReplyFormat(start)
        self.max_new_tokens = config.completion_length(start.context)
        max_prompt_length = config.row_length(start.context) - self.max_new_tokens

        def encode(row: Prompt) -> tuple[RolloutPrompt, bool]:
            return RolloutPrompt(row, encode_prompt(start.chat, row, max_prompt_length)), False

        self.prompts = Batches(context, encode, length=lambda prompt: len(prompt.ids))
        self.schedule = Schedule.of(config, self.prompts.steps, max_default_warmup=20)
        self.longest = self.prompts.longest + self.max_new_tokens
        self.policy = build_learner(context, start, self.longest)
        self.reference = load_reference(start, self.policy)
        engine = self.policy.engine
        self.reward = load_rewards(
            config.reward_weights(), context.inputs, engine.setup.dtype, context.pg.device, engine.load_frozen
        )

    def sample(
        self, prompts: Sequence[RolloutPrompt], key: Key, model: LanguageModel | None = None
    ) -> list[Completion]:
        """Sample one completion for each prompt, by default from the policy."""
        engine, sampling = self.policy.engine, SamplingParams(self.temperature)
        sampler = model or engine.unsharded()
        with activity.phase("generating"):
            return engine.pg.map(
                lambda requests: generate(sampler, requests, self.start.stop_ids),
                [Request(prompt.ids, (*key, row), sampling, self.max_new_tokens) for row, prompt in enumerate(prompts)],
                engine.setup.micro_batch * GENERATION_BATCH_FACTOR,
            )

    def text(self, prompt: RolloutPrompt, completion: Completion) -> str:
        return self._reply_format.text(prompt.ids, completion.content_ids, prompt.row.tools)

    def before_and_after(self) -> Summary:
        """Complete a few prompts with both the reference and the policy, using the same sampling noise."""
        first, key = self.prompts.at(1), (self._seed, "samples")
        prompts = [first[index] for index in permutation(key, len(first))[:_SAMPLES_SHOWN]]
        with self.reference.unsharded() as reference:
            before = self.sample(prompts, key, reference)
        samples = [
            {
                "prompt": prompt.row.prompt[-1]["content"],
                "before": self.text(prompt, old),
                "after": self.text(prompt, new),
            }
            for prompt, old, new in zip(prompts, before, self.sample(prompts, key), strict=True)
        ]
        return Summary(details={"samples": samples})
