"""An index of one recipe's work on one stage, so that a run need not read the recipe's other runs and versions.

Its entries are markers under `index/NAME/STAGE`. Each is written before what it points to, and may outlive it.

    versions/FINGERPRINT/N               version N may have this fingerprint
    work/SOURCES/REVISION/FINGERPRINT    the recipe has this work. SOURCES is a digest of its kind, data and inputs.

The runs and versions remain the truth. `migrations.index_earlier_work` enters those that have no entries.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.io.paths import AnyPath, create, sorted_glob
from pipeline.store.manifest import Origin
from pipeline.store.records import MARKER, Record

# In the settings of an origin whose plain fingerprint has faulty work. No recipe key has a space in its name.
CORRECTED = "times corrected"


class _Indexed(Record):
    version: int


@dataclass(frozen=True)
class StageIndex:
    root: AnyPath

    def add_version(self, fingerprint: str, number: int) -> None:
        create(self.root / "versions" / fingerprint / str(number), MARKER)

    def versions_of(self, fingerprint: str) -> list[int]:
        return [int(path.name) for path in self.root.glob(f"versions/{fingerprint}/[0-9]*")]

    def add_work(self, fingerprint: str, origin: Origin) -> None:
        revision = f"{origin.revision}-corrected" if CORRECTED in origin.settings else str(origin.revision)
        create(self._same_sources(origin) / revision / fingerprint, MARKER)

    def work_like(self, origin: Origin) -> Iterator[str]:
        """Yield the fingerprints that may be this origin's, as it is, at another revision, or after a correction."""
        for revision in sorted_glob(self._same_sources(origin), "*/"):
            # At its own revision, any other fingerprint has other settings, as a sweep's points do.
            pattern = origin.fingerprint() if revision.name == str(origin.revision) else "[0-9a-f]*"
            yield from (path.name for path in revision.glob(pattern))

    def complete_through(self) -> int | None:
        """Return the version up to which all have entries, as the runs then do too. None before the first indexing."""
        indexed = _Indexed.read_if_intact(self.root / "indexed.json")
        return indexed.version if indexed else None

    def mark_complete_through(self, number: int) -> None:
        _Indexed(version=number).replace(self.root / "indexed.json")

    def _same_sources(self, origin: Origin) -> AnyPath:
        return self.root / "work" / origin.model_copy(update={"revision": 0, "seed": 0, "settings": {}}).fingerprint()
