"""Direct preference optimization (DPO)."""


def load_task() -> type:
    from stages.dpo.task import DPO

    return DPO
