"""Commands that run, resume and plan recipes, and show a run's status."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from baton.cli.console import echo, log, print_json
from baton.cli.options import JsonOption, StoreOption
from baton.cli.tables import plan_as_json, print_plan, print_status
from baton.states import next_step
from pipeline.core.errors import BatonError, GateFailed, explain_os_errors
from pipeline.store import Store
from pipeline.store.names import check_tag
from pipeline.store.runs import SweepPoint

if TYPE_CHECKING:
    from jobs.plan.plan import Plan


RecipeArgument = Annotated[str, Argument(help="A recipe file, or a built-in name such as `demo`.")]
Overrides = Annotated[list[str] | None, Argument(help="KEY=VALUE overrides, such as stages.pretrain.steps=100.")]
Until = Annotated[str | None, Option(metavar="STAGE", help="Stop after this stage.")]
Tag = Annotated[str | None, Option(help="Also name the artifacts NAME/STAGE:TAG.")]
Refresh = Annotated[bool, Option("--refresh", help="Use the latest Hub revisions instead of the pinned ones.")]
Upgrade = Annotated[bool, Option("--upgrade", help="Retrain the stages that an older version of Baton trained.")]
Profile = Annotated[bool, Option("--profile", help="Write a profiler trace of a few steps of each training stage.")]
Address = Annotated[str | None, Option(metavar="RAY", help="HOST:PORT of a Ray head node. Default: start Ray locally.")]


def run(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    until: Until = None,
    tag: Tag = None,
    address: Address = None,
    refresh: Refresh = False,
    upgrade: Upgrade = False,
    profile: Profile = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a recipe, skipping cached stages. Running it again resumes it.

    Example: baton run recipe.yaml stages.ppo.kl_target=4 --tag gentle
    """
    from jobs.plan.recipes import plan_recipe

    if tag is not None:
        check_tag(tag)
    opened = Store.at(store)
    with errors_as_json(as_json):
        planned = plan_recipe(recipe, overrides or [], until, opened, log, refresh, upgrade=upgrade)
    run_planned(planned, opened, until, tag, address, as_json, profile=profile)


def resume(
    name: Annotated[str, Argument(help="The recipe's name.")],
    overrides: Overrides = None,
    until: Until = None,
    address: Address = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Resume a recipe with the settings of its last run. The recipe file is not needed.

    Example: baton resume reviews resources.workers=4
    """
    from jobs.plan.recipes import plan_rerun

    opened = Store.at(store)
    with errors_as_json(as_json):
        last_run = opened.latest_run(name)
        header = last_run.header()
        if not until and last_run.heartbeat().state != "succeeded":
            until = header.until
        planned = plan_rerun(last_run, overrides or [], until, opened)
    # A tag names one set of settings, so it is kept only if the overrides change nothing but resources.
    same_settings = all(re.match(r"(stages\.[^=]+\.)?resources[.=]", override) for override in overrides or [])
    tag = header.tag if same_settings else None
    sweep = header.sweep if same_settings else None
    run_planned(planned, opened, until, tag, address, as_json, sweep=sweep)


@contextmanager
def errors_as_json(as_json: bool) -> Iterator[None]:
    """With `--json`, print a BatonError as a failed status before re-raising it."""
    try:
        with explain_os_errors():
            yield
    except BatonError as error:
        if as_json:
            print_json({"state": "failed", "error": str(error), "stages": {}})
        raise


def run_planned(
    planned: "Plan",
    store: Store,
    until: str | None,
    tag: str | None,
    address: str | None,
    as_json: bool,
    job: str | None = None,
    profile: bool = False,
    sweep: SweepPoint | None = None,
) -> None:
    """Run a plan with live progress, print its final status, and exit with its exit status."""
    from baton.cli.progress import progress_display
    from jobs.run.supervisor import run_plan

    with errors_as_json(as_json), progress_display() as watcher:
        outcome = run_plan(
            planned, store, watcher, until=until, tag=tag, address=address, submission=job, profile=profile, sweep=sweep
        )
    if as_json:
        print_json(outcome.status.model_dump(mode="json"))
    else:
        print_status(outcome.status, store)
    if outcome.status.error:
        log(outcome.status.error, None if outcome.status.waiting else "red")
    advice = next_step(outcome.status)
    if advice and outcome.exit_status in (1, GateFailed.exit_status):
        log(advice)
    raise Exit(outcome.exit_status)


def plan(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    until: Until = None,
    upgrade: Upgrade = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show which stages would run and why. Estimates memory and time, and trains nothing.

    Example: baton plan recipe.yaml stages.sft.epochs=3
    """
    from jobs.plan.recipes import plan_recipe

    planned = plan_recipe(recipe, overrides or [], until, Store.at(store), log, lenient=True, upgrade=upgrade)
    if as_json:
        print_json(plan_as_json(planned))
    else:
        print_plan(planned)


def status(
    name: Annotated[str | None, Argument(help="The recipe's name. Default: the most recently run.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a recipe's latest run, finished or in progress.

    Example: baton status demo
    """
    opened = Store.at(store)
    latest = opened.latest_run(name).status()
    if as_json:
        print_json(latest.model_dump(mode="json"))
        return
    print_status(latest, opened)
    for stage_name, stage in latest.stages.items():
        if stage.state == "running" and stage.notices:
            echo(f"{stage_name}: {stage.notices[-1]}")
    if latest.error:
        echo(latest.error)
    advice = next_step(latest)
    if advice:
        echo(advice)
