"""The mixture of a branch, which is its parent's up to the branch."""

StepPhases = list[tuple[int, list[float]]]  # Each phase's number of steps before it, and its weights.


def spliced_phases(parent: StepPhases, branch: StepPhases, step: int, pooled: list[float]) -> StepPhases:
    """A parent's phases up to `step`, and its branch's from there on.

    `pooled` stands in for no weights after a phase that had some, since the pooled order cannot be taken up again.
    """
    past = [phase for phase in parent if phase[0] < step]
    begun = [phase for phase in branch if phase[0] < step]
    coming = [phase for phase in branch if phase[0] >= step]
    old_weights = past[-1][1] if past else pooled
    new_weights = begun[-1][1] if begun else pooled
    if new_weights == old_weights or step in dict(coming):
        return past + coming
    return [*past, (step, new_weights), *coming]
