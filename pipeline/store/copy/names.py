"""Naming a copy in its new store. No version or tag that is there already changes its meaning."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from pipeline.core.errors import Damaged
from pipeline.core.secrets import redact
from pipeline.store.copy.contents import Contents, slot_of
from pipeline.store.inputs import Stored
from pipeline.store.manifest import InputRef, Manifest
from pipeline.store.migrations import index_earlier_work
from pipeline.store.names import ArtifactRef, Tag, Version, VersionIndex
from pipeline.store.records import digest_of
from pipeline.store.store import Store
from pipeline.store.tags import hold_tagged
from pipeline.store.work import ARTIFACT


class CopyNames:
    """Gives each copy the versions and tags that it has in the source, under the recipes that it travels with."""

    def __init__(self, contents: Contents, source: Store, destination: Store, notify: Callable[[str], None]) -> None:
        self._source = source
        self._destination = destination
        self._notify = notify
        self._renumbered: dict[ArtifactRef, ArtifactRef] = {}
        self._versions: dict[Version | None, list[tuple[VersionIndex, int]]] = defaultdict(list)
        recipes = {ArtifactRef.of(item.name).name for item in contents.items}
        for index in source.version_indexes():
            if index.bare_name.name in recipes:
                for number in index.numbers():
                    with suppress(Damaged):
                        self._versions[index.version(number)].append((index, number))

    def in_manifest(self, manifest: Manifest) -> Manifest:
        """Return the manifest with its inputs' names in the destination. Names are no part of a fingerprint."""
        data = [self._renamed(ref) for ref in manifest.origin.data]
        inputs = {role: self._renamed(ref) for role, ref in manifest.origin.inputs.items()}
        origin = manifest.origin.model_copy(update={"data": data, "inputs": inputs})
        return manifest.model_copy(update={"origin": origin})

    def _renamed(self, ref: InputRef) -> InputRef:
        name = redact(ref.name)
        reference = ArtifactRef.parse(name) if ref.fingerprint else None
        if reference:
            version = replace(reference, step=None)
            name = str(replace(self._renumbered.get(version, version), step=reference.step))
        return ref.model_copy(update={"name": name})

    def add(self, item: Stored) -> str:
        """Name a committed copy, and return its name."""
        snapshot = item.snapshot
        reference = ArtifactRef.of(item.name)
        if slot_of(snapshot) != ARTIFACT:
            return self._add_checkpoint(item, self._source.version_index(reference.name, reference.stage))
        names = {}
        for index, number in self._versions[Version.of(snapshot)]:
            names[index.bare_name] = self._add_version(item, index, number)
        return names.get(ArtifactRef(reference.name, reference.stage), item.name)

    def _add_version(self, item: Stored, original: VersionIndex, number: int) -> str:
        index = self._index_like(original)
        follows_source = self._follows_source(index)
        if index.numbers():
            self._destination.hold_current_version(index)
        index_earlier_work(index, self._destination)
        new_number = index.add(item.snapshot, preferred=number)
        old_name = original.reference(number)
        name = index.reference(new_number)
        if name != old_name:
            self._renumbered[old_name] = name
            self._notify(f"{old_name} is called {name} there. A recipe that names it must say so.")
        if self._source.current_version(original) == number:
            if follows_source:
                index.make_current(new_number)
            elif self._destination.current_version(index) != new_number:
                self._notify(f"{index.bare_name} still means that store's own version, and not {name}.")
        self._copy_tags(item, original, index)
        return str(name)

    def _follows_source(self, index: VersionIndex) -> bool:
        """Whether the bare name may move, since it means nothing yet, or only an earlier copy from this source."""
        name = index.bare_name
        current = self._destination.current_version(index)
        if current is None or index.is_removed(current):
            return True
        has_run = any(run.stage(name.stage).artifact for run in self._destination.plain_runs(name.name))
        return not has_run and bool(self._versions[index.version(current)])

    def _add_checkpoint(self, item: Stored, original: VersionIndex) -> str:
        """One that has no tag is given one, since no run there knows it, and `gc` would remove it."""
        index = self._index_like(original)
        index.entries.add_work(item.snapshot.fingerprint, item.snapshot.manifest.origin)
        self._copy_tags(item, original, index)
        record = index.tag_for(item.snapshot)
        assert record.checkpoint
        plain = f"step-{record.checkpoint.step}"
        for tag in (plain, f"{plain}-{digest_of(record.model_dump())[:12]}"):
            if not index.tags_of(item.snapshot):
                record.create(index.tag_path(tag))
        tags = index.tags_of(item.snapshot)
        for tag in tags:
            hold_tagged(self._destination, index, tag, record)
        return str(replace(index.bare_name, label=tags[0]))

    def _copy_tags(self, item: Stored, original: VersionIndex, index: VersionIndex) -> None:
        record = index.tag_for(item.snapshot)
        for tag in original.tags_of(item.snapshot):
            path = index.tag_path(tag)
            if not record.create(path) and Tag.read_if_intact(path) != record:
                self._notify(f"{index.bare_name}:{tag} names something else there, and stays. `baton tag` moves it.")

    def _index_like(self, original: VersionIndex) -> VersionIndex:
        return self._destination.version_index(original.bare_name.name, original.bare_name.stage)
