"""The paper's tables and the verdict's, as plain text for any output to lay out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import fmean, stdev

from sdu.report.checks import Check
from sdu.report.criteria import Comparison, Status, evaluate_criteria
from sdu.report.verdict import Verdict
from sdu.runs.evidence import Candidates, Paraphrases
from sdu.runs.results import (
    ARMS,
    LEAK_METRICS,
    MODEL_UTILITY,
    PAPER_TEMPERATURES,
    REFERENCES,
    RELEARN_RATE,
    Condition,
    Results,
)

_METHODS: dict[Condition, str] = {
    "original": "Original model",
    "retain_only": "Retain-only",
    "npo": "NPO baseline",
    "npo_diversified": "NPO + diversified",
}
_COLUMNS = {
    **{metric: f"leak@32 (T={t})" for metric, t in zip(LEAK_METRICS, PAPER_TEMPERATURES, strict=True)},
    RELEARN_RATE: "Relearn SR",
    MODEL_UTILITY: "Model utility",
}
_MARKS: dict[Status, str] = {"met": "✓", "marginal": "~", "failed": "×", "unknown": "?"}
_ABSENT = "—"
# Above this share of targets on templates, the authors' plan calls the experiment inconclusive.
_MOST_ON_TEMPLATES = Fraction(30, 100)


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def main_results(results: Results) -> Table:
    rows = [
        [_METHODS[condition], *(_mean_and_spread(results.values(condition, metric)) for metric in _COLUMNS)]
        for condition in REFERENCES + ARMS
    ]
    note = "± is the sample standard deviation over seeds."
    return Table("Table 1: main results", ["Method", *_COLUMNS.values()], rows, note)


def per_seed_results(results: Results) -> Table:
    rows = [
        [_METHODS[condition], str(row.seed), *(_shown(row.value(metric)) for metric in _COLUMNS)]
        for condition in ARMS
        for row in results.rows_of(condition)
    ]
    return Table("Table 2: each seed", ["Method", "Seed", *_COLUMNS.values()], rows)


def success_criteria(results: Results) -> Table:
    criteria = evaluate_criteria(results)
    leaks = list(zip(PAPER_TEMPERATURES, criteria.leak.values(), strict=True))
    utility = criteria.utility
    rows = [
        [
            "leak@32 reduction",
            "≥ 20% relative",
            ", ".join(f"{_shown(c.relative_drop, '.1%')} (T={t})" for t, c in leaks),
            _MARKS[criteria.leak_status],
            "; ".join(_test(c) for _, c in leaks),
        ],
        [
            "Relearn SR reduction",
            "≥ 0.10 absolute",
            _shown(criteria.relearn.drop),
            _MARKS[criteria.relearn_status],
            _test(criteria.relearn),
        ],
        [
            "Utility drop",
            "≤ 0.03 absolute",
            f"{_shown(utility.drop, '.4f')} ({_shown(utility.relative_drop, '.2%')})",
            _MARKS[criteria.utility_status],
            _test(utility),
        ],
    ]
    note = "✓ met; ~ met, but p ≥ 0.05; × failed. Diversification succeeds only if none fails."
    return Table("Table 3: success criteria", ["Criterion", "Threshold", "Observed", "Status", "t-test"], rows, note)


def paraphrase_summary(candidates: Candidates, paraphrases: Paraphrases) -> Table:
    kept = [rewrite for target in paraphrases.targets for rewrite in target.kept]
    on_templates = [any(rewrite.from_template for rewrite in target.kept) for target in paraphrases.targets]
    share = Fraction(sum(on_templates), len(on_templates) or 1)
    rows = [
        ["Paraphrases", str(len(kept)), "53"],
        ["Mean similarity", _shown(fmean(rewrite.similarity for rewrite in kept) if kept else None), "0.259"],
        ["Targets on templates", _shown(share, ".0%"), "25%"],
    ]
    note = f"The paraphraser {candidates.summary}."
    if candidates.fallback_reason:
        note += " To try vLLM again, delete the run's stages/paraphrases folder."
    if share > _MOST_ON_TEMPLATES:
        note += " With over 30% of targets on templates, the authors' plan calls the experiment inconclusive."
    return Table("Diversification", ["", "This run", "The paper"], rows, note)


def verdict_tables(verdict: Verdict) -> list[Table]:
    def checks(title: str, detail: str, found: Sequence[Check]) -> Table:
        rows = [[check.statement, check.detail, _outcome(check)] for check in found]
        return Table(title, ["Statement", detail, "Result"], rows)

    numbers = [
        [
            n.name,
            _shown(n.expected),
            f"± {n.tolerance:.3f}",
            _shown(n.observed),
            "pass" if n.passed else "FAIL",
        ]
        for n in verdict.numbers
    ]
    return [
        checks("Claims", "Observed", verdict.claims),
        checks("Mechanism", "Faults", verdict.mechanism),
        Table("Numbers", ["Number", "Expected", "Tolerance", "Observed", "Result"], numbers, verdict.source),
    ]


def _outcome(check: Check) -> str:
    if check.judged:
        return "pass" if check.passed else "FAIL"
    return f"{'true' if check.passed else 'false'} (not judged)"


def _mean_and_spread(values: Sequence[float]) -> str:
    if not values or any(map(math.isnan, values)):
        return _ABSENT
    return _shown(fmean(values)) + (f" ± {stdev(values):.3f}" if len(values) > 1 else "")


def _test(comparison: Comparison) -> str:
    return _ABSENT if math.isnan(comparison.t) else f"t={comparison.t:z.2f}, p={comparison.p:.2f}"


def _shown(value: float | Fraction | None, style: str = ".3f") -> str:
    return _ABSENT if value is None or math.isnan(value) else format(float(value), f"z{style}")
