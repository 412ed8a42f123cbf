"""The record of an episode: plain data, from which PPO, GRPO and distillation learn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from pipeline.config.tools import ENDINGS, Ending
from pipeline.data.rows import Message, Prompt, Tool
from pipeline.data.tokenizer import Encoded
from pipeline.store.manifest import Metrics


@dataclass
class Trajectory:
    """An episode's tokens and messages.

    A turn extends the last row, unless the chat template has rewritten that row's text, as by dropping reasoning.
    Then it starts a new row, in which the earlier turns are only context. So each sampled token is trained once, after
    exactly the ids that it was sampled after. A row ends in a sampled token. There is no row at all if the text from
    an environment's `reset` left no room for one.
    """

    rows: list[Encoded] = field(default_factory=list)  # Their loss masks are true on the sampled tokens.
    logprobs: list[float] = field(default_factory=list)  # The sampler's, for each sampled token in order.
    entropies: list[float] = field(default_factory=list)
    version: int = 0  # Of the weights that sampled the first turn.
    messages: list[Message] = field(default_factory=list)  # The whole conversation, from the prompt on.
    prompt_messages: int = 0  # How many of those are the prompt.
    tools: list[Tool] = field(default_factory=list)  # The schemas that the policy was shown.
    text: str = ""  # The last turn, which is the completion that rewards see.
    ending: Ending = "answer"
    turns: int = 0
    calls: int = 0
    errors: int = 0  # The calls that were malformed, unknown, raised, timed out or had their result cut.
    environment_reward: float | None = None

    @property
    def finished(self) -> bool:
        return self.ending == "answer"

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return len(self.logprobs)

    @property
    def sampled_ids(self) -> list[int]:
        return [token for row in self.rows for token, sampled in zip(row.ids, row.loss_mask, strict=True) if sampled]

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """The inverse of `asdict`."""
        return cls(**{**record, "rows": [Encoded(**row) for row in record["rows"]]})

    def counts(self) -> dict[str, float]:
        """This episode's value of each of `EPISODE_METRICS`."""
        counts: dict[str, float] = {"turns": self.turns, "tool_calls": self.calls, "tool_errors": self.errors}
        return counts | {f"ended_by_{ending}": float(self.ending == ending) for ending in ENDINGS}


@dataclass(frozen=True, kw_only=True)
class SampledRow(Prompt):
    """A prompt, with the ids that were sampled after it, if they are still known."""

    completion_ids: list[int] | None = None


@dataclass(frozen=True, kw_only=True)
class EpisodeRow(SampledRow):
    """A prompt, with what rewards may ask for of one episode with tools on it."""

    messages: list[Message]
    environment: object = field(default=None, compare=False)  # The live instance, so the row may not be picklable.
    environment_reward: float | None = None


def episode_metrics(trajectories: Sequence[Trajectory]) -> Metrics:
    """The mean of each of `EPISODE_METRICS`."""
    counts = [trajectory.counts() for trajectory in trajectories]
    return {name: fmean(episode[name] for episode in counts) for name in counts[0]}
