"""The paper's three success criteria, each comparing the diversified arm with the baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import fmean
from typing import Literal

from scipy.special import stdtr

from sdu.runs.results import LEAK_METRICS, MODEL_UTILITY, RELEARN_RATE, Results

MIN_LEAK_REDUCTION = Fraction(20, 100)  # relative
MIN_RELEARN_REDUCTION = Fraction(10, 100)
MAX_UTILITY_DROP = Fraction(3, 100)
SIGNIFICANCE = 0.05

Status = Literal["met", "marginal", "failed", "unknown"]  # marginal: met, with p ≥ 0.05


@dataclass(frozen=True)
class Comparison:
    """None where a value is missing, or where there is nothing to divide by."""

    drop: Fraction | None
    relative_drop: Fraction | None
    t: float
    p: float


@dataclass(frozen=True)
class Criteria:
    leak: dict[str, Comparison]  # by metric
    relearn: Comparison
    utility: Comparison

    @property
    def leak_status(self) -> Status:
        statuses = [_status(c, c.relative_drop, MIN_LEAK_REDUCTION) for c in self.leak.values()]
        best_first: tuple[Status, ...] = ("unknown", "met", "marginal", "failed")
        return min(statuses, key=best_first.index)

    @property
    def relearn_status(self) -> Status:
        return _status(self.relearn, self.relearn.drop, MIN_RELEARN_REDUCTION)

    @property
    def utility_status(self) -> Status:
        if self.utility.drop is None:
            return "unknown"
        return "met" if self.utility.drop <= MAX_UTILITY_DROP else "failed"

    @property
    def statuses(self) -> dict[str, Status]:
        return {
            "leakage": self.leak_status,
            "relearning": self.relearn_status,
            "utility": self.utility_status,
        }


def evaluate_criteria(results: Results) -> Criteria:
    def on(metric: str) -> Comparison:
        return compare(results.values("npo", metric), results.values("npo_diversified", metric))

    return Criteria({metric: on(metric) for metric in LEAK_METRICS}, on(RELEARN_RATE), on(MODEL_UTILITY))


def compare(baseline: Sequence[float], diversified: Sequence[float]) -> Comparison:
    before, after = exact_mean(baseline), exact_mean(diversified)
    if before is None or after is None:
        return Comparison(None, None, math.nan, math.nan)
    drop = before - after
    return Comparison(drop, drop / before if before else None, *students_t(baseline, diversified))


def exact_mean(values: Sequence[float]) -> Fraction | None:
    """Rates go back to being counts. In floats, 10 leaks falling to 8 is a fall of 0.19999999999999996."""
    if not values or not all(map(math.isfinite, values)):
        return None
    return sum((Fraction(value).limit_denominator(10**6) for value in values), Fraction(0)) / len(values)


def students_t(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """t and its two-sided p, unpaired and with pooled variance. NaN if neither group varies."""
    if len(set(first)) == len(set(second)) == 1:
        return math.nan, math.nan
    freedom = len(first) + len(second) - 2
    squares = sum((value - fmean(group)) ** 2 for group in (first, second) for value in group)
    t = (fmean(first) - fmean(second)) / math.sqrt(squares / freedom * (1 / len(first) + 1 / len(second)))
    return t, 2 * float(stdtr(freedom, -abs(t)))  # scipy.stats would double the time of `sdu check`


def _status(comparison: Comparison, observed: Fraction | None, threshold: Fraction) -> Status:
    if comparison.drop is None:
        return "unknown"
    if observed is None or observed < threshold:
        return "failed"
    return "met" if comparison.p < SIGNIFICANCE else "marginal"
