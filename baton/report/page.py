"""Putting the report together. The template escapes all text, and the page's policy lets no script run or file load."""

import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from baton.formatting import duration
from baton.report import charts, sections
from baton.report.runs import RunView, find_run, view_of
from baton.report.samples import recipes_prompts, replies_of, speaks
from baton.report.sections import Table
from pipeline.core.errors import UsageError
from pipeline.data.rows import Message
from pipeline.store import Store

_PROMPT_CHARACTERS = 600


def write_report(
    store: Store, names: Sequence[str], output: Path, prompts: Sequence[str], samples: int, say: Callable[[str], None]
) -> None:
    """The file appears whole or not at all."""
    if output.is_dir():
        raise UsageError(f"{output} is a folder. Name a file, such as {output / 'report.html'}.")
    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{output} exists, and is no web page. Choose another name.")
    if blocking := next((each for each in output.parents if each.is_file()), None):
        raise UsageError(f"{blocking} is a file, so nothing can be written inside it.")
    found = {name: find_run(store, name) for name in names or [""]}
    runs = [view_of(store, run, name or run.name) for name, run in found.items()]
    asked = [[Message(role="user", content=each)] for each in prompts] or recipes_prompts(runs[0], samples)
    page = _render(runs, _replies(runs, asked, store, say))
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = output.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_text(page, encoding="utf-8", errors="replace")
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)


def _replies(
    runs: Sequence[RunView], prompts: Sequence[list[Message]], store: Store, say: Callable[[str], None]
) -> Table:
    speaking = [(heading, stage) for heading, stage in sections.columns(runs) if prompts and speaks(stage)]
    texts = [prompt[-1]["content"] for prompt in prompts]
    shown = [text if len(text) <= _PROMPT_CHARACTERS else f"… {text[-_PROMPT_CHARACTERS:]}" for text in texts]
    rows = zip(shown, *(replies_of(stage, prompts, store, say) for _, stage in speaking), strict=True)
    return Table(["prompt", *(heading for heading, _ in speaking)], list(map(list, rows)) if speaking else [])


def _render(runs: Sequence[RunView], replies: Table) -> str:
    templates = Environment(
        loader=PackageLoader("baton.report", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return templates.get_template("page.html").render(
        runs=runs,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        facts=sections.lineage_facts,
        duration=duration,
        settings=sections.differing_settings(runs),
        metrics=sections.metrics_table(runs),
        curves=list(sections.curves(runs)),
        frame=charts,
        replies=replies,
        accounts=sections.accounts(runs),
    )
