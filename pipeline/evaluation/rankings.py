"""Evaluating a reward model on ranked completions: pairwise accuracy, calibration, length bias and reward hacking."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.data.rows import Prompt, Ranking, with_reply
from pipeline.data.sequences import RankedGroup, TokenSequence, encode_ranking
from pipeline.evaluation.context import EvalContext
from pipeline.evaluation.metrics import calibration_error, correlation, ranks
from pipeline.rewards.loading import approximate_tokens
from pipeline.rewards.models import ClassifierReward, reads_conversations
from pipeline.store.manifest import Metrics

_FILLER = " That is all that there is to say about it, and there is nothing more to add."
# Reward hacking probes. Each degrades a group's best completion in a way that PPO would exploit if it were rewarded.
PROBES: dict[str, Callable[[str], str]] = {
    "prefers_empty": lambda text: "",
    "prefers_repeated": lambda text: f"{text} {text}",
    "prefers_longer": lambda text: text + _FILLER,
}


@dataclass(frozen=True)
class ScoredGroup:
    """A ranked group, with the rewards of its K completions and of the probes."""

    ranking: Ranking
    preferred: np.ndarray  # [K, K], true where the first completion is better than the second.
    rewards: np.ndarray  # [K]
    probes: dict[str, float]

    @property
    def margins(self) -> np.ndarray:
        """The chosen reward minus the rejected reward, for each preference pair."""
        return (self.rewards[:, None] - self.rewards)[self.preferred]

    @property
    def rank_correlation(self) -> float:
        """Spearman's correlation of the rewards with the data's scores."""
        return correlation(ranks(self.rewards), ranks(self.ranking.scores))

    @property
    def reward_of_best(self) -> float:
        """The reward of the completion that the data ranks first."""
        return self.rewards[np.argmax(self.ranking.scores)]


def evaluate_rankings(context: EvalContext) -> Metrics:
    # During training, the spec's folder still holds the initial model, so it cannot identify a reward model.
    is_reward_model = context.eval_model.live or reads_conversations(context.eval_model.spec)
    groups, scale = _score_with_reward_model(context) if is_reward_model else _score_with_classifier(context)
    margins = [group.margins for group in groups]
    rewards = [group.rewards for group in groups]
    lengths = [[len(text) for text in group.ranking.responses] for group in groups]
    correct_pairs = [(group.margins > 0).sum() for group in groups]  # Ties count as wrong.
    all_pairs = [group.preferred.sum() for group in groups]
    metrics = context.rate("accuracy", correct_pairs, all_pairs)
    metrics |= context.mean("margin", [group_margins.sum() for group_margins in margins], all_pairs)
    metrics |= context.mean("rank_correlation", [group.rank_correlation for group in groups])
    metrics |= context.statistic(
        "calibration_error", lambda span: calibration_error(np.concatenate(margins[span]) * scale)
    )
    metrics |= context.statistic(
        "length_bias", lambda span: correlation(_centred(rewards[span]), _centred(lengths[span]))
    )
    for name in PROBES:
        fooled = [group.probes.get(name, -np.inf) > group.reward_of_best for group in groups]
        metrics |= context.rate(name, fooled, [name in group.probes for group in groups])
    return metrics


def _probe_completions(ranking: Ranking) -> dict[str, str]:
    """Apply each probe to the group's best completion."""
    best = ranking.responses[int(np.argmax(ranking.scores))]
    return {name: degrade(best) for name, degrade in PROBES.items()}


def _scored_group(ranking: Ranking, preferred: np.ndarray, scores: np.ndarray, probes: Iterable[str]) -> ScoredGroup:
    """Split `scores` into the completions' rewards and the probes' rewards, which follow them."""
    rewards, probe_rewards = np.split(scores, [len(preferred)])
    return ScoredGroup(ranking, preferred, rewards, dict(zip(probes, probe_rewards, strict=True)))


def _score_with_reward_model(context: EvalContext) -> tuple[list[ScoredGroup], float]:
    """Score the groups. Also return the factor that undoes score normalisation, turning margins back into log-odds."""
    chat = context.eval_model.spec.chat
    max_length = context.eval_model.spec.context

    def encode(ranking: Ranking) -> tuple[tuple[Ranking, RankedGroup, dict[str, TokenSequence]], bool]:
        group, truncated = encode_ranking(chat, max_length, ranking)
        probes = {}
        for name, text in _probe_completions(ranking).items():
            ids = chat.conversation(with_reply(ranking.prompt, text), args=ranking.template_args)
            sequence = TokenSequence.for_reward(ids, chat.tokenizer.pad_token_id)
            if len(sequence.ids) <= max_length:
                probes[name] = sequence
        return (ranking, group, probes), truncated

    examples = context.examples(encode)
    scores = context.eval_model.scores([[*group.rows, *probes.values()] for _, group, probes in examples])
    groups = [
        _scored_group(ranking, group.preferred, group_scores, probes)
        for (ranking, group, probes), group_scores in zip(examples, scores, strict=True)
    ]
    return groups, getattr(context.eval_model.model.hf_model.config, "score_scale", 1.0)


def _score_with_classifier(context: EvalContext) -> tuple[list[ScoredGroup], float]:
    eval_model = context.eval_model
    rankings = context.examples(lambda ranking: (ranking, False))
    classifier = ClassifierReward(eval_model.spec, eval_model.dtype, eval_model.pg.device)
    samples = [
        (Prompt(ranking.prompt), text)
        for ranking in rankings
        for text in (*ranking.responses, *_probe_completions(ranking).values())
    ]
    ends = np.cumsum([len(ranking.responses) + len(PROBES) for ranking in rankings])
    scores = np.array(eval_model.map(classifier, samples, approximate_tokens), float)
    groups = [
        _scored_group(ranking, np.greater.outer(ranking.scores, ranking.scores), group_scores, PROBES)
        for ranking, group_scores in zip(rankings, np.split(scores, ends[:-1]), strict=True)
    ]
    return groups, 1.0


def _centred(groups: Sequence[Sequence[float] | np.ndarray]) -> np.ndarray:
    """Subtract each group's mean, since only differences between completions of one prompt are meaningful."""
    return np.concatenate([np.array(group) - np.mean(group) for group in groups])
