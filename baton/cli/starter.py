"""The starter recipe of `baton init`: the stages that the given files can train, sized for the data and the machine."""

import json
import math
import os
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from baton.cli.preview import Inspection, guess_layout
from pipeline.config.shapes import Dimensions
from pipeline.config.sources import MAX_BAD_ROWS, Layout, Source
from pipeline.core.errors import UsageError
from pipeline.core.hardware import local_gpus
from pipeline.data.sources import list_files
from pipeline.io.files import DataFile
from pipeline.io.urls import is_remote
from pipeline.models.architecture import Architecture

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CHARACTERS_PER_TOKEN = 3.5
_COMPRESSION_RATIO = 3  # Assumed for files that are not plain text.
_MAX_ROWS_READ = 20_000
# Pretraining's time budget, and the assumed FLOP/s of one CPU core or GPU.
_CPU_SECONDS = 20 * 60
_CORE_FLOPS = 4e10
_GPU_SECONDS = 2 * 3600
_GPU_FLOPS = 1e14
_TOKENS_PER_PARAMETER = 10
_MAX_EPOCHS = 4


@dataclass(frozen=True)
class Machine:
    """The CPU cores and GPUs that a recipe is sized for."""

    cores: int
    gpus: int

    @classmethod
    def here(cls) -> "Machine":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return cls(cores or 1, len(local_gpus()))

    @property
    def flops_budget(self) -> float:
        """The compute budget for pretraining, in FLOPs."""
        if self.gpus:
            return self.gpus * _GPU_FLOPS * _GPU_SECONDS
        return self.cores * _CORE_FLOPS * _CPU_SECONDS


@dataclass(frozen=True)
class SourceSummary:
    """A data source's layout and approximate size."""

    source: str
    layout: Layout
    rows: int  # At most _MAX_ROWS_READ.
    tokens: float  # An estimate of the total.
    p95_tokens: float  # The 95th percentile of row length.
    split_points: tuple[float, ...] = ()  # Of the rows that were read. Those below `held_out` are held out.


def summarise_source(source: Source) -> list[SourceSummary]:
    """Return one summary of the source or, if its files have different layouts, one per file."""
    files = list_files(source)
    layouts = [guess_layout(file) for file in files[:200]]
    if len(set(layouts)) > 1:
        return [summary for file in files for summary in summarise_source(Source(source=file.location))]
    inspection = Inspection(layouts[0])
    points = tuple(getattr(row, "split_point", 1.0) for row, _ in islice(inspection.rows(files), _MAX_ROWS_READ))
    rows = len(points)
    if not rows:
        raise UsageError(f"{source.source} has no row to use: {inspection.stats}")
    inspection.stats.check(MAX_BAD_ROWS)
    characters = sum(inspection.lengths["characters"])
    if rows == _MAX_ROWS_READ:
        characters = max(characters, sum(map(_uncompressed_bytes, files)))
    p95 = inspection.statistics()["characters"]["p95"]
    tokens = characters / _CHARACTERS_PER_TOKEN
    p95_tokens = p95 / _CHARACTERS_PER_TOKEN
    return [SourceSummary(source.source, layouts[0], rows, tokens, p95_tokens, points)]


def _uncompressed_bytes(file: DataFile) -> int:
    is_plain_text = file.name.endswith((".txt", ".md", ".jsonl", ".json", ".csv"))
    return file.size if is_plain_text else file.size * _COMPRESSION_RATIO


