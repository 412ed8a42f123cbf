"""The faults in how earlier releases read, filtered and deduplicated data."""

import ast
import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import chain

from pipeline.config.conditions import RULE_SETS, Condition
from pipeline.core.errors import Outage, UsageError
from pipeline.data.layouts.fields import as_flag
from pipeline.data.misreads import reading_fault, unless_cleared
from pipeline.io.files import DataFile
from pipeline.planning.fingerprints import TEST_BENCHMARKS
from pipeline.store import Store
from pipeline.store.inputs import UserFunction
from pipeline.store.manifest import Snapshot
from stages.tokenize.config import TokenizeConfig
from stages.trl.config import TRLConfig
from stages.upgrades.work import StoredStage

_SEARCHED_CHARACTERS = 2**25
_MUTATORS = {"add", "append", "extend", "insert", "setdefault", "update"}


def misread_rows(work: StoredStage) -> str | None:
    stats = work.first_reader_stats
    config = work.current.stage.config
    if stats is None:
        return None
    if isinstance(config, TRLConfig):
        return reading_fault(stats, work.current.files, config.rows, for_trl=config.trainer_name != "KTOTrainer")
    return reading_fault(stats, work.current.files, config.layout) if config.layout else None


def ignored_weights(work: StoredStage) -> str | None:
    stats = work.manifest.details.account
    if stats and any(repair.endswith("a row can only weigh 0 or 1") for repair in stats.mended):
        return "rows with a weight other than 0 or 1 counted as 1"
    return None


def dropped_copies(work: StoredStage) -> str | None:
    """A source was cut by its quota, and a later one lost duplicates, whose originals may have been cut."""
    if work.first_reader_stats is None:
        return None
    was_cut = False
    for source in work.manifest.details.sources:
        if was_cut and any("duplicate" in reason for reason in source.dropped):
            return "`deduplicate` counted the documents beyond `max_tokens` as originals, and dropped their copies"
        if "beyond `max_tokens`" in source.dropped:
            was_cut = True
    return None


def missed_contamination(work: StoredStage) -> str | None:
    current = work.current
    config = current.stage.config
    if work.first_reader_stats is None or not isinstance(config, TokenizeConfig) or not current.test_sets:
        return None
    return unless_cleared(work.snapshot.fingerprint, lambda: _search_corpus(config, current.files, current.test_sets))


def ignored_benchmarks(work: StoredStage) -> str | None:
    if TEST_BENCHMARKS in work.current.origin.settings and TEST_BENCHMARKS not in work.manifest.origin.settings:
        return "`decontaminate` left the texts of the recipe's `benchmarks` in the corpus"
    return None


def misapplied_filter(work: StoredStage) -> str | None:
    stats = work.first_reader_stats
    config = work.current.stage.config
    if stats is None or not isinstance(config, TokenizeConfig):
        return None
    for name in chain(*config.filters()):
        function = work.current.sources.get(name)
        if isinstance(function, UserFunction):
            has_dropped = any(reason.endswith(f":{function.attribute}`") for reason in stats.dropped)
            if has_dropped and not config.tokenizer and _keeps_state(function):
                return f"the filter `{function.attribute}` remembered the documents of the tokenizer's sample"
        elif name not in RULE_SETS and _was_misparsed(name):
            return f"the filter `{name}` was misread"
    return None


def has_unmarked_truncations(rankings: Snapshot, store: Store) -> bool:
    """Whether revision 1 of `rank` made this from samples that had any truncated completion."""
    origin = rankings.manifest.origin
    if (origin.kind, origin.revision) != ("rank", 1):
        return False
    samples = store.open_input(origin.inputs["from"])
    return not samples or samples.manifest.metrics["eos_share"] < 1


def lacks_unpaired_prompts(rankings: Snapshot, store: Store) -> bool:
    """Whether `rank` made this before revision 3, and skipped any prompt."""
    origin = rankings.manifest.origin
    if origin.kind != "rank" or origin.revision >= 3:
        return False
    samples = store.open_input(origin.inputs["from"])
    return not samples or samples.manifest.metrics["prompts"] > rankings.manifest.metrics["groups"]


def _search_corpus(
    config: TokenizeConfig, files: Sequence[DataFile], test_sets: Mapping[str, Sequence[DataFile]]
) -> str | None:
    """Look for the documents that decontamination missed. Of a large corpus, only a sample is searched."""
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


def _was_misparsed(text: str) -> bool:
    """Braces and curly quotes were taken for text. Quotes protected nothing, and every number was a float."""
    if re.search(r"\sin\s+\{|[\u201c\u2018]|(?<![.0-9])[0-9]{16}", text):
        return True
    condition = Condition.parse(text)
    quoted = [constant.text for constant in condition.constants if constant.quoted]
    if condition.operator.endswith("in") and any("," in value for value in quoted):
        return True
    if condition.operator[0] in "<>":
        return False
    return any(re.fullmatch(r"[-+0-9.,e%]+", value) or as_flag(value) is not None for value in quoted)


def _keeps_state(function: UserFunction) -> bool:
    """Whether any function in its file changes something that is not one of its local variables."""
    for definition in ast.walk(ast.parse(function.source)):
        if not isinstance(definition, ast.FunctionDef | ast.Lambda):
            continue
        local = set()
        changed = set()
        for node in ast.walk(definition):
            match node:
                case ast.Global() | ast.Nonlocal():
                    return True
                case ast.Name(name, ast.Store()):
                    local.add(name)
                case ast.Subscript(owner, _, ast.Store()) | ast.Attribute(owner, _, ast.Store()):
                    changed.add(ast.unparse(owner))
                case ast.Call(ast.Attribute(owner, method)) if method in _MUTATORS:
                    changed.add(ast.unparse(owner))
        if changed - local:
            return True
    return False
