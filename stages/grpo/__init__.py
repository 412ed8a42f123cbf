"""Group relative policy optimization (GRPO)."""


def load_task() -> type:
    from stages.grpo.task import GRPO

    return GRPO
