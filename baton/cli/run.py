"""Commands that run recipes, or say what they would do and are doing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from baton.cli.console import print_json, say, tell
from baton.cli.options import JsonOption, StoreOption
from baton.cli.tables import print_status
from pipeline.core.errors import BatonError
from pipeline.store import Store
from pipeline.store.names import check_tag

if TYPE_CHECKING:
    from jobs.plan import Plan


RecipeArgument = Annotated[str, Argument(help="A recipe file, or a built-in name such as `demo`.")]
Overrides = Annotated[list[str] | None, Argument(help="KEY=VALUE, such as stages.pretrain.steps=100.")]
Until = Annotated[str | None, Option(metavar="STAGE", help="Stop after this stage.")]
Tag = Annotated[str | None, Option(help="Also name the artifacts NAME/STAGE:TAG.")]
Refresh = Annotated[bool, Option("--refresh", help="Take the Hub's newest revisions, not the pinned ones.")]
Address = Annotated[str | None, Option(metavar="RAY", help="HOST:PORT of a Ray head. By default Ray is embedded.")]


def run(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    until: Until = None,
    tag: Tag = None,
    address: Address = None,
    refresh: Refresh = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run what is missing of a recipe. Running it again resumes.

    Example: baton run recipe.yaml stages.ppo.kl_target=4 --tag gentle
    """
    from jobs.recipes import plan_recipe

    if tag is not None:
        check_tag(tag)
    opened = Store.at(store)
    with errors_as_json(as_json):
        planned = plan_recipe(recipe, overrides or [], until, opened, say, refresh)
    run_planned(planned, opened, until, tag, address, as_json)


def resume(
    name: Annotated[str, Argument(help="The recipe's name.")],
    overrides: Overrides = None,
    until: Until = None,
    address: Address = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a recipe again as it last ran, with no need for its file.

    Example: baton resume reviews resources.workers=4
    """
    from jobs.recipes import plan_again

    opened = Store.at(store)
    with errors_as_json(as_json):
        last = opened.latest_run(name)
        header = last.header()
        until = until or (header.until if last.heartbeat().state != "succeeded" else None)
        planned = plan_again(last, overrides or [], until, opened)
    # A tag names one choice of settings, so other settings do not inherit it.
    same = all(re.match(r"(stages\.[^=]+\.)?resources[.=]", override) for override in overrides or [])
    run_planned(planned, opened, until, header.tag if same else None, address, as_json)


@contextmanager
def errors_as_json(as_json: bool) -> Iterator[None]:
    try:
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
) -> None:
    from baton.cli.progress import following
    from jobs.supervisor import run_plan

    with following() as watch:
        outcome = run_plan(planned, store, watch, until=until, tag=tag, address=address, submission=job)
    if as_json:
        print_json(outcome.status.model_dump(mode="json"))
    else:
        print_status(outcome.status, store)
    if outcome.status.error:
        say(outcome.status.error, "red")
    if outcome.exit_status == 1:
        say(f"The logs are in {outcome.status.logs}")
    raise Exit(outcome.exit_status)


def plan(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    until: Until = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say what would run and why, with estimates of memory and time. Trains nothing.

    Example: baton plan recipe.yaml stages.sft.epochs=3
    """
    from baton.cli.tables import plan_as_json, print_plan
    from jobs.recipes import plan_recipe

    planned = plan_recipe(recipe, overrides or [], until, Store.at(store), say, lenient=True)
    if as_json:
        print_json(plan_as_json(planned))
    else:
        print_plan(planned)


def status(
    name: Annotated[str | None, Argument(help="The recipe's name. By default the last that ran.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the latest run of a recipe, while it runs too.

    Example: baton status demo
    """
    opened = Store.at(store)
    latest = opened.latest_run(name).status()
    if as_json:
        print_json(latest.model_dump(mode="json"))
        return
    print_status(latest, opened)
    for stage, each in latest.stages.items():
        if each.state == "running" and each.notices:
            tell(f"{stage}: {each.notices[-1]}")
    if latest.error:
        tell(latest.error)
