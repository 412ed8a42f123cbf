"""Commands that use a Ray cluster's job server, and the hidden command that its jobs run."""

import time
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from baton.cli.console import echo, log, out, print_json, table, write
from baton.cli.options import JsonOption, StoreOption
from baton.cli.run import Overrides, RecipeArgument, Refresh, Tag, Until, Upgrade, errors_as_json, run_planned
from baton.cli.sweep import finish_sweep, run_sweep
from pipeline.store import Store
from pipeline.store.names import check_tag

if TYPE_CHECKING:
    from jobs.submit.client import JobInfo


Address = Annotated[
    str | None, Option(metavar="URL", help="The Ray dashboard's URL. Default: $RAY_ADDRESS or http://127.0.0.1:8265.")
]
JobArgument = Annotated[str, Argument(help="The job id that `baton submit` printed.")]

relay_log = partial(write, to_stderr=True)

jobs = Typer(help="List, follow and stop the jobs on a cluster.", no_args_is_help=True, rich_markup_mode=None)


def submit(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    address: Address = None,
    wait: Annotated[bool, Option("--wait", help="Follow the job, and exit with its status.")] = False,
    retries: Annotated[
        int,
        Option(min=0, help="Resubmit up to this many times if the job fails or its cluster is lost. Implies --wait."),
    ] = 0,
    until: Until = None,
    tag: Tag = None,
    refresh: Refresh = False,
    upgrade: Upgrade = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a recipe as a job on a Ray cluster. The job outlives this command, and submitting it again resumes it.

    Example: baton submit recipe.yaml --address http://head:8265 --store s3://bucket/baton --wait
    """
    from jobs.plan.recipes import plan_recipe
    from jobs.submit.client import JobClient
    from jobs.submit.portable import portable
    from jobs.submit.submission import Submission, submit_and_wait, submit_job
    from pipeline.store.store import check_store

    with errors_as_json(as_json):
        if tag is not None:
            check_tag(tag)
        opened = Store.at(store)
        cluster = JobClient(address)
        planned = plan_recipe(recipe, overrides or [], until, opened, log, refresh, upgrade=upgrade, submitted=True)
        cluster.check()
        check_store(opened.root)
        submission = Submission(recipe=portable(planned, opened, log), until=until, tag=tag, upgrade=upgrade)
        if not wait and not retries:
            job = submit_job(submission, cluster, opened)
            if as_json:
                print_json({"job": job, "address": cluster.address})
            else:
                echo(job)
            return
        finished_job = submit_and_wait(submission, cluster, opened, retries, log, relay_log)
    _exit_with_job_status(finished_job, planned.recipe.name, opened, as_json)


def _exit_with_job_status(job: "JobInfo", name: str, store: Store, as_json: bool) -> None:
    """Exit with a finished job's status. The status is printed only as JSON, since the job's log has the table."""
    if as_json:
        run = next((run for run in store.runs(name) if run.header().job == job.job), None)
        status = run.status().model_dump(mode="json") if run else {"error": job.message, "stages": {}}
        print_json(status | {"state": job.state, "job": job.job})
    if job.message:
        log(job.message, "red")
    raise Exit(job.exit_status if job.exit_status in (0, 2, 3, 130, 143) else 1)


@jobs.command("list")
def list_jobs(address: Address = None, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List the jobs that Baton has submitted to a cluster.

    Example: baton jobs list --address http://head:8265
    """
    from jobs.submit.client import JobClient

    infos = JobClient(address).jobs()
    if store:
        infos = [info for info in infos if info.store == str(Store.at(store).root)]
    if as_json:
        print_json(list(map(asdict, infos)))
    else:
        started = [f"{datetime.fromtimestamp(info.started or 0, UTC):%Y-%m-%d %H:%M}" for info in infos]
        rows = [(info.job, info.state, when, info.store or "") for info, when in zip(infos, started, strict=True)]
        out.print(table(("job", "state", "started (UTC)", "store"), rows))


@jobs.command()
def logs(
    job: JobArgument,
    follow: Annotated[bool, Option("--follow", "-f", help="Stream the log until the job ends.")] = False,
    address: Address = None,
) -> None:
    """Print a job's progress and messages.

    Example: baton jobs logs mine-1f2e3d4c --follow
    """
    from jobs.submit.client import JobClient
    from jobs.submit.following import follow_job

    cluster = JobClient(address)
    cluster.job(job)  # Raises if there is no such job.
    if follow:
        follow_job(cluster, job, write)
    else:
        write(cluster.logs(job))


@jobs.command()
def stop(job: JobArgument, address: Address = None, as_json: JsonOption = False) -> None:
    """Stop a job, and wait while it saves a checkpoint and exits.

    Example: baton jobs stop mine-1f2e3d4c
    """
    from jobs.submit.client import JobClient

    cluster = JobClient(address)
    cluster.stop(job)
    while not cluster.job(job).finished:
        time.sleep(1)
    info = cluster.job(job)
    if as_json:
        print_json(asdict(info))
    else:
        echo(f"{job}: {info.state}")


def carry_out(job: JobArgument, store: StoreOption = None) -> None:
    """Run a submitted recipe. This is the entry point of the job that `baton submit` starts."""
    from jobs.experiments.sweep import Point, Sweep
    from jobs.plan.recipes import plan_document
    from jobs.submit.submission import Submission
    from pipeline.planning.checks import Checks

    opened = Store.at(store)
    submission = Submission.find(job, opened)
    if submission.sweep:
        checks = Checks()
        points = [
            Point(tag, place.settings, plan_document(recipe, submission.until, opened, checks=checks))
            for tag, place, recipe in submission.sweep
        ]
        planned_sweep = Sweep(points, submission.sweep[0][1].by, submission.until)
        finish_sweep(run_sweep(planned_sweep, opened, "auto", job), as_json=False)
    planned = plan_document(submission.recipe or {}, submission.until, opened, submission.upgrade)
    run_planned(planned, opened, submission.until, submission.tag, "auto", as_json=False, job=job)
