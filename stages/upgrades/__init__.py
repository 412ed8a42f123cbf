"""What a recipe does with the work of an earlier release. This package is not a kind of stage.

`lookup` finds that work, so that a new default retrains nothing. `faults` lists what a release made wrongly, so that no
run builds on it unasked. `pipeline.store.migrations` reads its stored forms.
"""

from stages.upgrades.faults import Faulty, check_input, unpaired_warnings
from stages.upgrades.lookup import choose_work
from stages.upgrades.models import targets_without_experts

__all__ = ["Faulty", "check_input", "choose_work", "targets_without_experts", "unpaired_warnings"]
