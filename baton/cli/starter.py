"""A first recipe, with the stages that some files can feed, sized for them and for this machine."""

import glob
import json
import math
import os
import shutil
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from baton.cli.preview import Inspection, guess_layout
from pipeline.config.shapes import Dimensions
from pipeline.config.sources import MAX_BAD_ROWS, Layout, Source
from pipeline.core.errors import UsageError
from pipeline.core.urls import is_remote
from pipeline.data.sources import list_files
from pipeline.models.architecture import Architecture

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CHARACTERS_IN_A_TOKEN = 3.5
_COMPRESSION = 3
_ROWS_LOOKED_AT = 20_000
# Pretraining is sized to take about so long, at about so many operations a second.
_CPU_SECONDS, _CORE_FLOPS = 20 * 60, 4e10
_GPU_SECONDS, _GPU_FLOPS = 2 * 3600, 1e14
_TOKENS_FOR_A_PARAMETER, _MAX_EPOCHS = 10, 4


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: int

    @classmethod
    def here(cls) -> "Machine":
        gpus = len(glob.glob("/dev/nvidia[0-9]*")) if shutil.which("nvidia-smi") else 0  # noqa: PTH207
        return cls(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, gpus)

    @property
    def budget(self) -> float:
        return self.gpus * _GPU_FLOPS * _GPU_SECONDS or self.cores * _CORE_FLOPS * _CPU_SECONDS


@dataclass(frozen=True)
class Found:
    source: str
    layout: Layout
    rows: int  # Up to the number looked at.
    tokens: float  # In all, roughly.
    longest: float  # Tokens in all but the longest twentieth of the rows.


def look_at(source: Source) -> list[Found]:
    """One finding for the source or, if it is a folder with several kinds of data, one for each file."""
    files = list_files(source)
    layouts = [guess_layout(file) for file in files[:200]]
    if len(set(layouts)) > 1:
        return [found for file in files for found in look_at(Source(source=file.location))]
    inspection = Inspection(layouts[0])
    rows = sum(1 for _ in islice(inspection.rows(files), _ROWS_LOOKED_AT))
    if not rows:
        raise UsageError(f"{source.source} has no row to use: {inspection.stats}")
    inspection.stats.check(MAX_BAD_ROWS)
    size = sum(inspection.lengths["characters"])
    if rows == _ROWS_LOOKED_AT:
        plain = sum(
            file.size * (1 if file.name.endswith((".txt", ".md", ".jsonl", ".json", ".csv")) else _COMPRESSION)
            for file in files
        )
        size = max(size, plain)
    longest = inspection.statistics()["characters"]["p95"]
    return [Found(source.source, layouts[0], rows, size / _CHARACTERS_IN_A_TOKEN, longest / _CHARACTERS_IN_A_TOKEN)]


def starting_recipe(name: str, found: list[Found], folder: Path, machine: Machine, start: str | None) -> str:
    text, chat, ranked, prompts = (
        [f for f in found if f.layout == each] for each in ("text", "chat", "ranked", "prompts")
    )
    if not (text or chat or ranked):
        raise UsageError("Prompts alone train nothing. Add ranked responses, from which PPO's reward model is made.")
    if text and start:
        raise UsageError("Text is for pretraining a new model. Leave out either the text or `--from`.")

    def data(sources: list[Found]) -> str:
        paths = [f.source if is_remote(f.source) else os.path.relpath(f.source, folder) for f in sources]
        return json.dumps(paths if len(paths) > 1 else paths[0], ensure_ascii=False)

    def rows(sources: list[Found]) -> int:
        return sum(each.rows for each in sources)

    def batch(sources: list[Found], most: int) -> int:
        return max(2, min(most, rows(sources) // 16))

    longest = max((each.longest for each in chat + ranked), default=0) + 16
    context = min(2048 if machine.gpus else 512, max(1024 if machine.gpus else 128, 2 ** math.ceil(math.log2(longest))))
    hardware = f"{machine.gpus} GPUs" if machine.gpus else f"{machine.cores} CPU cores"
    lines = [
        f"# Sized for {hardware}. `baton plan` shows what would run, and `baton run` runs it.",
        f"name: {json.dumps(name)}",
    ]
    lines += ["seed: 0", "", "stages:"]
    origin = (
        []
        if text
        else [f"    from: {json.dumps(start or DEFAULT_MODEL)}  # With no text to pretrain on, start from this."]
    )
    limit = [] if text else [f"    max_length: {context}  # Longer rows are cut short, and counted."]
    if text:
        lines += _pretraining(data(text), sum(each.tokens for each in text), context, machine)
    if chat:
        lines += ["  sft:  # Learn to answer, from the assistant's turns.", f"    data: {data(chat)}", *origin, *limit]
        lines += [f"    epochs: {3 if rows(chat) < 2000 else 1}", f"    batch_size: {batch(chat, 32)}"]
        origin = []
    if ranked:
        lines += ["  reward:  # Learn which reply is better. Check a sample with `baton data FILE`."]
        lines += [f"    data: {data(ranked)}", *origin, *limit, "    epochs: 1", f"    batch_size: {batch(ranked, 16)}"]
        lines += [
            "  ppo:  # Make the replies score higher.",
            f"    data: {data(prompts or ranked)}  # Only the prompts are read.",
        ]
        lines += [
            *origin,
            *limit,
            f"    steps: {200 if machine.gpus else 40}",
            f"    batch_size: {256 if machine.gpus else 32}",
        ]
        lines += [
            f"    max_new_tokens: {context // 4}",
            "    kl_target: 5  # Nats a reply. Lower stays closer to the start.",
        ]
    return "\n".join(lines) + "\n"


def _pretraining(data: str, tokens: float, context: int, machine: Machine) -> list[str]:
    vocab_size = int(min(32768 if machine.gpus else 4096, max(512, 2 ** round(math.log2(tokens**0.5 * 4)))))

    def parameters(layers: int) -> int:
        size = Dimensions.of(Architecture(layers=layers).hf_config(vocab_size))
        assert size
        return size.parameters

    def affordable(layers: int) -> float:
        return min(_MAX_EPOCHS * tokens, machine.budget / (6 * parameters(layers)))

    layers = max((n for n in range(2, 49) if affordable(n) >= _TOKENS_FOR_A_PARAMETER * parameters(n)), default=2)
    batch_size = max(2, (2**17 * machine.gpus or 2**12) // context)
    steps = max(20, int(affordable(layers) / (batch_size * context)))
    return [
        f"  tokenize:  # About {tokens:,.0f} tokens of text.",
        f"    data: {data}",
        f"    vocab_size: {vocab_size}",
        f"  pretrain:  # {parameters(layers):,} parameters. Raising `steps` later goes on from this run.",
        f"    model: {{layers: {layers}, context: {context}}}",
        f"    steps: {steps}",
        f"    batch_size: {batch_size}",
    ]
