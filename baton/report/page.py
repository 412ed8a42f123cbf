"""Renders the report. The template escapes all text, and its Content Security Policy blocks scripts and requests."""

import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from baton.formatting import format_duration
from baton.report import charts, sections
from baton.report.runs import RunView, find_run, view_of
from baton.report.samples import is_language_model, recipe_prompts, replies_of
from baton.report.sections import Table
from pipeline.core.errors import UsageError
from pipeline.data.rows import Message, Prompt
from pipeline.store import Store

_MAX_PROMPT_CHARACTERS = 600


def write_report(
    store: Store, names: Sequence[str], output: Path, prompts: Sequence[str], samples: int, log: Callable[[str], None]
) -> None:
    """Write the report on the named runs, or else on the latest run. The write is atomic."""
    if output.is_dir():
        raise UsageError(f"{output} is a folder. Name a file, such as {output / 'report.html'}.")
    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{output} exists, and is not an HTML file. Choose another name.")
    if file_parent := next((parent for parent in output.parents if parent.is_file()), None):
        raise UsageError(f"{file_parent} is a file, so nothing can be written inside it.")
    found = {name: find_run(store, name) for name in names or [""]}
    runs = [view_of(store, run, name or run.name) for name, run in found.items()]
    rows = [Prompt([Message(role="user", content=prompt)]) for prompt in prompts] or recipe_prompts(runs[0], samples)
    page = _render(runs, _replies_table(runs, rows, store, log))
    output.parent.mkdir(parents=True, exist_ok=True)
    temporary = output.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        temporary.write_text(page, encoding="utf-8", errors="replace")
        temporary.replace(output)
    finally:
        temporary.unlink(missing_ok=True)


def _replies_table(
    runs: Sequence[RunView], prompts: Sequence[Prompt], store: Store, log: Callable[[str], None]
) -> Table:
    models = [(heading, stage) for heading, stage in sections.columns(runs) if prompts and is_language_model(stage)]
    texts = [row.prompt[-1]["content"] for row in prompts]
    shortened = [
        text if len(text) <= _MAX_PROMPT_CHARACTERS else f"… {text[-_MAX_PROMPT_CHARACTERS:]}" for text in texts
    ]
    rows = zip(shortened, *(replies_of(stage, prompts, store, log) for _, stage in models), strict=True)
    return Table(["prompt", *(heading for heading, _ in models)], list(map(list, rows)) if models else [])


def _render(runs: Sequence[RunView], replies: Table) -> str:
    templates = Environment(
        loader=PackageLoader("baton.report", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return templates.get_template("page.html").render(
        runs=runs,
        timestamp=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        facts=sections.lineage_facts,
        format_duration=format_duration,
        settings=sections.differing_settings(runs),
        metrics=sections.metrics_table(runs),
        curves=list(sections.curves(runs)),
        frame=charts,
        replies=replies,
        data_stats=sections.data_stats_table(runs),
    )
