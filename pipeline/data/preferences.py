"""Preference data: sampled completions, and their human rankings as a file that a stage can train on."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from pipeline.core.errors import UsageError
from pipeline.data.layouts.messages import reply_from_text
from pipeline.data.rows import Message, Prompt, Tool, row_as_json
from pipeline.io.files import DataFile
from pipeline.io.paths import AnyPath, create
from pipeline.store import Store
from pipeline.store.inputs import Stored
from pipeline.store.labels import Judgement, LabelStore
from pipeline.store.manifest import Snapshot, raise_if_damaged
from pipeline.store.runs import UNRANKED

SAMPLES = "samples.jsonl"
RANKINGS = "rankings.jsonl"
UNPAIRED = "unpaired.jsonl"  # A rank stage's prompts that have only one scored completion, and so no preference.


class Unranked(UsageError):
    """A stage cannot run until people have ranked its data."""


@dataclass(frozen=True)
class SampledEpisode:
    """A sample in which the model had tools."""

    messages: list[Message]  # The whole transcript. It begins with the prompt, as the environment's `reset` left it.
    reward: float | None = None  # From the environment's `get_reward`.


@dataclass(frozen=True)
class SampledPrompt:
    """One row of `samples.jsonl`: a prompt, its sampled completions, and the model that generated each."""

    prompt: list[Message]
    samples: list[str]  # Not named `replies`, which the rankings parser would take to be ordered best first.
    models: list[str]
    columns: dict[str, Any]
    finished: list[bool] = field(default_factory=list)  # Whether each completion ended with a stop token.
    template_args: dict[str, Any] = field(default_factory=dict)  # The prompt's tools and chat template kwargs.
    episodes: list[SampledEpisode] = field(default_factory=list)  # With tools. `samples` are then their last turns.

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        episodes = [SampledEpisode(**episode) for episode in record.get("episodes", ())]
        return cls(**{**record, "episodes": episodes})

    def row(self) -> Prompt:
        kwargs = {key: value for key, value in self.template_args.items() if key != "tools"}
        return Prompt(self.prompt, self.columns, tools=self.template_args.get("tools", []), chat_template_kwargs=kwargs)

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key not in ("template_args", "episodes")}

    def is_truncated(self, index: int) -> bool:
        return bool(self.finished) and not self.finished[index]

    def distinct(self) -> list[int]:
        """Return the indices of the completions worth comparing, skipping empty ones and duplicates."""
        texts = [json.dumps(asdict(episode)) for episode in self.episodes] or [text.strip() for text in self.samples]
        return [index for index, text in enumerate(texts) if text and texts.index(text) == index]

    def group(self, indices: Sequence[int]) -> dict[str, Any]:
        """Build a rankings row without its ranks or scores. Responses are messages, so they parse unambiguously."""
        row = self.row()
        responses = [self._response(index, row.tools) for index in indices]
        return row_as_json(row) | {"responses": responses}

    def _response(self, index: int, tools: list[Tool]) -> list[Message]:
        """One reply or, of an episode, the whole transcript."""
        messages = (
            list(self.episodes[index].messages) if self.episodes else [reply_from_text(self.samples[index], tools)]
        )
        if self.is_truncated(index):
            messages[-1] = messages[-1] | {"truncated": True}
        return messages


def read_sampled_prompts(samples: Snapshot) -> list[SampledPrompt]:
    """Verify a sample stage's artifact and read its rows."""
    raise_if_damaged("The file of samples", samples.faults())
    return [SampledPrompt.from_json(json.loads(line)) for line in samples.path(SAMPLES).read_bytes().splitlines()]


def to_jsonl(rows: Sequence[dict[str, Any]]) -> bytes:
    """Serialise rows as JSON Lines. Values that JSON lacks, such as dates from a table, become strings."""
    return "".join(json.dumps(row, default=str) + "\n" for row in rows).encode()


def human_rankings(samples: Snapshot, store: Store) -> Iterator[tuple[dict[str, Any], Judgement]]:
    """Yield a rankings row, and the judgement behind it, for each rater of each prompt."""
    prompts = read_sampled_prompts(samples)
    judgements = LabelStore(store.root, samples.manifest.digest).current()
    for judgement in sorted(judgements, key=lambda judgement: (judgement.item, judgement.rater)):
        ranked = [index for index, rank in enumerate(judgement.ranks) if rank]
        if ranked:
            row = prompts[judgement.item].group(ranked)
            row["ranks"] = [judgement.ranks[index] for index in ranked]
            yield row, judgement


def scored_files(ranked: Snapshot) -> list[DataFile]:
    """Return the files of all that a rank stage scored, whether or not it had anything to be compared with."""
    return [stored_jsonl(ranked, name) for name in (RANKINGS, UNPAIRED) if name in ranked.manifest.files]


def stored_jsonl(snapshot: Snapshot, name: str) -> DataFile:
    file = snapshot.manifest.files[name]
    return DataFile(str(snapshot.directory / name), "jsonl", file.size, sha256=file.sha256)


def rankings_file(
    source: Stored, store: Store, pinned_in: AnyPath | None = None, for_scoring: bool = False
) -> DataFile:
    """Return the rankings file of a rank stage, or write out the current human rankings of a sample stage.

    A run pins the human rankings that it first saw in a folder, so a restart or a resume trains on the same data.
    """
    snapshot = source.snapshot
    if source.product() == "rankings":
        return stored_jsonl(snapshot, RANKINGS)
    pinned = pinned_in / f"{snapshot.manifest.digest}.jsonl" if pinned_in else None
    if pinned and pinned.exists():
        content = pinned.read_bytes()
    else:
        content = to_jsonl([row for row, _ in human_rankings(snapshot, store)])
        if not content:
            raise Unranked(f"{UNRANKED} {source.name} yet. Run `baton label {source.name}`, and then the recipe again.")
        if pinned and not create(pinned, content):  # Another process has pinned them first.
            content = pinned.read_bytes()
    if for_scoring:
        content = _without_truncation_marks(content)
    digest = hashlib.sha256(content).hexdigest()
    path = store.root / "labels" / snapshot.manifest.digest / digest[:32] / RANKINGS
    if not path.exists():
        create(path, content)
    return DataFile(str(path), "jsonl", len(content), sha256=digest)


def _without_truncation_marks(rankings: bytes) -> bytes:
    """A reward model reads every score at the stop token, so the marks must not enter its fingerprint."""
    rows = [json.loads(line) for line in rankings.splitlines()]
    for row in rows:
        for response in row["responses"]:
            response[-1].pop("truncated", None)
    return to_jsonl(rows)
