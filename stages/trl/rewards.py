"""A stage's rewards as TRL's reward functions, with a record of what they leave unscored.

TRL adds up whichever scores a completion has, and leaves it out only if it has none. A judge that fails would so count
as a score of 0. Here the judges and models score a batch first, and where one fails, every reward gives None.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from trl.trainer.utils import get_callable_name, is_async_callable

from pipeline.core.distributed import ProcessGroup
from pipeline.data.rows import Message, Prompt, message_text
from pipeline.rewards.functions import PythonReward
from pipeline.rewards.loading import RewardFunction
from pipeline.rewards.weighted import WeightedRewards
from pipeline.store.manifest import Metrics

Call = Mapping[str, Any]  # The keywords with which TRL calls a reward function.
BatchScores = list[float | None]

_MICRO_BATCH = 16
# What TRL passes to a reward function besides the data's columns.
_TRAINER_KEYWORDS = {
    *("prompts", "completions", "completion_ids"),
    *("trainer_state", "log_extra", "log_metric", "environments"),
}


class TRLRewards:
    def __init__(self, rewards: WeightedRewards) -> None:
        self.rewards = rewards
        self._functions = dict(zip(rewards.names, rewards.functions, strict=True))
        self._batch: object = None  # The completions that `_required_scores` belong to.
        self._required_scores: dict[str, BatchScores] = {}
        self._recorded: dict[str, BatchScores] = {name: [] for name in rewards.names}

    def for_trainer(self) -> list[Callable[..., Any]]:
        return [self._reward_function(name) for name in self.rewards.names]

    def take_unscored_shares(self, pg: ProcessGroup) -> Metrics:
        """Return the shares of what all ranks have scored since the last call. Not every step samples a rollout."""
        local = [dict(zip(self._recorded, row, strict=True)) for row in zip(*self._recorded.values(), strict=True)]
        self._recorded = {name: [] for name in self._recorded}
        completions = [scores for of_rank in pg.all_gather(local) for scores in of_rank]
        return self.rewards.unscored_shares(completions) if completions else {}

    def _reward_function(self, name: str) -> Callable[..., Any]:
        """A batched function already has TRL's signature, and gets TRL's arguments. Any other reward gets text."""
        reward = self._functions[name]
        native = reward.function if isinstance(reward, PythonReward) and reward.takes_any_batch else None

        def score(**call: Any) -> BatchScores:
            if name in self.rewards.required:
                return self._record(name, self._score_required(call)[name], call)
            return self._record(name, native(**call) if native else _score_text(reward, call), call)

        async def score_async(**call: Any) -> BatchScores:
            assert native
            return self._record(name, await native(**call), call)

        function = score_async if native and is_async_callable(native) else score
        function.__name__ = get_callable_name(native) if native else name  # TRL names the metric after it.
        return function

    def _score_required(self, call: Call) -> dict[str, BatchScores]:
        if call["completions"] is not self._batch:
            self._required_scores = {name: _score_text(self._functions[name], call) for name in self.rewards.required}
            self._batch = call["completions"]
        return self._required_scores

    def _record(self, name: str, scores: Sequence[float | None], call: Call) -> BatchScores:
        """Note one reward's scores, and return those that the trainer is to use."""
        known = [None if score is None or math.isnan(score) else float(score) for score in scores]
        if len(known) != len(call["completions"]):
            raise ValueError(f"`{name}` returned {len(known)} rewards for {len(call['completions'])} completions")
        self._recorded[name] += known
        required = self._score_required(call).values()
        return [None if any(column[row] is None for column in required) else score for row, score in enumerate(known)]


@torch.no_grad()
def _score_text(reward: RewardFunction, call: Call) -> BatchScores:
    columns = {key: values for key, values in call.items() if key not in _TRAINER_KEYWORDS}
    samples = [
        (Prompt(_as_messages(prompt), {key: values[row] for key, values in columns.items()}), _as_text(completion))
        for row, (prompt, completion) in enumerate(zip(call["prompts"], call["completions"], strict=True))
    ]
    size = len(samples) if isinstance(reward, PythonReward) else _MICRO_BATCH
    return ProcessGroup().map(reward, samples, size)


def _as_messages(prompt: str | list[Message]) -> list[Message]:
    return [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt


def _as_text(completion: str | list[Any]) -> str:
    """With tools, a completion is several messages. The assistant's last one is judged."""
    if isinstance(completion, str):
        return completion
    last = next(turn for turn in reversed(completion) if turn["role"] == "assistant")
    return message_text({**last, "content": last.get("content") or "", "tool_calls": last.get("tool_calls") or []})  # type: ignore[typeddict-item]
