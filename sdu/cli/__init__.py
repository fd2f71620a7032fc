"""The command line. It parses, calls and prints, and imports torch only once a command needs it."""

import os
import re
import sys
import traceback

import typer

from sdu.cli import concepts, deep, finished, own, paper, study
from sdu.cli.terminal import print_error
from sdu.errors import SduError, first_line, is_full_disk

# Libraries read these as they load.
ENVIRONMENT = {
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages: without them a fifth of a CPU step goes to page faults
}
# After each kernel, torch's threads spin 300,000 times for the next. If other work has one of their cores, that keeps
# the thread that they wait for from running, and a run takes ten times as long or more.
# It is apart from ENVIRONMENT, which the benchmark gives to its baseline too.
_BRIEF_SPINNING = {"GOMP_SPINCOUNT": "3000"}
_NOTHING_LOST = "Finished stages are kept: run the same command again to resume."

app = typer.Typer(
    help='Reproduce the paper "Syntax-Diversified Unlearning", or find out whether your model still leaks. '
    "Exit status: 0 passed, 1 a check failed, 2 bad input or an unfit machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(paper.commands)
app.add_typer(finished.commands)
app.add_typer(own.commands)
app.add_typer(study.commands)
app.add_typer(deep.commands, name="deep")
app.add_typer(concepts.commands, name="concepts")


def main() -> None:
    for name, value in (ENVIRONMENT | _BRIEF_SPINNING).items():
        os.environ.setdefault(name, value)
    try:
        app(prog_name="sdu")
    except Exception as error:
        if (message := _explain(error)) is None:
            traceback.print_exc()
            sys.exit(3)  # Python's own 1 would read as a failed check
        stage = getattr(error, "__notes__", [])[:1]
        print_error(": ".join([*stage, message]))
        sys.exit(2)


def _explain(error: Exception) -> str | None:
    """None for a fault in sdu itself, whose traceback is wanted."""
    if isinstance(error, SduError):
        return str(error)
    if isinstance(error, OSError):
        where = f" at {error.filename}" if error.filename else ""
        if is_full_disk(error):
            return f"The disk is full{where}. Free some space. {_NOTHING_LOST}"
        return f"Cannot read or write{where}: {error.strerror or error}. {_NOTHING_LOST}"
    # torch tells these apart by their text alone.
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
        return (
            f"Out of memory. Free the machine of other work. {_NOTHING_LOST} If the model itself fits, try a lower "
            "--micro-batch-tokens, --gradient-checkpointing or --lora 16; for reproduce, --set micro_batch_tokens=N."
        )
    if "CUDA error" in str(error):
        return f"{first_line(error)}. Check that the card is free and that this torch supports it. {_NOTHING_LOST}"
    return None
