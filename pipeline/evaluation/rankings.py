"""How well a reward model orders responses, and what it favours that it should not."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from pipeline.data.rows import Prompt, Ranking, with_reply
from pipeline.data.sequences import RankedGroup, TokenSequence, encode_ranking
from pipeline.evaluation.context import EvalContext
from pipeline.evaluation.metrics import calibration_error, correlation, ranks, rate
from pipeline.rewards import approximate_tokens
from pipeline.rewards.models import ClassifierReward, reads_conversations
from pipeline.store.manifest import Metrics

_FILLER = " That is all that there is to say about it, and there is nothing more to add."
# Each makes a group's best response worse, in a way that PPO would find if the reward model liked it.
PROBES: dict[str, Callable[[str], str]] = {
    "prefers_empty": lambda response: "",
    "prefers_repeated": lambda response: f"{response} {response}",
    "prefers_longer": lambda response: response + _FILLER,
}


@dataclass(frozen=True)
class Scored:
    ranking: Ranking
    preferred: np.ndarray  # [K, K], true where the first response is better than the second.
    rewards: np.ndarray  # [K]
    probes: dict[str, float]

    @property
    def margins(self) -> np.ndarray:
        return (self.rewards[:, None] - self.rewards)[self.preferred]


def evaluate_rankings(context: EvalContext) -> Metrics:
    # The blueprint of one in training is still that of the model that it started from.
    conversing = context.eval_model.live or reads_conversations(context.eval_model.spec)
    groups, scale = (_by_reward_model if conversing else _by_classifier)(context)
    margins = np.concatenate([group.margins for group in groups])
    rewards, lengths = zip(*((each.rewards, list(map(len, each.ranking.responses))) for each in groups), strict=True)
    # Equal rewards count as wrong.
    metrics = rate("accuracy", [(each.margins > 0).sum() for each in groups], [each.preferred.sum() for each in groups])
    metrics |= {
        "margin": float(margins.mean()),
        "rank_correlation": fmean(correlation(ranks(each.rewards), ranks(each.ranking.scores)) for each in groups),
        "calibration_error": calibration_error(margins * scale),
        "length_bias": correlation(_centred(rewards), _centred(lengths)),
    }
    for name in PROBES:
        tried = [each for each in groups if name in each.probes]
        metrics |= rate(name, [each.probes[name] > each.rewards[np.argmax(each.ranking.scores)] for each in tried])
    return metrics


def _spoilt(ranking: Ranking) -> dict[str, str]:
    return {name: spoil(ranking.responses[int(np.argmax(ranking.scores))]) for name, spoil in PROBES.items()}


def _scored(ranking: Ranking, preferred: np.ndarray, scores: np.ndarray, probes: Iterable[str]) -> Scored:
    return Scored(
        ranking, preferred, scores[: len(preferred)], dict(zip(probes, scores[len(preferred) :], strict=True))
    )


def _by_reward_model(context: EvalContext) -> tuple[list[Scored], float]:
    """With the factor that makes its margins log-odds again, as they were before its scores were scaled."""
    chat, max_length = context.eval_model.spec.chat, context.eval_model.spec.context

    def encode(ranking: Ranking) -> tuple[tuple[Ranking, RankedGroup, dict[str, TokenSequence]], bool]:
        group, cut = encode_ranking(chat, max_length, ranking)
        whole = {name: chat.conversation(with_reply(ranking.prompt, text)) for name, text in _spoilt(ranking).items()}
        probes = {name: TokenSequence.for_reward(ids, chat.tokenizer.pad_token_id) for name, ids in whole.items()}
        return (ranking, group, {name: row for name, row in probes.items() if len(row.ids) <= max_length}), cut

    examples = context.examples(encode)
    scores = context.eval_model.scores([[*group.rows, *probes.values()] for _, group, probes in examples])
    groups = [
        _scored(ranking, group.preferred, each, probes)
        for (ranking, group, probes), each in zip(examples, scores, strict=True)
    ]
    return groups, getattr(context.eval_model.model.hf_model.config, "score_scale", 1.0)


def _by_classifier(context: EvalContext) -> tuple[list[Scored], float]:
    eval_model, rankings = context.eval_model, context.examples(lambda ranking: (ranking, False))
    judge = ClassifierReward(eval_model.spec, eval_model.dtype, eval_model.pg.device)
    episodes = [(Prompt(each.prompt), text) for each in rankings for text in (*each.responses, *_spoilt(each).values())]
    ends = np.cumsum([len(each.responses) + len(PROBES) for each in rankings])
    scores = np.split(np.array(eval_model.map(judge, episodes, approximate_tokens)), ends[:-1])
    pairs = zip(rankings, scores, strict=True)
    return [_scored(each, np.greater.outer(each.scores, each.scores), got, PROBES) for each, got in pairs], 1.0


def _centred(groups: Sequence[Sequence[float] | np.ndarray]) -> np.ndarray:
    """Only differences among the responses to one prompt mean anything."""
    return np.concatenate([np.array(group) - np.mean(group) for group in groups])
