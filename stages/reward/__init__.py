"""Reward modelling on ranked responses."""


def load_task() -> type:
    from stages.reward.task import RewardModelling

    return RewardModelling
