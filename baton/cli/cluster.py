"""Commands that use a cluster's job server, and the two that a job runs there."""

import time
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from baton.cli.console import out, print_json, say, table, tell, write
from baton.cli.options import JsonOption, StoreOption
from baton.cli.run import Overrides, RecipeArgument, Refresh, Tag, Until, errors_as_json, run_planned
from baton.cli.tables import print_findings
from pipeline.core.errors import BatonError, UsageError
from pipeline.store import Store
from pipeline.store.names import check_tag

if TYPE_CHECKING:
    from jobs.client import JobInfo
    from jobs.plan import Plan
    from jobs.supervisor import DoctorReport


Address = Annotated[
    str | None, Option(metavar="URL", help="Of the Ray dashboard. By default RAY_ADDRESS, or http://127.0.0.1:8265.")
]
JobArgument = Annotated[str, Argument(help="The id that `baton submit` gave.")]

_relay = partial(write, aside=True)

jobs = Typer(help="List, follow and stop the jobs on a cluster.", no_args_is_help=True, rich_markup_mode=None)


def submit(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    address: Address = None,
    wait: Annotated[bool, Option("--wait", help="Follow the job, and exit with its status.")] = False,
    retries: Annotated[
        int, Option(min=0, help="Wait, and submit again so many times if the job fails or its cluster is lost.")
    ] = 0,
    until: Until = None,
    tag: Tag = None,
    refresh: Refresh = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a recipe on a Ray cluster, as a job that outlives this command. Submitting it again resumes.

    Example: baton submit recipe.yaml --address http://head:8265 --store s3://bucket/baton --wait
    """
    from jobs.client import JobClient
    from jobs.recipes import plan_recipe
    from jobs.submission import Submission, portable, submit_and_wait, submit_job
    from pipeline.store.store import check_store

    with errors_as_json(as_json):
        if tag is not None:
            check_tag(tag)
        opened, cluster = Store.at(store), JobClient(address)
        planned = plan_recipe(recipe, overrides or [], until, opened, say, refresh)
        cluster.check()
        check_store(opened.root)
        submission = Submission(recipe=portable(planned, opened, say), until=until, tag=tag)
        if wait or retries:
            ended = submit_and_wait(submission, cluster, opened, retries, say, _relay)
        else:
            job = submit_job(submission, cluster, opened)
            print_json({"job": job, "address": cluster.address}) if as_json else tell(job)
            return
    _print_end(ended, planned.recipe.name, opened, as_json)


def _print_end(job: "JobInfo", name: str, store: Store, as_json: bool) -> None:
    """In words, the job's log has said it all."""
    if as_json:
        run = next((run for run in store.runs(name) if run.header().job == job.job), None)
        status = run.status().model_dump(mode="json") if run else {"error": job.message, "stages": {}}
        print_json(status | {"state": job.state, "job": job.job})
    if job.message:
        say(job.message, "red")
    raise Exit(job.exit_status if job.exit_status in (0, 2, 3, 130, 143) else 1)


@jobs.command("list")
def list_jobs(address: Address = None, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """List the jobs that Baton has submitted to a cluster.

    Example: baton jobs list --address http://head:8265
    """
    from jobs.client import JobClient

    found = [each for each in JobClient(address).jobs() if not store or each.store == str(Store.at(store).root)]
    if as_json:
        print_json(list(map(asdict, found)))
    else:
        started = [f"{datetime.fromtimestamp(each.started or 0, UTC):%Y-%m-%d %H:%M}" for each in found]
        rows = [(each.job, each.state, when, each.store or "") for each, when in zip(found, started, strict=True)]
        out.print(table(("job", "state", "started (UTC)", "store"), rows))


@jobs.command()
def logs(
    job: JobArgument,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
    address: Address = None,
) -> None:
    """Print a job's progress and messages.

    Example: baton jobs logs mine-1f2e3d4c --follow
    """
    from jobs.client import JobClient
    from jobs.submission import follow_job

    cluster = JobClient(address)
    cluster.job(job)
    follow_job(cluster, job, write) if follow else write(cluster.logs(job))


@jobs.command()
def stop(job: JobArgument, address: Address = None, as_json: JsonOption = False) -> None:
    """Have a job save a checkpoint and stop, and wait until it has.

    Example: baton jobs stop mine-1f2e3d4c
    """
    from jobs.client import JobClient

    (cluster := JobClient(address)).stop(job)
    while not (info := cluster.job(job)).over:
        time.sleep(1)
    print_json(asdict(info)) if as_json else tell(f"{job}: {info.state}")


def doctor(
    recipe: Annotated[str | None, Argument(help="Also check this recipe's data and resources.")] = None,
    overrides: Overrides = None,
    address: Annotated[
        str | None,
        Option(envvar="RAY_ADDRESS", help="A dashboard's URL, or a head's HOST:PORT. By default this machine."),
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check that every node has the same store, data and versions, and try a collective.

    Example: baton doctor recipe.yaml --address http://head:8265 --store s3://bucket/baton
    """
    from jobs.recipes import plan_recipe
    from jobs.supervisor import diagnose

    opened = Store.at(store)
    with errors_as_json(as_json):
        planned = plan_recipe(recipe, overrides or [], None, opened, say) if recipe else None
        findings = (
            _as_job(planned, opened, address) if address and "://" in address else diagnose(planned, opened, address)
        )
    print_json({"state": "succeeded", **findings.model_dump()}) if as_json else print_findings(findings.model_dump())


def _as_job(planned: "Plan | None", store: Store, address: str) -> "DoctorReport":
    from jobs.client import JobClient
    from jobs.submission import Submission, follow_job, portable, submit_job
    from jobs.supervisor import DoctorReport

    (cluster := JobClient(address)).check()
    job = submit_job(Submission(recipe=planned and portable(planned, store, say)), cluster, store, "examine")
    ended = follow_job(cluster, job, _relay)
    if findings := DoctorReport.read(store.root / "submissions" / f"{job}.findings.json"):
        return findings
    raise (UsageError if ended.exit_status == 2 else BatonError)(ended.message or "The checks failed.")


def carry_out(job: JobArgument, store: StoreOption = None) -> None:
    from jobs.recipes import plan_document
    from jobs.submission import Submission

    submission = Submission.find(job, opened := Store.at(store))
    planned = plan_document(submission.recipe or {}, submission.until, opened)
    run_planned(planned, opened, submission.until, submission.tag, "auto", as_json=False, job=job)


def examine(job: JobArgument, store: StoreOption = None) -> None:
    from jobs.recipes import plan_document
    from jobs.submission import Submission
    from jobs.supervisor import diagnose

    submission = Submission.find(job, opened := Store.at(store))
    planned = plan_document(submission.recipe, None, opened) if submission.recipe else None
    diagnose(planned, opened, "auto").replace(opened.root / "submissions" / f"{job}.findings.json")
