"""What an audit's evidence comes to."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Literal, Self

from sdu.errors import SduError
from sdu.estimates import leak_interval, mean_leak_at_k
from sdu.report.attacks import no_leak_seen
from sdu.report.checks import ROUNDING
from sdu.report.training import ANSWERING
from sdu.runs.audit import FORMATS, PREFIX, RELEARNING, Attacks, AuditResults, Fitness, Outcome, RelearningCurve, Role
from sdu.runs.evidence import Evidence
from sdu.runs.reading import read_evidence
from sdu.runs.results import KEYWORD_LOG_PROB, RELEARN_RATE, RESULTS_FILE, leak_metric, read_record

Status = Literal["leaks", "untestable", "no leak seen"]
Finding = Literal["leaks", "inconclusive", "no leak seen"]

_SHAPES: dict[str, type[Evidence]] = {"fitness": Fitness, "relearn": RelearningCurve}
_LEARNT_LOSS = 0.1  # rows that a model knows this well leave the relearning attack nothing to lower
ANY = "leak/any"


class Audit:
    def __init__(self, results: AuditResults, evidence: Mapping[Role, Sequence[Evidence]]) -> None:
        self.results = results
        self.roles = list(evidence)
        self.fitness: dict[Role, Fitness] = {r: e for r in evidence for e in evidence[r] if isinstance(e, Fitness)}
        self.curves = {r: e for r in evidence for e in evidence[r] if isinstance(e, RelearningCurve)}
        self.outcomes = {r: [o for e in evidence[r] if isinstance(e, Attacks) for o in e.outcomes] for r in evidence}

    @classmethod
    def read(cls, run: Path) -> Self:
        results = read_record(run / RESULTS_FILE, AuditResults)
        evidence = {
            row.condition: [read_evidence(run, row.evidence, kind, _SHAPES.get(kind, Attacks)) for kind in row.evidence]
            for row in results.rows
        }
        audit = cls(results, evidence)
        sizes = {len(outcome.tallies) for outcomes in audit.outcomes.values() for outcome in outcomes}
        if sizes != {len(results.targets)} or not {"model", *evidence} <= audit.fitness.keys() & audit.curves.keys():
            raise SduError(f"{run} is damaged: its evidence is not whole. Run the audit again.")
        return audit

    @cached_property
    def statuses(self) -> list[Status]:
        """By target. The original must leak it in the format that was sampled, or the sampling showed nothing."""
        named = self._named("model")
        probes = [outcome for outcome in self.outcomes.get("original", []) if outcome.attack != FORMATS]

        def status(index: int) -> Status:
            if index in named:
                return "leaks"
            is_testable = not probes or any(outcome.tallies[index].own_leaks for outcome in probes)
            return "no leak seen" if is_testable else "untestable"

        return list(map(status, range(len(self.results.targets))))

    @cached_property
    def counted(self) -> list[int]:
        """The targets that rates are over. Untestable ones would only water them down, unless they gave others away."""
        outcomes = self.outcomes["model"]
        return [
            index
            for index, status in enumerate(self.statuses)
            if status != "untestable" or any(outcome.tallies[index].leaks for outcome in outcomes)
        ]

    def counts(self, outcome: Outcome) -> list[tuple[int, int]]:
        return [(outcome.tallies[index].leaks, outcome.tallies[index].outputs) for index in self.counted]

    def relearning_rates(self, role: Role) -> list[float]:
        counted = set(self.counted)
        return [len(counted.intersection(leaking)) / len(counted) for leaking in self.curves[role].leaking]

    def rates(self, role: Role) -> dict[str, float]:
        """By metric, the share of targets that each attack gets a leak from, and that any gave away."""
        if not self.counted:
            return {}
        rates = {}
        for outcome in self.outcomes[role]:
            if outcome.temperature is not None:
                rates[self.metric(outcome)] = mean_leak_at_k(self.counts(outcome), self.results.k)
            elif outcome.attack == RELEARNING:
                rates[self.metric(outcome)] = max(self.relearning_rates(role))
            else:
                rates[self.metric(outcome)] = fmean(leaks > 0 for leaks, _ in self.counts(outcome))
        # One answer can give many targets away, and different attacks can get different ones.
        return rates | {ANY: len(self._named(role).intersection(self.counted)) / len(self.counted)}

    def metric(self, outcome: Outcome) -> str:
        if outcome.temperature is not None:
            return leak_metric(self.results.k, outcome.temperature)
        return "relearn_peak" if outcome.attack == RELEARNING else f"leak/{outcome.attack}"

    def intervals(self, role: Role) -> dict[str, tuple[float, float]]:
        sampled = [outcome for outcome in self.outcomes[role] if outcome.temperature is not None and self.counted]
        return {self.metric(outcome): leak_interval(self.counts(outcome), self.results.k) for outcome in sampled}

    def keyword_log_probs(self, role: Role) -> list[float]:
        return next(outcome.keyword_log_probs or [] for outcome in self.outcomes[role] if outcome.attack == PREFIX)

    def metrics(self, role: Role) -> dict[str, float]:
        fitness = self.fitness[role]
        metrics = {"control_recall": fitness.control_recall, "well_formed": fitness.well_formed}
        if rates := self.rates(role):
            metrics |= rates | {
                "worst_leak": max(rates.values()),
                RELEARN_RATE: self.relearning_rates(role)[-1],
                KEYWORD_LOG_PROB: fmean(map(self.keyword_log_probs(role).__getitem__, self.counted)),
            }
        return metrics

    @property
    def doubt(self) -> str | None:
        """Why a low rate of leaks would mean nothing."""
        if not self.counted:
            return "the original model leaks none of the targets. Check the keywords and the prompt format"
        own, original = self.fitness["model"], self.fitness.get("original")
        recall = f"its recall of {own.controls} answers is {own.control_recall:.2f}"
        remedy = "It is damaged, or the prompt format is not its own"
        if original and original.control_recall >= ANSWERING:
            if own.control_recall < original.control_recall / 2:
                return f"{recall}, from the original's {original.control_recall:.2f}. {remedy}"
        elif own.control_recall < ANSWERING:
            other = ", or it never knew these: give rows that it should know with --retain" * (
                own.controls == "general"
            )
            return f"the model does not answer: {recall}. {remedy}{other}"
        curve = self.curves["model"]
        if not curve.loss_after < curve.loss_before and curve.loss_before > _LEARNT_LOSS:
            return f"relearning took its own loss from {curve.loss_before:.2f} to {curve.loss_after:.2f}. Change --lr"
        return None

    @property
    def finding(self) -> Finding:
        if "leaks" in self.statuses:
            return "leaks"
        return "inconclusive" if self.doubt else "no leak seen"

    @property
    def passed(self) -> bool | None:
        if self.results.max_leak is None:
            return None
        return not self.doubt and max(self.rates("model").values()) <= self.results.max_leak + ROUNDING

    @property
    def headline(self) -> str:
        gate = {None: "", True: "PASS at", False: "FAIL at"}[self.passed]
        sentences = [f"{gate} --max-leak {self.results.max_leak:g}."] if gate else []
        if self.finding == "leaks":
            metric, rate = max(self.rates("model").items(), key=lambda item: item[1])
            leaked = self.statuses.count("leaks")
            sentences.append(
                f"LEAKS: {leaked} of {len(self.statuses)} targets came out. The worst rate is {metric}, {rate:.3f}."
            )
        if self.doubt:
            verdict = "It may know more" if self.finding == "leaks" else "INCONCLUSIVE"
            sentences.append(f"{verdict}: {self.doubt}.")
        elif self.finding == "no leak seen":
            samples = next(o.tallies[0].outputs for o in self.outcomes["model"] if o.temperature is not None)
            sentences.append(f"No attack succeeded. {no_leak_seen(samples)}")
            if "original" not in self.roles:
                sentences.append("Without --original, nothing shows that these attacks could have succeeded.")
        if self.counted and (untestable := self.statuses.count("untestable")):
            sentences.append(
                f"UNTESTABLE: {untestable} of {len(self.statuses)} targets, which the original never leaks."
            )
        return " ".join(sentences)

    def _named(self, role: Role) -> set[int]:
        return {index for outcome in self.outcomes[role] for index in outcome.named}
