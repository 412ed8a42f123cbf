"""The names under which a branch is wired and recorded."""

from pipeline.core.errors import UsageError
from pipeline.store.inputs import Stored

# Roles of inputs.
BRANCH = "branch"  # The checkpoint that it goes on from. The run which saved that is its parent.
BEST_BEFORE = "branch.best"  # With `best`: the parent's best checkpoint up to there.

BRANCH_POINT = "branch point"  # A key in an origin's settings. No recipe key has a space in its name.


def parents_input(branch: str, role: str) -> str:
    """What a recipe calls an input that a branch leaves to its parent."""
    return f"the {role} of {branch}"


def check_length(steps: int, parent: Stored) -> None:
    step = parent.snapshot.manifest.step or 0
    if steps <= step:
        raise UsageError(
            f"The stage ends at step {steps:,}, so nothing is left after {parent.name}. "
            f"A branch's length counts from step 0: make it longer than {step:,} steps."
        )
