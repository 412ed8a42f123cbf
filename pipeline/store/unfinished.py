"""The work that runs began and never gave a version: stages that are running, stopped, failed or abandoned."""

from dataclasses import dataclass, replace

from pipeline.core.errors import UsageError
from pipeline.store.names import UNFINISHED, ArtifactRef, unfinished_label
from pipeline.store.store import Store
from pipeline.store.work import WorkDir, checkpoint_slot


@dataclass(frozen=True)
class UnfinishedStage:
    name: ArtifactRef  # NAME/STAGE:unfinished-ID.
    work: WorkDir


def unfinished_stages(store: Store, recipe: str | None = None) -> list[UnfinishedStage]:
    """Return those that take space, of one recipe or of all, oldest first. Tagged checkpoints alone do not count."""
    finished = {version.fingerprint for _, version in store.versions()}
    tagged = {
        (tag.fingerprint, checkpoint_slot(tag.step))
        for index in store.version_indexes()
        for tag in index.checkpoint_tags().values()
    }
    stages = []
    for name, fingerprint in dict.fromkeys(store.begun_stages(recipe)):
        if fingerprint in finished:
            continue
        work = store.work(fingerprint)
        kept = [slot for slot in work.slots() if (fingerprint, slot) in tagged]
        if len(list(work.files_root.glob("*"))) > len(kept):  # Each checkpoint has one folder.
            stages.append(UnfinishedStage(replace(name, label=unfinished_label(fingerprint)), work))
    return stages[::-1]


def find_unfinished(store: Store, reference: ArtifactRef) -> UnfinishedStage | None:
    """Return the unfinished stage that a name means. A bare name means one only if it has never had a version."""
    index = store.version_index(reference.name, reference.stage)
    is_labelled = (reference.label or "").startswith(UNFINISHED) and reference.label not in index.all_tags()
    if not is_labelled and (reference.label or index.numbers()):
        return None
    stages = [stage for stage in unfinished_stages(store, reference.name) if stage.name.stage == reference.stage]
    names = ", ".join(str(stage.name) for stage in stages)
    if is_labelled:
        stages = [stage for stage in stages if stage.name == reference]
        if not stages:
            raise UsageError(f"There is no {reference}. The unfinished work of {index.bare_name}: {names or 'none'}.")
    if len(stages) > 1:
        raise UsageError(f"{reference} has no version, and {len(stages)} unfinished attempts. Name one: {names}.")
    return stages[0] if stages else None
