"""Supervised fine-tuning (SFT) on conversations."""


def load_task() -> type:
    from stages.sft.task import SFT

    return SFT
