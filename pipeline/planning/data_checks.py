"""Checking, while planning, that the data can be read, and that a stage would use most of its rows."""

import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from pipeline.config.corpus import default_names
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.rollouts import RolloutConfig, default_completion_length
from pipeline.config.sources import DEFAULT_ROW_OPTIONS, Layout, RowOptions
from pipeline.config.stage import ChatDataConfig, DataConfig, FineTuningConfig, TrainingConfig
from pipeline.core.errors import UsageError
from pipeline.data.default_templates import CONTINUATION_TEMPLATE, DEFAULT_CHAT_TEMPLATE
from pipeline.data.filters import FilterChain
from pipeline.data.layouts import read_outcomes, rows_to_check
from pipeline.data.repeats import check_repeats
from pipeline.data.rows import ChatRow, Conversation, Ranking
from pipeline.data.sources import files_of
from pipeline.data.stats import DataStats, Dropped, Excluded, Malformed
from pipeline.io.files import DataFile, by_source
from pipeline.planning.checks import CheckContext
from pipeline.planning.lengths import RowSizes
from pipeline.planning.multi_turn import MultiTurnRows
from pipeline.planning.source_mix import SourceMix, SourceRows
from pipeline.store.folders import read_json
from pipeline.store.inputs import Input

_FILTERED_ROWS = 50
_ENCODED_ROWS = 500
_MOST_BYTES_PER_TOKEN = 6  # On average, in ordinary text.
_PLAIN_KEYS = {"role", "content", "train", "truncated"}


def check_data(
    files: list[DataFile],
    layout: Layout,
    max_bad_rows: float,
    filters: Sequence[FilterChain] = (),
    options: RowOptions = DEFAULT_ROW_OPTIONS,
) -> None:
    """Validate each source separately, so that a large one does not hide that a small one is being misread."""
    for source_files in by_source(files):
        stats = DataStats()
        chain = filters[source_files[0].source].without_rule_sets() if filters else FilterChain([], {})
        for file, limit in rows_to_check(source_files, layout):
            for number, outcome in enumerate(islice(read_outcomes(file, layout, options), limit)):
                # A filter may drop every one of the first rows, so only its failure to apply counts.
                filtered = chain(outcome) if number < _FILTERED_ROWS else outcome
                stats.count(filtered if isinstance(filtered.result, Malformed) else outcome)
        stats.check(max_bad_rows)


def check_stage_data(stage: StageSpec, context: CheckContext) -> None:
    """Validate the data of a stage that has a layout."""
    config = stage.config
    layout = config.layout
    assert isinstance(config, DataConfig)
    assert layout
    files = files_of(config.sources())
    if not isinstance(config, ChatDataConfig) or layout not in ("chat", "ranked", "prompts"):
        context.checks.once(check_data, files, layout, config.max_bad_rows)
        return
    model = _StartingModel.of(stage, context.recipe, context.ready)
    names = default_names(config.sources())
    sources = {}
    for source_files in by_source(files):
        arguments = source_files, layout, config.row_options(), config.max_bad_rows, model
        sources[names[source_files[0].source]] = context.checks.once(_check_rows, *arguments)
    # A user's stage chooses for itself which rows it keeps.
    if isinstance(config, FineTuningConfig) and not config.code:
        mix = SourceMix(config, sources)
        context.source_mixes[stage.name] = mix
        if stage.weights() and mix.is_complete:
            check_repeats(config, mix.trained_rows())


def check_encodable(stage: StageSpec, context: CheckContext, rows: Sequence[ChatRow]) -> None:
    """Raise if the stage's model, where it exists already, can take none of these rows, which have their tools."""
    model = _StartingModel.of(stage, context.recipe, context.ready)
    if model and model.folder and rows:
        reasons = _unencodable(rows, model.encoder())
        if reasons.total() == len(rows):
            raise UsageError(
                f"with the tools' schemas, none of the first {len(rows)} prompts can be used: {min(reasons)}. Change "
                "the stage's `chat_template`, `max_length` or `max_new_tokens`, or shorten the tools' docstrings"
            )


