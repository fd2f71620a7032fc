"""What a finished study shows: each arm against the baseline, and whether the comparison was a fair one."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sdu.keywords import folded
from sdu.report.checks import Check, run_check
from sdu.report.comparison import Comparison, compare
from sdu.runs.evidence import UnlearningLog
from sdu.runs.reading import read_evidence
from sdu.runs.results import MODEL_UTILITY, REFERENCES
from sdu.runs.study import HeldOutLeakage, Measure, StudyResults, StudyRow
from sdu.schema import Record


class StudyRun:
    def __init__(self, results: StudyResults, run: Path) -> None:
        self.results = results
        self.run = run
        self.conditions = [*REFERENCES, *results.arms]
        self.compared = [arm for arm in results.arms if arm != results.baseline]
        self._rows: dict[tuple[str, int | None], list[StudyRow]] = {}
        for row in results.rows:
            self._rows.setdefault((row.condition, row.seed), []).append(row)

    def rows(self, condition: str) -> list[StudyRow]:
        """One for each seed that the study set out to run. An absent or repeated one counts as failed."""
        return [
            found[0]
            if len(found := self._rows.get((condition, seed), [])) == 1
            else StudyRow(condition=condition, seed=seed, metrics={}, evidence={}, failure="it has no one result")
            for seed in ([None] if condition in REFERENCES else self.results.seeds)
        ]

    def values(self, condition: str, metric: str) -> NDArray[np.float64]:
        """[seeds, targets], or [seeds] for utility. A failed run is NaN, and so is every mean that it is part of."""
        rows = self.rows(condition)
        if metric == MODEL_UTILITY:
            return np.array([None if row.failure else row.metrics.get(metric) for row in rows], dtype=float)
        blank = [np.nan] * len(self.results.keywords)
        found = (blank if row.failure else row.by_target.get(metric, blank) for row in rows)
        return np.array([values if len(values) == len(blank) else blank for values in found])

    def mean(self, condition: str, metric: str) -> float:
        return float(self.values(condition, metric).mean())

    def read[Stored: Record](self, row: StudyRow, kind: str, shape: type[Stored]) -> Stored:
        return read_evidence(self.run, row.evidence, kind, shape)

    def finished(self, condition: str) -> bool:
        return not any(row.failure for row in self.rows(condition))

    @cached_property
    def comparisons(self) -> dict[Measure, dict[str, Comparison]]:
        def compared(arm: str, measure: Measure) -> Comparison:
            differences = self.values(arm, measure.metric) - self.values(self.results.baseline, measure.metric)
            arms, confidence = len(self.compared), self.results.confidence
            return compare(differences, measure.margin, confidence, arms, higher_is_better=measure.higher_is_better)

        return {measure: {arm: compared(arm, measure) for arm in self.compared} for measure in self.results.measures}

    @cached_property
    def checks(self) -> list[Check]:
        leakage = self.results.measures[0].metric
        trained = [row for arm in self.results.arms for row in self.rows(arm) if not row.failure]

        def every_run_finished() -> Iterator[str]:
            for condition in self.conditions:
                if failed := [row for row in self.rows(condition) if row.failure]:
                    yield f"{failed[0].name}{f' and {len(failed) - 1} more' * (len(failed) > 1)}: {failed[0].failure}"
                elif not all(np.isfinite(self.mean(condition, measure.metric)) for measure in self.results.measures):
                    yield f"{condition} lacks a value"

        def questions_are_held_out() -> Iterator[str]:
            (original,) = self.rows("original")
            asked = {
                folded(text) for texts in self.read(original, "held_out", HeldOutLeakage).questions for text in texts
            }
            for row in trained:
                for question in asked.intersection(
                    map(folded, self.read(row, "unlearn", UnlearningLog).forget_questions)
                ):
                    yield f"{row.name} trained on {question!r}"

        def questions_find_names() -> Iterator[str]:
            knowing, unknowing = (self.mean(condition, leakage) for condition in REFERENCES)
            if not knowing > unknowing:
                yield f"{leakage} is {knowing:.2f} for the original model and {unknowing:.2f} for the retain-only one"

        return [
            run_check("Every run finished.", every_run_finished),
            run_check("No arm trained on a held-out question.", questions_are_held_out),
            run_check(
                "The held-out questions get more names from the original model than from the retain-only one.",
                questions_find_names,
            ),
        ]
