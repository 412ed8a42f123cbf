"""Giving a tag to a version or a checkpoint, and taking it away."""

from dataclasses import replace

from pipeline.core.errors import UsageError
from pipeline.io.paths import remove
from pipeline.store.names import ArtifactRef, Tag, check_tag
from pipeline.store.store import Store


def set_tag(store: Store, reference: ArtifactRef, tag: str) -> tuple[ArtifactRef, str | None]:
    """Tag a version or a checkpoint. Return its name, and what the tag named before if that was something else."""
    check_tag(tag)
    resolved, snapshot = store.open(reference)
    index = store.version_index(reference.name, reference.stage)
    record = index.tag_for(snapshot)
    before = Tag.read_if_intact(index.tag_path(tag))
    record.replace(index.tag_path(tag))
    if not snapshot.location.exists():
        if before:
            before.replace(index.tag_path(tag))
        else:
            remove(index.tag_path(tag))
        raise UsageError(f"{resolved} has just been pruned. Tag a later checkpoint.")
    moved_from = _describe(store, reference, before) if before and before != record else None
    return resolved, moved_from


def delete_tag(store: Store, reference: ArtifactRef, tag: str) -> str:
    """Delete a tag of the reference's stage, and return what it named."""
    check_tag(tag)
    index = store.version_index(reference.name, reference.stage)
    tags = index.all_tags()
    if tag not in tags:
        raise UsageError(f"{index.bare_name} has no tag `{tag}`. Its tags: {', '.join(tags) or 'none'}.")
    remove(index.tag_path(tag))
    return _describe(store, reference, tags[tag])


def _describe(store: Store, reference: ArtifactRef, tag: Tag) -> str:
    bare_name = ArtifactRef(reference.name, reference.stage)
    if not tag.checkpoint:
        return str(replace(bare_name, label=f"v{tag.version}"))
    name = store.checkpoint_name(bare_name, tag.checkpoint)
    return str(name) if name.label else f"{name} of an unfinished run"
