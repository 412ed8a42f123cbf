"""Any of TRL's trainers as a stage. It runs whole and unpatched, under accelerate."""

from collections.abc import Callable


def load_task() -> Callable[..., object]:
    from stages.trl.task import train

    return train
