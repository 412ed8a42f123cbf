"""Human-readable names for artifacts: NAME/STAGE:vN, :latest, :TAG and @STEP.

A bare NAME/STAGE means the current version: the one that a plain run of the recipe, not a sweep, last made or reused.
"""

import re
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Self

from pipeline.core.errors import UsageError, suggest
from pipeline.io.paths import AnyPath, sorted_glob
from pipeline.store.index import StageIndex
from pipeline.store.manifest import Hex, Snapshot
from pipeline.store.records import Record

NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"
NAME_RULE = "use up to 100 letters, digits, `_`, `.` and `-`, and do not start with `.` or `-`"
FUNCTION = re.compile(r"(.+\.py):(\w+)")  # `file.py:name`, which is accepted in place of a reward model.
BUILTIN, JUDGE = "builtin:", "judge:"
RULE_OR_JUDGE = re.compile(rf"{FUNCTION.pattern}|({BUILTIN}|{JUDGE})[^/]*")  # The rewards that load no model.
_REFERENCE = re.compile(rf"({NAME})/({NAME})(?::({NAME}))?(?:@([0-9]+))?")
_VERSION = re.compile(r"v([0-9]+)")
UNFINISHED = "unfinished-"


@dataclass(frozen=True)
class ArtifactRef:
    """A parsed `NAME/STAGE[:LABEL][@STEP]`, where the label is a version, `latest` or a tag."""

    name: str
    stage: str
    label: str | None = None
    step: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _REFERENCE.fullmatch(text)
        if not match:
            return None
        name, stage, label, step = match.groups()
        return cls(name, stage, label, int(step) if step else None)

    @classmethod
    def of(cls, text: str) -> Self:
        """Like `parse`, but raise UsageError if the text is not a reference."""
        reference = cls.parse(text)
        if not reference:
            raise UsageError(f"`{text}` does not name an artifact. Write NAME/STAGE:vN, as `baton ls` lists them.")
        return reference

    def __str__(self) -> str:
        label = f":{self.label}" if self.label else ""
        step = "" if self.step is None else f"@{self.step}"
        return f"{self.name}/{self.stage}{label}{step}"


class Version(Record):
    fingerprint: Hex
    digest: str

    @classmethod
    def of(cls, artifact: Snapshot) -> Self:
        return cls(fingerprint=artifact.fingerprint, digest=artifact.manifest.digest)


# What stands in for a version that has gone, so that its number is never given out again.
REMOVED_VERSION = Version(fingerprint="0", digest="")


class TaggedCheckpoint(Version):
    step: int


class Tag(Record):
    """It names either a version, or a checkpoint, whose stage may have no version yet."""

    version: int | None = None
    checkpoint: TaggedCheckpoint | None = None


class Current(Record):
    version: int | None  # None if only sweeps have run the stage.


def unfinished_label(fingerprint: str) -> str:
    """Return what stands in for a version in the name of work that has none."""
    return f"{UNFINISHED}{fingerprint[:8]}"


def is_version_label(label: str) -> bool:
    return label == "latest" or bool(_VERSION.fullmatch(label))


def check_tag(tag: str) -> None:
    if not re.fullmatch(NAME, tag):
        raise UsageError(f"`{tag}` cannot be a tag: {NAME_RULE}.")
    if is_version_label(tag):
        raise UsageError(f"`{tag}` cannot be a tag, as it looks like a version. Choose another.")


