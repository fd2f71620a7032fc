"""The command line. It parses, calls and prints, and imports torch only once a command needs it."""

import errno
import os
import sys

from sdu.cli.commands import app
from sdu.cli.terminal import print_error
from sdu.errors import SduError

# Libraries read these as they load.
_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages: without them a fifth of a CPU step goes to page faults
}
_NOTHING_LOST = "Finished stages are kept: run the same command again to resume."


def main() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        app(prog_name="sdu")
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        print_error(message)
        sys.exit(2)


def _explain(error: Exception) -> str | None:
    """None for a fault in sdu itself, whose traceback is wanted."""
    if isinstance(error, SduError):
        return str(error)
    if isinstance(error, OSError):
        where = f" at {error.filename}" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"The disk is full{where}. Free some space. {_NOTHING_LOST}"
        return f"Cannot read or write{where}: {error.strerror or error}. {_NOTHING_LOST}"
    if "torch" in sys.modules and isinstance(error, sys.modules["torch"].OutOfMemoryError):
        return "The GPU is out of memory. Free it of other work, or lower --set micro_batch_tokens=N."
    return None
