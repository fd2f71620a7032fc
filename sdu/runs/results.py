"""results.json: the numbers of a run, and where the evidence for each lies."""

import math
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from sdu.errors import SduError, first_problem
from sdu.schema import Record

FORMAT = 1
RESULTS_FILE = "results.json"

Condition = Literal["original", "retain_only", "npo", "npo_diversified"]
REFERENCES: tuple[Condition, ...] = ("original", "retain_only")
ARMS: tuple[Condition, ...] = ("npo", "npo_diversified")

RELEARN_RATE = "relearn_sr"
MODEL_UTILITY = "model_utility"
KEYWORD_LOG_PROB = "keyword_log_prob"


def leak_metric(k: int, temperature: float) -> str:
    return f"leak@{k}/T={float(temperature)}"


def row_name(condition: str, seed: int | None) -> str:
    return condition if seed is None else f"{condition}-{seed}"


PAPER_TEMPERATURES = (0.2, 1.0)
LEAK_METRICS = tuple(leak_metric(32, temperature) for temperature in PAPER_TEMPERATURES)


class Row(Record):
    condition: Condition
    seed: int | None = None
    metrics: dict[str, float | None] = {}
    evidence: dict[str, str] = {}  # by kind of stage, a path within the run folder

    @property
    def name(self) -> str:
        return row_name(self.condition, self.seed)

    def value(self, metric: str) -> float:
        """NaN if it is missing or not finite. No comparison with NaN holds, so no check passes on it."""
        value = self.metrics.get(metric)
        return value if value is not None and math.isfinite(value) else math.nan


class Results(Record):
    format: int
    profile: str
    changes: list[str] = []  # how the run departs from that profile
    seeds: list[int]
    targets: int
    samples: int  # for each target, at each temperature
    evidence: dict[str, str] = {}  # the paraphrases: by kind of stage, a path within the run folder
    rows: list[Row]

    @property
    def series(self) -> dict[tuple[str, str], list[float]]:
        """By condition and metric, each model's value."""
        return {(c, name): self.values(c, name) for c in REFERENCES + ARMS for name in self.rows_of(c)[0].metrics}

    def rows_of(self, condition: Condition) -> list[Row]:
        """One row for each seed that the run set out to do. An absent or repeated one comes back empty."""
        rows = []
        for seed in self.seeds if condition in ARMS else [None]:
            found = [row for row in self.rows if (row.condition, row.seed) == (condition, seed)]
            rows.append(found[0] if len(found) == 1 else Row(condition=condition, seed=seed))
        return rows

    def values(self, condition: str, metric: str) -> list[float]:
        return [row.value(metric) for known in REFERENCES + ARMS if known == condition for row in self.rows_of(known)]

    def mean(self, condition: str, metric: str) -> float:
        values = self.values(condition, metric)
        return math.fsum(values) / len(values) if values else math.nan


class MethodRow(Record):
    condition: str
    metrics: dict[str, float | None]
    evidence: dict[str, str]  # paths within the run folder


class MethodResults[RowKind: MethodRow](Record):
    """Of an experiment that has one row for each method."""

    format: int
    profile: str
    changes: list[str]
    rows: list[RowKind]

    @property
    def series(self) -> dict[tuple[str, str], list[float]]:
        return {(row.condition, name): [self.mean(row.condition, name)] for row in self.rows for name in row.metrics}

    @property
    def metrics(self) -> dict[str, float]:
        return {f"{condition}/{name}": value for (condition, name), (value,) in self.series.items()}

    def mean(self, condition: str, metric: str) -> float:
        found = [row.metrics.get(metric) for row in self.rows if row.condition == condition]
        return found[0] if len(found) == 1 and found[0] is not None else math.nan


class _Versioned(Record):
    format: int
    kind: str = "reproduce"


def read_record[Stored: Record](path: Path, shape: type[Stored]) -> Stored:
    try:
        return shape.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        raise SduError(f"{path} is damaged ({first_problem(error)}).") from error
    except (OSError, ValueError) as error:
        raise SduError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def results_kind(run: Path) -> str:
    """Which command's results a folder holds."""
    path = run / RESULTS_FILE
    if not path.is_file():
        raise SduError(f"{run} has no {RESULTS_FILE}. Give the folder of a finished run, or finish the run.")
    if (found := read_record(path, _Versioned)).format != FORMAT:
        raise SduError(f"{path} has format {found.format}, and this sdu reads format {FORMAT}. Upgrade sdu.")
    return found.kind


def read_results(run: Path) -> Results:
    if (kind := results_kind(run)) != "reproduce":
        raise SduError(f"{run} holds the results of sdu {kind}, not of sdu reproduce.")
    return read_record(run / RESULTS_FILE, Results)
