"""The state of a run as the terminal and the report show it, and the advice that goes with it."""

from pipeline.store.runs import RunStatus


def run_state(status: RunStatus) -> str:
    return "waiting" if status.waiting else status.state


def point_state(status: RunStatus) -> str:
    """A sweep records all its runs as running from the start, so one that has not begun is shown as pending."""
    untouched = all(stage.state in ("pending", "cached") for stage in status.stages.values())
    return "pending" if status.state == "running" and untouched else run_state(status)


def current_stage(status: RunStatus) -> str | None:
    """The stage that the run is at, or ended at. None if it finished them all."""
    return next((name for name, stage in status.stages.items() if not stage.finished), None)


def stage_state(status: RunStatus, name: str) -> str:
    return "waiting" if status.waiting and name == current_stage(status) else status.stages[name].state


def next_step(status: RunStatus) -> str | None:
    """Advice that the run's error does not give."""
    if status.state == "gated":
        return (
            f"To continue, change the settings or data of {current_stage(status)}, and run the recipe again. "
            "To accept the model as it is, loosen `require` instead, which does not retrain it."
        )
    if status.state == "stopped":
        return "Run it again to resume."
    if status.state == "failed" and not status.waiting:
        return f"The logs are in {status.logs}"
    return None