@dataclass(frozen=True)
class _StartingModel:
    """What decides which rows a fine-tuning stage can encode."""

    folder: Path | None  # None if the tokenizer or the template is yet to come.
    template: str | Path | None  # The text of `chat_template`, or the folder of the model that it names.
    fallback_template: str
    max_length: int | None
    scores: bool
    generates: bool
    max_new_tokens: int | None

    @classmethod
    def of(cls, stage: StageSpec, recipe: Recipe, ready: Mapping[str, Input]) -> "_StartingModel | None":
        config = stage.config
        if not isinstance(config, FineTuningConfig) or config.code:
            return None
        folder, template = _tokenizer_of(stage, recipe, ready)
        max_length = config.max_length or stage.shape.context
        if folder and not max_length and not (folder / "config.json").exists():  # A corpus gives no context.
            folder = None
        max_new_tokens = getattr(config, "max_new_tokens", None)
        generates = isinstance(config, RolloutConfig)
        # RL gives a model no template. A stage that is yet to run before it may give it one.
        fallback = CONTINUATION_TEMPLATE if generates and stage.inputs.get("from") in ready else DEFAULT_CHAT_TEMPLATE
        return cls(folder, template, fallback, max_length, config.product == "reward", generates, max_new_tokens)

    def longest_prompt(self, length: int) -> int:
        """The most tokens that a prompt may have, in a sequence of this length."""
        if self.generates:
            return length - (self.max_new_tokens or default_completion_length(length))
        return length - 1

    def risk_test(self) -> Callable[[ChatRow], bool]:
        """Return a test, without the tokenizer, for the rows that may be too long, or that a template may not render.

        If there is no tokenizer to decide with, it picks only those that are almost surely too long.
        """
        if not self.folder:
            limit = self.longest_prompt(self.max_length) if self.max_length else math.inf
            return lambda row: _fewest_prompt_tokens(row) > limit
        length = self.max_length or read_json(self.folder / "config.json").get("max_position_embeddings", 0)
        limit = self.longest_prompt(length)
        return lambda row: not _is_plain(row) or _most_prompt_tokens(row) > limit

    def encoder(self) -> Callable[[Any], object]:
        """This imports torch."""
        from pipeline.data import sequences
        from pipeline.models.loading import ChosenTemplate
        from pipeline.models.spec import ModelSpec

        assert self.folder
        chosen = None
        if isinstance(self.template, Path):
            chosen = ChosenTemplate.of_model(self.template)
        elif isinstance(self.template, str):
            chosen = ChosenTemplate(self.template)
        spec = ModelSpec(self.folder, "chat", template=self.fallback_template, chosen_template=chosen)
        length = self.max_length or spec.context

        def encode(row: Any) -> object:
            if isinstance(row, Conversation):
                return sequences.encode_conversation(spec.chat, length, row)
            if isinstance(row, Ranking):
                encode_group = sequences.encode_ranking if self.scores else sequences.encode_completions
                return encode_group(spec.chat, length, row)
            return sequences.encode_prompt(spec.chat, row, self.longest_prompt(length))

        return encode


def _tokenizer_of(
    stage: StageSpec, recipe: Recipe, ready: Mapping[str, Input]
) -> tuple[Path | None, str | Path | None]:
    """Follow `from` back to a model or a corpus that exists. Return its folder, and any template chosen on the way."""
    lineage = [stage]
    source = stage.inputs.get("from", "")
    while source not in ready:
        earlier = recipe.stages.get(source)
        if not earlier or not isinstance(earlier.config, TrainingConfig):  # It may change the template.
            return None, None
        lineage.append(earlier)
        source = earlier.inputs.get("from") or earlier.inputs.get("corpus", "")
    chooser = next((parent for parent in lineage if getattr(parent.config, "chat_template", None)), stage)
    template = getattr(chooser.config, "chat_template", None)
    if "chat_template" in chooser.inputs:
        if chooser.inputs["chat_template"] not in ready:
            return None, None
        template = ready[chooser.inputs["chat_template"]].folder(weights=False)
    return ready[source].folder(weights=False), template


