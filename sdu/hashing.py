"""Stable names for values: the keys of stored work, and the seeds of random streams."""

import hashlib

from pydantic_core import to_json


def fingerprint(*values: object) -> str:
    return hashlib.sha256(to_json(values)).hexdigest()


def derive_seed(seed: int, *purpose: object) -> int:
    """A stream of its own for each purpose, so that no stage depends on what ran before it."""
    return int(fingerprint(seed, *purpose)[:15], 16)
