"""Commands that compare several runs: `baton sweep` and `baton forecast`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from baton.cli.console import echo, log, out, print_json, table, write
from baton.cli.options import JsonOption, StoreOption, finite
from baton.cli.run import Address, Overrides, RecipeArgument, Until
from baton.formatting import format_count, format_number
from pipeline.core.errors import BatonError
from pipeline.io.urls import is_remote
from pipeline.store import Store

if TYPE_CHECKING:
    from jobs.experiments.forecast import Forecast
    from jobs.experiments.leaderboard import Leaderboard
    from jobs.experiments.sweep import Sweep


def sweep(
    recipe: RecipeArgument,
    vary: Annotated[list[str], Option(metavar="KEY=A,B,...", help="A key's values. Several make a grid.")],
    by: Annotated[str, Option(metavar="STAGE.METRIC", help="What to rank by. `min` or `max` may come first.")],
    overrides: Overrides = None,
    until: Until = None,
    address: Annotated[
        str | None, Option(help="A dashboard URL, to submit it as a job, or a head's HOST:PORT. Default: this machine.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Also write its HTML page here.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a recipe at each point of a grid, and rank the points. They share stages, and running it again resumes it.

    Example: baton sweep recipe.yaml --vary stages.sft.lr=1e-4,3e-4,1e-3 --by sft.chat.loss --until sft
    """
    from baton.report.page import check_output, write_report
    from jobs.experiments.sweep import Sweep, grid, parse_axis
    from jobs.plan.recipes import loader

    if output:
        check_output(output)
    opened = Store.at(store)
    points = grid([parse_axis(option) for option in vary])
    submitted = is_remote(address or "")
    planned = Sweep.plan(loader(recipe, overrides or [], opened, log), points, by, until, opened, submitted)
    if address and submitted:
        leaderboard = _submit(planned, opened, address)
    else:
        leaderboard = run_sweep(planned, opened, address)
    if output:
        write_report(opened, [], output, [], 0, log, leaderboard)
    finish_sweep(leaderboard, as_json)


def run_sweep(planned: "Sweep", store: Store, address: str | None, job: str | None = None) -> "Leaderboard":
    from baton.cli.progress import sweep_display

    return planned.run(store, sweep_display(), address, job)


def finish_sweep(leaderboard: "Leaderboard", as_json: bool) -> None:
    from baton.report.sections import sweep_table

    if as_json:
        print_json(leaderboard.as_json())
    else:
        ranked = sweep_table(leaderboard)
        out.print(table(ranked.headers, ranked.rows))
        echo("")
    for point in leaderboard.points:
        if point.status.error:
            log(f"{point.tag}: {point.status.error}", "red")
    say = log if as_json else echo
    say(leaderboard.conclusion())
    raise Exit(0 if leaderboard.ranked else 1)


def _submit(planned: "Sweep", store: Store, address: str) -> "Leaderboard":
    from jobs.experiments.leaderboard import Leaderboard
    from jobs.submit.client import JobClient
    from jobs.submit.portable import Uploader
    from jobs.submit.submission import Submission, submit_and_wait
    from pipeline.store.runs import SweepPoint
    from pipeline.store.store import check_store

    cluster = JobClient(address)
    cluster.check()
    check_store(store.root)
    uploader = Uploader(store, log)
    points = []
    for point in planned.points:
        membership = SweepPoint(sweep="", by=planned.by, settings=dict(point.settings))
        points.append((point.tag, membership, uploader.portable(point.plan)))
    submission = Submission(recipe=points[0][2], until=planned.until, sweep=points)
    info = submit_and_wait(submission, cluster, store, 0, log, lambda text: write(text, to_stderr=True))
    runs = [run for run in reversed(store.runs(planned.points[0].plan.recipe.name)) if run.header().job == info.job]
    if not runs or info.state == "stopped":
        raise BatonError(info.message or f"The job has {info.state}. The same command resumes it.")
    return Leaderboard.of(runs, store)


def forecast(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    ratio: Annotated[
        float, Option(min=1, callback=finite, help="The real run's compute, as a multiple of the largest pilot's.")
    ] = 16,
    budget: Annotated[
        float | None, Option(min=1, callback=finite, help="FLOPs to find the best size for. Default: the run's own.")
    ] = None,
    address: Address = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Forecast pretraining's held-out loss from nine small pilot runs, which cost about 3 / RATIO of it.

    Example: baton forecast recipe.yaml --ratio 64 --budget 1e20
    """
    from baton.cli.progress import sweep_display
    from jobs.experiments.forecast import forecast
    from jobs.plan.recipes import loader

    opened = Store.at(store)
    result = forecast(loader(recipe, overrides or [], opened, log), ratio, budget, opened, sweep_display(), address)
    if as_json:
        print_json(asdict(result))
    else:
        _print_forecast(result)


def _print_forecast(result: "Forecast") -> None:
    rows = []
    for pilot in result.pilots:
        loss = format_number(pilot.loss, 4)
        rows.append([pilot.artifact or "", format_count(pilot.parameters), format_count(pilot.tokens), loss, ""])
    best = result.best_for_budget
    for name, run in (("the run", result.run), (f"the best for {best.flops:.2g} FLOPs", best)):
        loss = f"{run.loss:.4g} ({run.low:.4g} to {run.high:.4g})"
        extrapolation = f"{run.extrapolation:.3g} times the largest pilot's compute"
        rows.append([name, format_count(run.parameters), format_count(run.tokens), loss, extrapolation])
    out.print(table(("", "parameters", "tokens", "held-out loss (95% interval)", "extrapolated to"), rows))
    sizes = f"{format_count(best.parameters_low)} and {format_count(best.parameters_high)}"
    echo(f"\nThe best size is between {sizes}. The intervals assume that the law holds so far.")
    for warning in result.warnings:
        echo(f"Warning: {warning}", "yellow")
