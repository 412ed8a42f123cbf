"""Custom stages: the base class that a user subclasses, and the task that runs it."""


def load_task() -> type:
    from stages.own.task import UserTask

    return UserTask
