"""Reads the evidence that a run's results point to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sdu.errors import SduError
from sdu.runs.results import ARMS, REFERENCES, Results, Row, read_record
from sdu.schema import Record


class RunEvidence:
    def __init__(self, results: Results, run: Path) -> None:
        self.results = results
        self.references = [row for condition in REFERENCES for row in results.rows_of(condition)]
        self.arms = [row for condition in ARMS for row in results.rows_of(condition)]
        self.rows = self.references + self.arms
        self._run = run
        self._records: dict[tuple[str | None, type], Any] = {}  # several readers want each one

    def read[Stored: Record](self, row: Row, kind: str, shape: type[Stored]) -> Stored:
        try:
            return self._read(row.evidence, kind, shape)
        except SduError as error:
            raise SduError(f"{row.name}: {error}") from error

    def read_shared[Stored: Record](self, kind: str, shape: type[Stored]) -> Stored:
        """What belongs to no one model."""
        return self._read(self.results.evidence, kind, shape)

    def _read[Stored: Record](self, files: Mapping[str, str], kind: str, shape: type[Stored]) -> Stored:
        if (key := (files.get(kind), shape)) not in self._records:
            self._records[key] = read_evidence(self._run, files, kind, shape)
        return self._records[key]


def read_evidence[Stored: Record](run: Path, files: Mapping[str, str], kind: str, shape: type[Stored]) -> Stored:
    if kind not in files or not (run / files[kind]).resolve().is_relative_to(run.resolve()):
        raise SduError(f"the run folder holds no {kind} evidence")
    return read_record(run / files[kind], shape)
