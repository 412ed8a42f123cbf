"""Taking over a parent's checkpoint: the checks that need the encoded data, and the history."""

from pipeline.config.branch import BEST_BEFORE, BRANCH, check_length
from pipeline.core.errors import UsageError
from pipeline.store.inputs import Stored
from pipeline.store.manifest import BEST_STEP, Metrics, Snapshot
from pipeline.training.context import StageRun
from pipeline.training.task import Task


def begin_branch(stage_run: StageRun, checkpoint: Snapshot, task: Task, history: list[Metrics]) -> list[Metrics]:
    """Return the history that the stage goes on with. Unless the checkpoint is a parent's, that is its own."""
    parent = stage_run.inputs.get(BRANCH)
    if not isinstance(parent, Stored) or checkpoint.fingerprint != parent.snapshot.fingerprint:
        return history
    check_length(task.schedule.steps, parent)
    stats = checkpoint.manifest.details.account
    if stats and task.data_stats and task.data_stats.kept != stats.kept:
        raise UsageError(
            f"{parent.name} trained on {stats.kept:,} rows, and this stage keeps {task.data_stats.kept:,}, so it would "
            "replay some and skip others. Undo what changes them, such as `max_length`, or use `from`."
        )

    before = checkpoint.manifest.origin.settings
    ranks_alike = all(before.get(key) == stage_run.origin.settings.get(key) for key in ("best", "best_by"))
    if ranks_alike and BEST_BEFORE in stage_run.inputs:
        return history
    # Only steps with this metric compete. The parent's were ranked by another measure, or their best is gone.
    return [{key: value for key, value in metrics.items() if key != BEST_STEP} for metrics in history]