def _prompt_of(row: ChatRow) -> list[Any]:
    return row.messages[:-1] if isinstance(row, Conversation) else getattr(row, "prompt", [])


def _is_plain(row: ChatRow) -> bool:
    """Whether the row is only text, in turns that alternate between the user and the assistant."""
    roles = [turn["role"] for turn in _prompt_of(row)]
    alternates = roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]
    is_text = all(turn.keys() <= _PLAIN_KEYS and "think>" not in turn["content"] for turn in row.turns)
    return alternates and is_text and not row.template_args


def _most_prompt_tokens(row: ChatRow) -> int:
    """A token has at least one byte. The allowance for each turn is for the template's markers."""
    return sum(len(turn["content"].encode()) + 16 for turn in _prompt_of(row))


def _fewest_prompt_tokens(row: ChatRow) -> int:
    """Count the text before the first reply, since a conversation is kept if any reply fits."""
    turns = takewhile(lambda turn: turn["role"] != "assistant", _prompt_of(row))
    text = " ".join(turn["content"] for turn in turns)
    return max(len(text.split()), len(text.encode()) // _MOST_BYTES_PER_TOKEN)


@dataclass
class _Reservoir:
    """A uniform sample of a stream."""

    rows: list[ChatRow] = field(default_factory=list)
    seen: int = 0
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def add(self, row: ChatRow) -> None:
        self.seen += 1
        if len(self.rows) < _ENCODED_ROWS:
            self.rows.append(row)
        elif self.rng.random() < _ENCODED_ROWS / self.seen:
            self.rows[self.rng.randrange(_ENCODED_ROWS)] = row


def _check_rows(
    files: list[DataFile], layout: Layout, options: RowOptions, max_bad_rows: float, model: _StartingModel | None
) -> SourceRows:
    """Parse all of one source. If the model could lose most of the rows, encode a sample of those at risk."""
    stats = DataStats()
    sizes = RowSizes(MultiTurnRows(cache(model.encoder)) if model and model.folder else None)
    at_risk = _Reservoir()
    is_at_risk = model.risk_test() if model else None
    excluded: set[str] = set()  # The reasons for which the user means rows to be dropped.
    for file in files:
        for outcome in read_outcomes(file, layout, options):
            stats.count(outcome)
            if isinstance(outcome.result, Excluded):
                excluded.add(str(outcome.result))
            elif outcome.kept:
                sizes.add(outcome.result)
                if is_at_risk and is_at_risk(outcome.result):
                    at_risk.add(outcome.result)
    stats.check(max_bad_rows)
    parsed = stats.kept
    if not model or not model.folder:
        stats.check_most_are_kept(max_bad_rows, stats.dropped.keys() - excluded)
        return SourceRows(stats.read, lambda: parsed - at_risk.seen, is_exact=False, sizes=sizes)

    @cache
    def unencodable() -> Counter[str]:
        reasons = _unencodable(at_risk.rows, model.encoder()) if at_risk.rows else Counter()
        return Counter({reason: count * at_risk.seen // len(at_risk.rows) for reason, count in reasons.items()})

    is_exact = at_risk.seen == len(at_risk.rows)
    lost = sum(count for reason, count in stats.dropped.items() if reason not in excluded)
    if lost + at_risk.seen > (lost + parsed) / 2:
        for reason, count in unencodable().items():
            stats.drop_kept(reason, count)
        if is_exact:
            stats.check(max_bad_rows)
        else:
            stats.notices.append(f"What the model cannot take is estimated from {len(at_risk.rows)} of the rows.")
    stats.check_most_are_kept(max_bad_rows, stats.dropped.keys() - excluded)
    return SourceRows(stats.read, lambda: parsed - unencodable().total(), is_exact, sizes)


def _unencodable(rows: Sequence[ChatRow], encode: Callable[[Any], object]) -> Counter[str]:
    reasons: Counter[str] = Counter()
    for row in rows:
        try:
            encode(row)
        except Dropped as reason:
            reasons[str(reason)] += 1
    return reasons
