"""Commands that compare several runs: `baton sweep` and `baton forecast`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from baton.cli.console import echo, log, out, print_json, table, write
from baton.cli.options import JsonOption, StoreOption, finite
from baton.cli.run import Address, Overrides, RecipeArgument, Until
from baton.formatting import format_count, format_number
from pipeline.core.errors import BatonError
from pipeline.store import Store

if TYPE_CHECKING:
    from jobs.experiments.sweep import Leaderboard, Sweep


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
    opened, points = Store.at(store), grid(list(map(parse_axis, vary)))
    submitted = bool(address and "://" in address)
    planned = Sweep.plan(loader(recipe, overrides or [], opened, log), points, by, until, opened, submitted)
    ranking = _submit(planned, opened, address) if address and "://" in address else run_sweep(planned, opened, address)
    if output:
        write_report(opened, [], output, [], 0, log, ranking)
    finish_sweep(ranking, as_json)


def run_sweep(planned: "Sweep", store: Store, address: str | None, job: str | None = None) -> "Leaderboard":
    from baton.cli.progress import sweep_display

    return planned.run(store, sweep_display(), address, job)


def finish_sweep(ranking: "Leaderboard", as_json: bool) -> None:
    from baton.report.sections import sweep_table

    if as_json:
        print_json(ranking.as_json())
    else:
        ranked = sweep_table(ranking)
        out.print(table(ranked.headers, ranked.rows))
        echo("")
    for point in ranking.points:
        if point.status.error:
            log(f"{point.tag}: {point.status.error}", "red")
    (log if as_json else echo)(ranking.conclusion())
    raise Exit(0 if ranking.ranked else 1)


def _submit(planned: "Sweep", store: Store, address: str) -> "Leaderboard":
    from jobs.experiments.sweep import Leaderboard
    from jobs.submit.client import JobClient
    from jobs.submit.submission import Submission, portable, submit_and_wait
    from pipeline.store.runs import SweepPoint
    from pipeline.store.store import check_store

    (cluster := JobClient(address)).check()
    check_store(store.root)
    uploads: dict[Any, Any] = {}
    points = [
        (
            point.tag,
            SweepPoint(sweep="", by=planned.by, settings=dict(point.settings)),
            portable(point.plan, store, log, uploads),
        )
        for point in planned.points
    ]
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
        print_json(result)
    else:
        _print_forecast(result)


def _print_forecast(result: dict[str, Any]) -> None:
    def size(each: dict[str, Any]) -> list[str]:
        return [format_count(each["parameters"]), format_count(each["tokens"])]

    run, best = result["run"], result["best_for_budget"]
    rows = [[pilot["artifact"], *size(pilot), format_number(pilot["loss"], 4), ""] for pilot in result["pilots"]]
    for name, each in (("the run", run), (f"the best for {best['flops']:.2g} FLOPs", best)):
        loss = f"{each['loss']:.4g} ({each['low']:.4g} to {each['high']:.4g})"
        rows.append([name, *size(each), loss, f"{each['extrapolation']:.3g} times the largest pilot's compute"])
    out.print(table(("", "parameters", "tokens", "held-out loss (95% interval)", "extrapolated to"), rows))
    low, high = (format_count(best[f"parameters_{end}"]) for end in ("low", "high"))
    echo(f"\nThe best size is between {low} and {high}. The intervals assume that the law holds so far.")
    for warning in result["warnings"]:
        echo(f"Warning: {warning}", "yellow")
