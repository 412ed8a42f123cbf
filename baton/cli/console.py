"""Standard output and standard error. Nothing printed is ever read as markup."""

import json
import re
import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not (sys.stderr if stderr else sys.stdout).isatty():
        console.width = 200  # Or else tables in a pipe are folded at 80 columns.
    return console


out, err = _console(stderr=False), _console(stderr=True)


def harmless(text: str) -> str:
    """Users' and models' text, without the characters that would command a terminal."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def say(message: str, style: str | None = None) -> None:
    """Progress and errors."""
    err.print(harmless(message), style=style, soft_wrap=True)


def tell(message: str, style: str | None = None) -> None:
    """Results."""
    out.print(harmless(message), style=style, soft_wrap=True)


def write(text: str, aside: bool = False) -> None:
    """A model's text, as it comes. A pipe gets it unchanged."""
    stream = sys.stderr if aside else sys.stdout
    print(harmless(text) if stream.isatty() else text, end="", file=stream, flush=True)


def print_json(value: Any, indent: int | None = 1) -> None:
    print(json.dumps(value, indent=indent), flush=True)


def table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        drawn.add_column(header, overflow="fold")
    for row in rows:
        drawn.add_row(*map(harmless, row))
    return drawn
