"""The `baton` command. For a fast start, each command imports slow libraries (torch, Ray, transformers) lazily."""

import gc
import os
import sys
from collections.abc import Callable
from itertools import chain

import typer

from baton.cli import (
    cluster,
    data,
    diff,
    doctor,
    evaluate,
    generate,
    listing,
    remove,
    run,
    serve,
    store,
    sweep,
    tokens,
    versions,
)
from baton.cli.console import log
from pipeline.core.errors import BatonError, explain_os_errors
from pipeline.core.secrets import RedactingStream, remember_assignment

app = typer.Typer(
    help="From raw text to an aligned chat model. Try `baton run demo`.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
# In the order that `baton --help` lists them.
_COMMANDS: list[list[Callable[..., None]]] = [
    [data.init, data.data, data.schema],
    [run.run, run.plan, run.status, run.resume],
    [sweep.sweep, sweep.forecast],
    [cluster.submit, doctor.doctor],
    [listing.ls, store.show, store.rollouts, diff.diff, store.verify, store.gc, store.export],
    [versions.tag, versions.copy, remove.rm],
    [evaluate.eval, evaluate.report, serve.label],
    [generate.generate, generate.chat, serve.serve, tokens.tokens, tokens.next],
]
for command in chain.from_iterable(_COMMANDS):
    app.command()(command)
app.add_typer(cluster.jobs, name="jobs")
app.command(hidden=True)(cluster.carry_out)
app.command(hidden=True)(doctor.examine)


def main() -> None:
    gc.freeze()  # Otherwise the garbage collector traverses every imported object, at exit if not before.
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for argument in sys.argv:
        remember_assignment(argument)
    sys.stderr = RedactingStream(sys.stderr)
    try:
        with explain_os_errors():
            app()
    except BatonError as error:
        log(str(error), "red")
        sys.exit(error.exit_status)
