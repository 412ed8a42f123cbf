"""Pretraining: next-token prediction on token shards."""


def load_task() -> type:
    from stages.pretrain.task import Pretraining

    return Pretraining
