"""Files on the Hugging Face Hub: whether they are here already, what getting them costs, and getting them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from sdu.errors import SduError, first_line
from sdu.hashing import fingerprint

_PATIENCE_SECONDS = 15
# Users of mirrors set these to decades. The HTTP library hands them to epoll, which overflows past 2^31 ms.
_LONGEST_WAIT_SECONDS = 2 * 10**6
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT_SECONDS)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_WAIT_SECONDS)


@dataclass(frozen=True)
class Download:
    size_bytes: int
    parameters: int  # of a model, or 0 where the Hub has not counted them


@dataclass(frozen=True)
class HubFiles:
    name: str  # "id" or "id@revision"
    kind: Literal["model", "dataset"]
    patterns: tuple[str, ...]  # of files at the top of the repository
    nested: bool = False  # and in its folders too

    def get(self) -> Path:
        return self.settled() or self._download()

    def fetch(self) -> Path:
        """Downloads the latest files, and makes `settled` give them until the next fetch."""
        folder = self._download()
        self._pin.parent.mkdir(parents=True, exist_ok=True)
        self._pin.write_text(folder.name)
        return folder

    def settled(self) -> Path | None:
        """The cached files, if there is no need to ask the Hub. A branch may have moved, unless it was fetched."""
        commit = self._pin.read_text() if self._pin.is_file() else self._revision
        return self._cached(commit) if commit and re.fullmatch("[0-9a-f]{40}", commit) else None

    def survey(self) -> Path | Download:
        """The folder that `get` would give with no download, or else what it would download."""
        if folder := self.settled():
            return folder
        try:
            with self._explained():
                # First, since it gives up at once where listing the files would retry for half a minute.
                about = HfApi().repo_info(
                    self._repository, repo_type=self.kind, revision=self._revision, timeout=_PATIENCE_SECONDS
                )
                files = self._snapshot(about.sha, dry_run=True)
        except SduError:
            if folder := self._cached(self._revision):  # which is what a download falls back on
                return folder
            raise
        missing = sum(file.file_size or 0 for file in files if file.will_download)
        if not missing and (folder := self._cached(about.sha)):
            return folder
        weights = getattr(about, "safetensors", None)
        return Download(missing, weights.total if weights else 0)

    @property
    def _repository(self) -> str:
        return self.name.partition("@")[0]

    @property
    def _revision(self) -> str | None:
        return self.name.partition("@")[2] or None

    @property
    def _pin(self) -> Path:
        return Path(constants.HF_ASSETS_CACHE, "sdu", "fetched", fingerprint(self.kind, self.name)[:16])

    def _download(self) -> Path:
        with self._explained():
            return Path(self._snapshot(self._revision))

    def _cached(self, revision: str | None) -> Path | None:
        with self._explained():
            try:
                return Path(self._snapshot(revision, local_files_only=True))
            except LocalEntryNotFoundError:
                return None

    def _snapshot(self, revision: str | None, **options: Any) -> Any:
        return snapshot_download(
            self._repository,
            repo_type=self.kind,
            revision=revision,
            allow_patterns=list(self.patterns),
            ignore_patterns=None if self.nested else "*/*",
            **options,
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub's client and its HTTP library have no common class of error
            if isinstance(error, OSError) and error.errno:  # a fault of this machine's disk
                raise
            instead = "a local copy (for TOFU, with --tofu DIR)" if self.kind == "dataset" else "the model's folder"
            raise SduError(
                f"Cannot get {self._repository} from the Hugging Face Hub ({first_line(error.__cause__ or error)}). "
                f"Check the name and the network, or give {instead}."
            ) from error


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE)
