"""What a check for a fault is given."""

from dataclasses import dataclass

from pipeline.config.recipe import Recipe
from pipeline.planning.fingerprints import Fingerprinted
from pipeline.store import Store, rollouts
from pipeline.store.details import StoredStats
from pipeline.store.inputs import Input
from pipeline.store.manifest import Manifest, Snapshot
from pipeline.store.migrations import is_from_first_reader
from pipeline.store.work import ARTIFACT

_KEPT_STEPS_READ = 16


@dataclass(frozen=True)
class StoredWork:
    """An artifact, a checkpoint or a part."""

    snapshot: Snapshot
    store: Store
    start: Input | None  # Its `from`, if that is at hand.

    @property
    def manifest(self) -> Manifest:
        return self.snapshot.manifest

    @property
    def is_resumed(self) -> bool:
        """Whether it is a checkpoint that its own stage goes on from, and not a model that others take."""
        return False

    @property
    def first_reader_stats(self) -> StoredStats | None:
        """The stats of its data, if the first reader read that."""
        stats = self.manifest.details.account
        return stats if stats is not None and is_from_first_reader(stats) else None

    def kept_rollouts(self) -> list[rollouts.KeptRollout]:
        """The rollouts of a few evenly spaced steps of an RL stage."""
        folder = self.store.work(self.snapshot.fingerprint)
        steps = [step for step in rollouts.kept_steps(folder) if step <= (self.manifest.step or 0)]
        spaced = steps[:: len(steps) // _KEPT_STEPS_READ + 1]
        return [rollout for step in spaced for rollout in rollouts.read_step(folder, step)]


@dataclass(frozen=True)
class StoredStage(StoredWork):
    """Stored work of a stage of the recipe that is being planned. Its data and rewards are at hand too."""

    current: Fingerprinted
    recipe: Recipe

    @property
    def is_resumed(self) -> bool:
        return self.snapshot.location.stem != ARTIFACT
