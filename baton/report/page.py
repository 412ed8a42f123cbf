"""Renders the report. The template escapes all text, and its Content Security Policy blocks scripts and requests."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from baton.formatting import format_duration
from baton.report import charts, sections
from baton.report.curves import curves
from baton.report.runs import RunView, find_run, view_of
from baton.report.samples import MAX_TOKENS, completions_of, models_of, recipe_prompts
from baton.report.sections import Table
from baton.report.summary import summary
from baton.states import next_step
from jobs.experiments.leaderboard import Leaderboard
from pipeline.core.errors import UsageError
from pipeline.data.rows import Message, Prompt
from pipeline.io.outputs import check_writable
from pipeline.io.paths import replace
from pipeline.store import Store


def check_output(output: Path) -> None:
    check_writable(output)
    if output.is_dir():
        raise UsageError(f"{output} is a folder. Name a file, such as {output / 'report.html'}.")
    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{output} exists, and is not an HTML file. Choose another name.")


def write_report(
    store: Store,
    names: Sequence[str],
    output: Path,
    prompts: Sequence[str],
    samples: int,
    log: Callable[[str], None],
    sweep: Leaderboard | None = None,
) -> None:
    """Write the report on a sweep, on the named runs, or else on the latest run or sweep. The write is atomic."""
    check_output(output)
    runs_by_label = {}
    if not sweep:
        runs_by_label = {name: find_run(store, name) for name in names or [""]}
        # A bare recipe name, or none, means the whole sweep if the latest run is part of one.
        if len(runs_by_label) == 1 and not re.search("[:/]", "".join(names)):
            [latest] = runs_by_label.values()
            sweep = Leaderboard.around(latest, store)
    if sweep:
        runs_by_label = {point.tag: point.run for point in sweep.points}
    runs = [view_of(store, run, label or run.name) for label, run in runs_by_label.items()]
    if prompts:
        rows = [Prompt([Message(role="user", content=prompt)]) for prompt in prompts]
    else:
        rows = recipe_prompts(runs[0], samples)
    page = _render(runs, _completions_table(_featured(runs, sweep), rows, store, log), sweep)
    replace(output, page.encode(errors="replace"))


def _featured(runs: Sequence[RunView], sweep: Leaderboard | None) -> Sequence[RunView]:
    """The runs whose summaries and completions are shown. Of a sweep, that is only the best, which comes first."""
    return runs[:1] if sweep else runs


def _completions_table(
    runs: Sequence[RunView], prompts: Sequence[Prompt], store: Store, log: Callable[[str], None]
) -> Table:
    models = list(models_of(runs, store)) if prompts else []
    if not models:
        return Table([], [])
    columns = [[sections.shortened(row.prompt[-1]["content"]) for row in prompts]]
    columns += [completions_of(model, digest, prompts, store, log) for _, model, digest in models]
    headers = ["prompt", *(heading for heading, _, _ in models)]
    return Table(headers, [list(row) for row in zip(*columns, strict=True)])


def _render(runs: Sequence[RunView], completions: Table, sweep: Leaderboard | None) -> str:
    templates = Environment(
        loader=PackageLoader("baton.report", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return templates.get_template("page.html").render(
        runs=runs,
        timestamp=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        next_step=next_step,
        state_counts=Counter(run.state for run in runs),
        facts=sections.lineage_facts,
        format_duration=format_duration,
        sweep=sweep,
        ranking=sections.sweep_table(sweep) if sweep else None,
        summary=summary(_featured(runs, sweep)),
        rollouts=sections.rollouts_table(_featured(runs, sweep)),
        settings=sections.differing_settings(runs),
        metrics=sections.metrics_table(runs),
        curves=list(curves(runs)),
        frame=charts,
        completions=completions,
        max_tokens=MAX_TOKENS,
        data_stats=sections.data_stats_table(runs),
    )
