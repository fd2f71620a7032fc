"""Prints text as text: nothing that a file or a model says can be markup or a terminal escape."""

import sys
from io import TextIOWrapper

from rich.console import Console
from rich.text import Text


def plain(text: str, style: str = "") -> Text:
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, TextIOWrapper):
        stream.reconfigure(errors="replace")  # a finished run must not die on a tick in an ASCII locale
    # A log has no width of its own, and 80 columns would fold the tables.
    return Console(stderr=stderr, highlight=False, width=None if stream.isatty() else 130)


def print_error(message: str) -> None:
    console(stderr=True).print(plain("error: ", "bold red") + plain(message), soft_wrap=True)
