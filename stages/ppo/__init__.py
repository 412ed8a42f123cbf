"""Proximal policy optimization (PPO) against a reward model or function."""


def load_task() -> type:
    from stages.ppo.task import PPO

    return PPO
