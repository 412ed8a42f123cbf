"""`baton doctor`, and the hidden command that it runs as a job."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from baton.cli.cluster import JobArgument, relay_log
from baton.cli.console import echo, log, out, print_json, table
from baton.cli.options import JsonOption, StoreOption
from baton.cli.run import Overrides, errors_as_json
from baton.formatting import format_bytes, format_count
from pipeline.core.errors import BatonError, UsageError
from pipeline.io.paths import AnyPath
from pipeline.io.urls import is_remote
from pipeline.store import Store

if TYPE_CHECKING:
    from jobs.doctor.report import DoctorReport, StageResult, Trial
    from jobs.plan.plan import Plan


def doctor(
    recipe: Annotated[str | None, Argument(help="Also check this recipe's data and resources.")] = None,
    overrides: Overrides = None,
    address: Annotated[
        str | None,
        Option(envvar="RAY_ADDRESS", help="A dashboard URL, or a head node's HOST:PORT. Default: this machine."),
    ] = None,
    train: Annotated[
        bool, Option("--train", help="Also try every stage, a kill and resume, and the fast paths. It takes minutes.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the preflight checks. Every node must have the same store, data and versions, and pass a test collective.

    Example: baton doctor recipe.yaml --address http://head:8265 --store s3://bucket/baton
    """
    from jobs.doctor.diagnosis import diagnose
    from jobs.plan.recipes import plan_recipe

    opened = Store.at(store)
    with errors_as_json(as_json):
        submitted = is_remote(address or "")
        plan = plan_recipe(recipe, overrides or [], None, opened, log, submitted=submitted) if recipe else None
        if address and submitted:
            report = _diagnose_as_job(plan, opened, address, train)
        else:
            report = diagnose(plan, opened, address, train, log)
    failed = bool(report.trial and report.trial.faults)
    if as_json:
        print_json({"state": "failed" if failed else "succeeded", **report.model_dump()})
    else:
        _print_report(report)
    raise Exit(int(failed))


def examine(job: JobArgument, store: StoreOption = None) -> None:
    """Run the preflight checks and store the report. This is the entry point of the job that `baton doctor` starts."""
    from jobs.doctor.diagnosis import diagnose
    from jobs.plan.recipes import plan_document
    from jobs.submit.submission import Submission

    opened = Store.at(store)
    submission = Submission.find(job, opened)
    plan = plan_document(submission.recipe, None, opened) if submission.recipe else None
    report = diagnose(plan, opened, "auto", submission.train, log)
    report.replace(_report_path(opened, job))


def _diagnose_as_job(plan: "Plan | None", store: Store, address: str, train: bool) -> "DoctorReport":
    from jobs.doctor.report import DoctorReport
    from jobs.submit.client import JobClient
    from jobs.submit.following import follow_job
    from jobs.submit.portable import portable
    from jobs.submit.submission import Submission, submit_job

    cluster = JobClient(address)
    cluster.check()
    recipe = portable(plan, store, log) if plan else None
    job = submit_job(Submission(recipe=recipe, train=train), cluster, store, "examine")
    finished_job = follow_job(cluster, job, relay_log)
    report = DoctorReport.read(_report_path(store, job))
    if not report:
        error_class = UsageError if finished_job.exit_status == UsageError.exit_status else BatonError
        raise error_class(finished_job.message or "Preflight failed.")
    return report


def _report_path(store: Store, job: str) -> AnyPath:
    return store.root / "submissions" / f"{job}.findings.json"


def _print_report(report: "DoctorReport") -> None:
    collective = report.collective
    versions = "  ".join(f"{library} {version}" for library, version in report.versions.items())
    out.print(table(("node", "CPUs", "GPUs"), [(node.host, str(node.cpus), str(node.gpus)) for node in report.nodes]))
    echo(f"\nEvery node reaches {report.store}, and has {versions}")
    echo(f"A test collective across {collective.workers} workers succeeded, over {collective.backend}.")
    echo(f"One worker ({collective.hardware}) multiplies matrices at {collective.flops / 1e12:.3g} TFLOP/s.")
    if collective.bytes_per_second:
        echo(f"The all-reduce's bus bandwidth is {collective.bytes_per_second / 1e9:.3g} GB/s.")
    for warning in report.warnings:
        echo(f"Warning: {warning}", "yellow")
    if report.trial:
        _print_trial(report.trial)


def _print_trial(trial: "Trial") -> None:
    columns = ("stage", "state", "ZeRO", "precision", "tokens/s", "MFU", "peak memory", "estimate")
    echo("")
    out.print(table(columns, [_trial_row(name, stage) for name, stage in trial.stages.items()]))
    echo("")
    for path, fault in trial.fast_paths.items():
        echo(f"{'FAILED' if fault else 'ok':7}{path}")
    for fault in trial.faults:
        echo(f"\n{fault}", "red")
    if not trial.faults:
        echo(f"{'ok':7}a run that was killed and resumed from step {trial.resumed_from} has the same weights")
        echo("\nThe trial passed.")


def _trial_row(name: str, stage: "StageResult") -> list[str]:
    if not stage.setup:
        return [name, stage.state]
    return [
        name,
        stage.state,
        str(stage.setup.zero),
        stage.setup.precision,
        format_count(stage.tokens_per_second or 0),
        f"{stage.mfu:.1%}",
        format_bytes(stage.peak_bytes or 0),
        format_bytes(stage.estimated_bytes or 0),
    ]