def starting_recipe(
    name: str, summaries: list[SourceSummary], folder: Path, machine: Machine, start: str | None
) -> str:
    """Return the recipe as YAML text, with local paths relative to `folder`."""

    def with_layout(layout: Layout) -> list[SourceSummary]:
        return [summary for summary in summaries if summary.layout == layout]

    text = with_layout("text")
    chat = with_layout("chat")
    ranked = with_layout("ranked")
    prompts = with_layout("prompts")
    if not (text or chat or ranked):
        raise UsageError("Prompts alone cannot train a model. Add ranked responses to train PPO's reward model.")
    if text and start:
        raise UsageError("Text is for pretraining a new model. Leave out either the text or `--from`.")

    context = _context_length(chat + ranked, machine)
    hardware = f"{machine.gpus} GPUs" if machine.gpus else f"{machine.cores} CPU cores"
    lines = [
        f"# Sized for {hardware}. `baton plan` shows what would run, and `baton run` runs it.",
        f"name: {json.dumps(name)}",
        "seed: 0",
        "",
        "stages:",
    ]
    from_lines = []
    max_length_lines = []
    if text:
        lines += _pretraining_lines(_data(text, folder), sum(summary.tokens for summary in text), context, machine)
    else:
        from_lines = [
            f"    from: {json.dumps(start or DEFAULT_MODEL)}  # With no text to pretrain on, start from this."
        ]
        max_length_lines = [f"    max_length: {context}  # Longer rows are truncated, and counted."]
    if chat:
        lines += [
            "  sft:  # Fine-tune on the assistant's turns.",
            f"    data: {_data(chat, folder)}",
            *from_lines,
            *max_length_lines,
            f"    epochs: {3 if _rows(chat) < 2000 else 1}",
            f"    batch_size: {_batch_size(chat, maximum=32)}",
            *_held_out_lines(chat),
        ]
        from_lines = []  # The later stages start from `sft`.
    if ranked:
        lines += [
            "  reward:  # Train a reward model. Preview the data with `baton data FILE`.",
            f"    data: {_data(ranked, folder)}",
            *from_lines,
            *max_length_lines,
            "    epochs: 1",
            f"    batch_size: {_batch_size(ranked, maximum=16)}",
            *_held_out_lines(ranked),
            "  ppo:  # Optimize the policy against the reward model.",
            f"    data: {_data(prompts or ranked, folder)}  # Only the prompts are read.",
            *from_lines,
            *max_length_lines,
            f"    steps: {200 if machine.gpus else 40}",
            f"    batch_size: {256 if machine.gpus else 32}",
            f"    max_new_tokens: {context // 4}",
            "    kl_target: 6  # In nats per completion. Lower stays closer to the reference model.",
        ]
    return "\n".join(lines) + "\n"


def _data(summaries: list[SourceSummary], folder: Path) -> str:
    """The value of a `data` key, as JSON, which is also YAML."""
    sources = [summary.source for summary in summaries]
    paths = [source if is_remote(source) else os.path.relpath(source, folder) for source in sources]
    return json.dumps(paths if len(paths) > 1 else paths[0], ensure_ascii=False)


def _rows(summaries: list[SourceSummary]) -> int:
    return sum(summary.rows for summary in summaries)


def _batch_size(summaries: list[SourceSummary], maximum: int) -> int:
    """A batch size that gives an epoch at least 16 steps, where there are the rows for it."""
    return max(2, min(maximum, _rows(summaries) // 16))


def _context_length(summaries: list[SourceSummary], machine: Machine) -> int:
    """The power of two that fits 95% of the rows with their chat template, within limits for the hardware."""
    shortest, longest = (1024, 2048) if machine.gpus else (128, 512)
    row_tokens = max((summary.p95_tokens for summary in summaries), default=0) + 16
    return min(longest, max(shortest, 2 ** math.ceil(math.log2(row_tokens))))


def _held_out_lines(summaries: list[SourceSummary]) -> list[str]:
    """Choose the smallest fraction that holds out some rows, but at most half. With few prompts there may be none."""
    points = [point for summary in summaries for point in summary.split_points]
    fractions = (0.05, 0.1, 0.2) if len(points) < _MAX_ROWS_READ else (0.01, 0.05, 0.1, 0.2)
    for fraction in fractions:
        if 0 < sum(point < fraction for point in points) <= len(points) / 2:
            return [f"    held_out: {fraction}  # Not trained on. If `held_out_loss` rises, the model is overfitting."]
    return []


def _pretraining_lines(data: str, tokens: float, context: int, machine: Machine) -> list[str]:
    """Return the YAML lines of the tokenize and pretrain stages, for the deepest model that the budget can train."""
    max_vocab_size = 32768 if machine.gpus else 4096
    vocab_size = int(min(max_vocab_size, max(512, 2 ** round(math.log2(tokens**0.5 * 4)))))

    def parameters(layers: int) -> int:
        dimensions = Dimensions.of(Architecture(layers=layers).hf_config(vocab_size))
        assert dimensions
        return dimensions.parameters

    def affordable_tokens(layers: int) -> float:
        return min(_MAX_EPOCHS * tokens, machine.flops_budget / (6 * parameters(layers)))  # FLOPs = 6 * N * D.

    depths = [depth for depth in range(2, 49) if affordable_tokens(depth) >= _TOKENS_PER_PARAMETER * parameters(depth)]
    layers = max(depths, default=2)
    batch_tokens = 2**17 * machine.gpus if machine.gpus else 2**12
    batch_size = max(2, batch_tokens // context)
    steps = max(20, int(affordable_tokens(layers) / (batch_size * context)))
    return [
        f"  tokenize:  # About {tokens:,.0f} tokens of text.",
        f"    data: {data}",
        f"    vocab_size: {vocab_size}",
        f"  pretrain:  # {parameters(layers):,} parameters. Raising `steps` later continues this run.",
        f"    model: {{layers: {layers}, context: {context}}}",
        f"    steps: {steps}",
        f"    batch_size: {batch_size}",
    ]
