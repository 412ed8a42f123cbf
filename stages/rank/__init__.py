"""Ranks sampled completions with a reward model or function, instead of human raters."""


def load_task() -> type:
    from stages.rank.task import RankCompletions

    return RankCompletions
