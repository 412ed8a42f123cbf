"""Checking, while planning, that the data can be read, and that a stage would use most of its rows."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.sources import Layout, RowOptions
from pipeline.config.stage import ChatDataConfig, DataConfig, FineTuningConfig, TrainingConfig
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.data.filters import FilterChain
from pipeline.data.layouts import read_outcomes, rows_to_check
from pipeline.data.rows import ChatRow, Conversation, Ranking
from pipeline.data.sources import files_of
from pipeline.data.stats import DataStats, Dropped, Excluded, Malformed
from pipeline.io.files import DataFile, by_source
from pipeline.planning.checks import CheckContext
from pipeline.store.folders import read_json
from pipeline.store.inputs import Input

_FILTERED_ROWS = 50
_ENCODED_ROWS = 500
_PLAIN_KEYS = {"role", "content", "train", "truncated"}


def check_data(files: list[DataFile], layout: Layout, max_bad_rows: float, filters: Sequence[FilterChain] = ()) -> None:
    """Validate each source separately, so that a large one does not hide that a small one is being misread."""
    for source_files in by_source(files):
        stats = DataStats()
        chain = filters[source_files[0].source].without_rule_sets() if filters else FilterChain([], {})
        for file, limit in rows_to_check(source_files, layout):
            for number, outcome in enumerate(islice(read_outcomes(file, layout), limit)):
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
    for source_files in by_source(files):
        context.checks.once(_check_rows, source_files, layout, config.row_options(), config.max_bad_rows, model)


@dataclass(frozen=True)
class _StartingModel:
    """What decides which rows a fine-tuning stage can encode."""

    folder: Path
    template: str | Path | None  # The text of `chat_template`, or the folder of the model that it names.
    max_length: int | None
    scores: bool

    @classmethod
    def of(cls, stage: StageSpec, recipe: Recipe, ready: Mapping[str, Input]) -> "_StartingModel | None":
        """Follow `from` back to a model that exists. Returns None if the tokenizer or the template is yet to come."""
        if not isinstance(stage.config, FineTuningConfig) or stage.config.code:
            return None
        lineage = [stage]
        while lineage[-1].inputs.get("from") not in ready:
            earlier = recipe.stages.get(lineage[-1].inputs.get("from", ""))
            if not earlier or not isinstance(earlier.config, TrainingConfig):  # It may change the template.
                return None
            lineage.append(earlier)
        chooser = next((parent for parent in lineage if getattr(parent.config, "chat_template", None)), stage)
        template = getattr(chooser.config, "chat_template", None)
        if "chat_template" in chooser.inputs:
            if chooser.inputs["chat_template"] not in ready:
                return None
            template = ready[chooser.inputs["chat_template"]].folder(weights=False)
        folder = ready[lineage[-1].inputs["from"]].folder(weights=False)
        return cls(folder, template, stage.config.max_length or stage.shape.context, stage.config.product == "reward")

    def may_drop(self, rows: Sequence[ChatRow]) -> int:
        """Count, without the tokenizer, the rows that may be too long, or have more than any template renders."""
        length = self.max_length or read_json(self.folder / "config.json").get("max_position_embeddings", 0)
        return sum(not _is_plain(row) or _most_prompt_tokens(row) >= length for row in rows)

    def encoder(self) -> Callable[[Any], object]:
        """This imports torch."""
        from pipeline.data import sequences
        from pipeline.models.loading import ChosenTemplate
        from pipeline.models.spec import ModelSpec

        chosen = None
        if isinstance(self.template, Path):
            chosen = ChosenTemplate.of_model(self.template)
        elif isinstance(self.template, str):
            chosen = ChosenTemplate(self.template)
        spec = ModelSpec(self.folder, "chat", template=DEFAULT_CHAT_TEMPLATE, chosen_template=chosen)
        length = self.max_length or spec.context

        def encode(row: Any) -> object:
            if isinstance(row, Conversation):
                return sequences.encode_conversation(spec.chat, length, row)
            if isinstance(row, Ranking):
                encode_group = sequences.encode_ranking if self.scores else sequences.encode_completions
                return encode_group(spec.chat, length, row)
            return sequences.encode_prompt(spec.chat, row, length - 1)

        return encode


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
) -> None:
    """Parse all of one source, and encode a sample of it if that could lose most of the rows."""
    stats = DataStats()
    sample = _Reservoir()
    excluded: set[str] = set()  # The reasons for which the user means rows to be dropped.
    for file in files:
        for outcome in read_outcomes(file, layout, options):
            stats.count(outcome)
            if outcome.kept:
                sample.add(outcome.result)
            elif isinstance(outcome.result, Excluded):
                excluded.add(str(outcome.result))
    stats.check(max_bad_rows)

    scale = sample.seen / len(sample.rows)
    lost = sum(count for reason, count in stats.dropped.items() if reason not in excluded)
    if model and lost + scale * model.may_drop(sample.rows) > (lost + stats.kept) / 2:
        for reason, count in _unencodable(sample.rows, model.encoder()).items():
            stats.drop_kept(reason, int(count * scale))
        if scale > 1:
            stats.notices.append(f"What the model cannot take is estimated from {len(sample.rows)} of the rows.")
        else:
            stats.check(max_bad_rows)
    stats.check_most_are_kept(max_bad_rows, stats.dropped.keys() - excluded)


def _unencodable(rows: Sequence[ChatRow], encode: Callable[[Any], object]) -> Counter[str]:
    reasons: Counter[str] = Counter()
    for row in rows:
        try:
            encode(row)
        except Dropped as reason:
            reasons[str(reason)] += 1
    return reasons
