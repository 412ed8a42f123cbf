"""Printing to stdout and stderr. Printed text is never interpreted as Rich markup."""

import json
import re
import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, force_jupyter=False)
    stream = sys.stderr if stderr else sys.stdout
    if not stream.isatty():
        console.width = 200  # Otherwise Rich wraps piped tables at 80 columns.
    return console


out = _console(stderr=False)
err = _console(stderr=True)


def sanitise(text: str) -> str:
    """Replace control characters, so that text from users and models cannot inject terminal escape sequences."""
    return _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)


def log(message: str, style: str | None = None) -> None:
    """Print a progress or error message to stderr."""
    err.print(sanitise(message), style=style, soft_wrap=True)


def echo(message: str, style: str | None = None) -> None:
    """Print a result to stdout."""
    out.print(sanitise(message), style=style, soft_wrap=True)


def write(text: str, to_stderr: bool = False) -> None:
    """Stream text without buffering or a newline. It is sanitised for a terminal, but unchanged in a pipe."""
    stream = sys.stderr if to_stderr else sys.stdout
    print(sanitise(text) if stream.isatty() else text, end="", file=stream, flush=True)


def print_json(value: Any, indent: int | None = 1) -> None:
    print(json.dumps(value, indent=indent), flush=True)


def table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        result.add_column(header, overflow="fold")
    for row in rows:
        result.add_row(*map(sanitise, row))
    return result
