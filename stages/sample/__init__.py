"""Samples several completions per prompt, for human raters or a rank stage to rank."""


def load_task() -> type:
    from stages.sample.task import Sample

    return Sample