@dataclass(frozen=True)
class VersionIndex:
    """The numbered versions of one stage of one recipe."""

    root: AnyPath

    @property
    def bare_name(self) -> ArtifactRef:
        return ArtifactRef(self.root.parent.name, self.root.name)

    @property
    def current_path(self) -> AnyPath:
        return self.root / "current.json"

    @property
    def entries(self) -> StageIndex:
        return StageIndex(self.root.parent.parent.parent / "index" / self.root.parent.name / self.root.name)

    def reference(self, number: int) -> ArtifactRef:
        return replace(self.bare_name, label=f"v{number}")

    def numbers(self) -> list[int]:
        return sorted(int(path.stem[1:]) for path in self.root.glob("v[0-9]*.json"))

    def is_empty(self) -> bool:
        return not self.current_path.exists() and not self.numbers()

    def unindexed_numbers(self) -> list[int]:
        """Return the versions that may lack `entries`."""
        indexed = self.entries.complete_through()
        if indexed is None:
            return self.numbers()
        return list(takewhile(lambda number: self._path(number).exists(), count(indexed + 1)))

    def _path(self, number: int) -> AnyPath:
        return self.root / f"v{number}.json"

    def version(self, number: int) -> Version | None:
        return Version.read(self._path(number))

    def version_if_intact(self, number: int) -> Version | None:
        return Version.read_if_intact(self._path(number))

    def remove(self, number: int) -> None:
        REMOVED_VERSION.replace(self._path(number))

    def is_removed(self, number: int) -> bool:
        return self.version_if_intact(number) == REMOVED_VERSION

    def latest(self) -> int | None:
        return next((number for number in reversed(self.numbers()) if not self.is_removed(number)), None)

    def tag_path(self, tag: str) -> AnyPath:
        return self.root / "tags" / f"{tag}.json"

    def all_tags(self) -> dict[str, Tag]:
        """A damaged tag is left out, as it is for `verify` to report."""
        tags = ((path.stem, Tag.read_if_intact(path)) for path in sorted_glob(self.root, "tags/*.json"))
        return {name: tag for name, tag in tags if tag}

    def checkpoint_tags(self) -> dict[str, TaggedCheckpoint]:
        return {name: tag.checkpoint for name, tag in self.all_tags().items() if tag.checkpoint}

    def tag_for(self, snapshot: Snapshot) -> Tag:
        """Return the record that a tag of this artifact or checkpoint has."""
        if snapshot.location.parent.name != "checkpoints":
            return Tag(version=self.find(snapshot))
        step = int(snapshot.location.stem)
        digest = snapshot.manifest.digest
        return Tag(checkpoint=TaggedCheckpoint(fingerprint=snapshot.fingerprint, digest=digest, step=step))

    def tags_of(self, snapshot: Snapshot) -> list[str]:
        tags = self.all_tags()
        wanted = self.tag_for(snapshot) if tags else None
        return [name for name, tag in tags.items() if tag == wanted]

    def find(self, artifact: Snapshot) -> int | None:
        """Return the artifact's version number, or None if it has none."""
        wanted = Version.of(artifact)
        # In this order, or a version that is indexed meanwhile would be in neither.
        candidates = {*self.unindexed_numbers(), *self.entries.versions_of(artifact.fingerprint)}
        for number in sorted(candidates, reverse=True):
            if self.version_if_intact(number) == wanted:
                return number
        return None

    def add(self, artifact: Snapshot, preferred: int | None = None) -> int:
        """Return the artifact's version number. If it has none, assign `preferred` if that is free, or the next."""
        number = self.find(artifact)
        if number:
            return number
        self.entries.add_work(artifact.fingerprint, artifact.manifest.origin)
        while True:
            highest = max(self.numbers(), default=0)
            number = preferred or highest + 1
            existing = self.find(artifact)  # Another run may be naming it too.
            if existing:
                return existing
            self.entries.add_version(artifact.fingerprint, number)
            if Version.of(artifact).create(self._path(number)):
                if number > highest and self.entries.complete_through() == highest:
                    self.entries.mark_complete_through(number)
                return number
            preferred = None

    def tag(self, tag: str, number: int) -> None:
        check_tag(tag)
        Tag(version=number).replace(self.tag_path(tag))

    def make_current(self, number: int) -> None:
        Current(version=number).replace(self.current_path)

    def lookup(self, label: str) -> int:
        """Resolve `vN`, `latest` or a tag to a version number."""
        version = _VERSION.fullmatch(label)
        if version and (self.root / f"{label}.json").exists():
            return int(version[1])
        tag = Tag.read_if_intact(self.tag_path(label))
        if tag and tag.version:
            return tag.version
        numbers = self.numbers()
        if label == "latest" and numbers:
            return self.latest() or numbers[-1]
        labels = [*(f"v{number}" for number in numbers), "latest", *self.all_tags()]
        raise UsageError(f"{self.bare_name} has no version `{label}`. {suggest(label, labels)}")
