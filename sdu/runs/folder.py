"""The run folder: one process at a time, and nothing in it half-written."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sdu.errors import SduError
from sdu.hashing import hash_files
from sdu.schema import Record

_MARKER = ".sdu-run"
_LOCK = ".sdu-lock"
_SCRATCH = ".sdu-partial"
_CACHED_WEIGHTS = ".sdu-weights"
_KEPT_WEIGHTS = "models"
_SEAL = ".sdu-hash"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, name: str, record: Record) -> None:
        def save(path: Path) -> None:
            path.write_text(record.model_dump_json(indent=1) + "\n", encoding="utf-8")

        self._publish(self.path / name, save)

    def find_weights(self, name: str) -> Path | None:
        kept, cached = (self.path / place / name for place in (_KEPT_WEIGHTS, _CACHED_WEIGHTS))
        # The user may have changed a kept model since, and it must not be scored under the old name.
        if (kept / _SEAL).is_file() and (kept / _SEAL).read_text() == _hash_model(kept):
            return kept
        return cached if cached.is_dir() else None

    def cache_weights(self, name: str, save: Callable[[Path], None]) -> None:
        self.drop_weights(name)
        self._publish(self.path / _CACHED_WEIGHTS / name, save)

    def keep_weights(self, name: str) -> None:
        """From here on they are the user's, and no run removes them."""
        kept, cached = (self.path / place / name for place in (_KEPT_WEIGHTS, _CACHED_WEIGHTS))
        if not kept.exists():
            (cached / _SEAL).write_text(_hash_model(cached))
            kept.parent.mkdir(exist_ok=True)
            cached.rename(kept)

    def drop_weights(self, name: str = "") -> None:
        """Without a name, the whole cache."""
        if (folder := self.path / _CACHED_WEIGHTS / name).exists():
            # Moved first: a folder that a kill left half removed would pass for a model.
            with self._scratch() as scratch:
                folder.rename(scratch)

    def _publish(self, destination: Path, save: Callable[[Path], None]) -> None:
        with self._scratch() as scratch:
            save(scratch)
            for file in filter(Path.is_file, [scratch, *scratch.glob("*")]):
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            destination.parent.mkdir(parents=True, exist_ok=True)
            scratch.replace(destination)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        folder = self.path / _SCRATCH
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder / "item"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _hash_model(folder: Path) -> str:
    return hash_files(filter(Path.is_file, folder.glob("[!.]*")))


@contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    if path.exists() and not path.is_dir():
        raise SduError(f"{path} is a file. Choose another folder with --out.")
    path.mkdir(parents=True, exist_ok=True)
    # A freshly formatted volume holds lost+found.
    if not (path / _MARKER).exists() and any(entry.name != "lost+found" for entry in path.iterdir()):
        raise SduError(f"{path} holds files that sdu did not write. Choose an empty or new folder with --out.")
    (path / _MARKER).touch()
    lock = FileLock(path / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise SduError(f"Another sdu is running in {path}. Wait for it, or choose another --out.") from error
    try:
        yield RunFolder(path)
    finally:
        lock.release()
