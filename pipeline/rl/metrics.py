"""What is logged of a step's episodes: how they were sampled, and how they were scored."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from pipeline.config.rewards import REWARD_METRIC
from pipeline.episodes.trajectory import episode_metrics
from pipeline.evaluation.metrics import diversity
from pipeline.generation.generator import DecodeCounts
from pipeline.rl.rollout import Group, ScoredEpisode, is_tied
from pipeline.store.manifest import Metrics


def sampling_metrics(episodes: Sequence[ScoredEpisode], has_tools: bool) -> Metrics:
    trajectories = [episode.trajectory for episode in episodes]
    entropies = [entropy for trajectory in trajectories for entropy in trajectory.entropies]
    metrics: Metrics = {
        "entropy": fmean(entropies or [0]),
        "length": fmean(trajectory.length for trajectory in trajectories),
        "eos_share": fmean(not episode.is_truncated for episode in episodes),
        "diversity": diversity([trajectory.text for trajectory in trajectories]),
        "episodes": len(episodes),
        "tokens": sum(episode.tokens for episode in episodes),
    }
    if has_tools:
        metrics |= episode_metrics(trajectories)
    return metrics


def decode_metrics(by_generator: Sequence[DecodeCounts]) -> Metrics:
    """There are none if nothing was decoded, as in the last steps of a run with a lag."""
    total = DecodeCounts(sum(counts.steps for counts in by_generator), sum(counts.tokens for counts in by_generator))
    return {"decode_batch": total.decode_batch} if total.steps else {}


def reward_metrics(groups: Sequence[Group]) -> Metrics:
    episodes = [episode for group in groups for episode in group]
    metrics: Metrics = {}
    scores = _scores(episodes)
    if scores:
        metrics["score"] = fmean(scores)
    for name in episodes[0].rewards:
        rewards = [episode.rewards[name] for episode in episodes]
        applicable = [reward for reward in rewards if reward is not None]
        if applicable:
            metrics[REWARD_METRIC + name] = fmean(applicable)
    return metrics | {
        "reward_std": fmean(pstdev(_scores(group) or [0]) for group in groups),
        "tied_groups": fmean(map(is_tied, groups)),
    }


def _scores(episodes: Group) -> list[float]:
    return [episode.score for episode in episodes if episode.is_scored]
