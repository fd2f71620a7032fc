"""Stable names for values: the keys of stored work, and the seeds of random streams."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from pydantic_core import to_json


def fingerprint(*values: object) -> str:
    return hashlib.sha256(to_json(values)).hexdigest()


def hash_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def derive_seed(seed: int, *purpose: object) -> int:
    """A stream of its own for each purpose, so that no stage depends on what ran before it."""
    return int(fingerprint(seed, *purpose)[:15], 16)
