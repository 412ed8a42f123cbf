"""What was wrong with the data on which an earlier Baton trained a stage."""

import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pipeline.config.recipe import StageSpec
from pipeline.core.errors import Damaged, Outage, UsageError
from pipeline.data.corrections import is_from_earlier_reader, reading_fault, unless_cleared
from pipeline.io.files import DataFile
from pipeline.models.corrections import Faulty
from pipeline.store import Store
from pipeline.store.manifest import Manifest, Snapshot
from pipeline.store.work import WorkDir, part_slot
from stages.tokenize.config import TokenizeConfig
from stages.trl.config import TRLConfig

_SEARCHED_CHARACTERS = 2**25


def first_shard(work: WorkDir) -> Snapshot | None:
    """A shard of an unfinished corpus. The tokenizer, which is the last part by name, has no account."""
    parts = [slot for slot in work.slots() if slot.startswith(part_slot(""))]
    with suppress(Damaged):  # It will be made again.
        return work.open(parts[0]) if parts else None
    return None


def data_fault(
    stage: StageSpec, files: Sequence[DataFile], test_sets: Mapping[str, Sequence[DataFile]], snapshot: Snapshot
) -> str | None:
    """Say what is wrong with an artifact, a checkpoint or a shard that was made from these pinned files."""
    config, account = stage.config, snapshot.manifest.details.get("account")
    if account is None or not is_from_earlier_reader(account):
        return None
    if isinstance(config, TRLConfig):
        return reading_fault(account, files, config.rows, for_trl=config.trainer_name != "KTOTrainer")
    fault = reading_fault(account, files, config.layout) if config.layout else None
    if fault or not isinstance(config, TokenizeConfig):
        return fault
    if _dropped_copies_of_discarded(snapshot.manifest):
        return "`deduplicate` counted the documents beyond `max_tokens` as originals, and dropped their copies"
    if test_sets:
        return unless_cleared(snapshot.fingerprint, lambda: _decontamination_fault(config, files, test_sets))
    return None


def check_not_trained_on_other_splits(stage: StageSpec, recipe: str, files: Sequence[DataFile], store: Store) -> None:
    """For a stage that has no work yet: stop if that is because its last version also read files of other splits."""
    left_out = {name for file in files for name in file.left_out}
    if not left_out:
        return
    versions = store.version_index(recipe, stage.name)
    number = max(versions.numbers(), default=0)
    last = None
    with suppress(Damaged):
        last = store.artifact(versions, number) if number else None
    if not last or not is_from_earlier_reader(last.manifest.details.get("account", {})):
        return
    trained = sorted(left_out & {file.name for file in last.manifest.origin.data})
    if trained:
        raise Faulty(
            f"An earlier version of Baton trained {stage.name} on every split of its data, such as {trained[0]}. "
            "`baton run --upgrade` makes it anew from one split. To keep it as it is, give the source `split: all`."
        )


def _dropped_copies_of_discarded(manifest: Manifest) -> bool:
    """Whether a source was cut by its quota, and a later one lost duplicates, whose originals may have been cut."""
    was_cut = False
    for source in manifest.details.get("sources", ()):
        if was_cut and any("duplicate" in reason for reason in source["dropped"]):
            return True
        was_cut = was_cut or "beyond `max_tokens`" in source["dropped"]
    return False


def _decontamination_fault(
    config: TokenizeConfig, files: Sequence[DataFile], test_sets: Mapping[str, Sequence[DataFile]]
) -> str | None:
    """Of a large corpus, only a sample is searched for the documents that were missed."""
    from stages.tokenize.decontamination import Decontaminator, check_test_sets, texts_of
    from stages.tokenize.tokenizer import sample_text

    try:
        check_test_sets(test_sets, are_named=config.decontaminate is not True)
    except Outage:
        raise
    except UsageError as error:
        return f"`decontaminate` could not use all of its data ({error})"
    fault = "`decontaminate` missed texts whose accents are written in another Unicode form"
    texts = (text for task, task_files in test_sets.items() for text in texts_of(task, task_files))
    if not all(unicodedata.is_normalized("NFC", text) for text in texts):
        return fault
    decontaminator = Decontaminator(test_sets)
    for document in sample_text(files, _SEARCHED_CHARACTERS):
        if not unicodedata.is_normalized("NFC", document) and decontaminator.tasks_hit(document):
            return fault
    return None
