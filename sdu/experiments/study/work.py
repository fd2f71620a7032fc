"""Does one task of a study, here or on a worker. All that two tasks share is the run folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from sdu.engine.device import describe, deterministic
from sdu.errors import SduError, first_line
from sdu.estimates import leak_at_k
from sdu.experiments.inputs import Inputs
from sdu.experiments.lab import Lab
from sdu.experiments.study.design import Task, design
from sdu.experiments.study.settings import Study
from sdu.runs.evidence import Leakage, Paraphrases
from sdu.runs.folder import RunFolder, folder_kind
from sdu.runs.manifest import Environment, current_environment
from sdu.runs.results import RELEARN_RATE, leak_metric
from sdu.runs.stages import Observer, Runner, StageTiming, in_order
from sdu.runs.study import RELEARN_PEAK, HeldOutLeakage, Recovery, StudyRow, held_out_metric


@dataclass(frozen=True)
class Done:
    timings: Sequence[StageTiming] = ()
    row: StudyRow | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Brief:
    """All that a worker is told. Stages cannot be sent, so it designs the study again."""

    study: Study
    inputs: Inputs
    out: Path
    keep_weights: bool

    def for_seed(self, seed: int | None) -> Self:
        """No task needs another seed's, and designing them all for each would take quadratic time."""
        return replace(self, study=self.study.model_copy(update={"seeds": () if seed is None else (seed,)}))

    def environment(self) -> Environment:
        """Of the process that calls this, once it is seen to have the study's files."""
        if folder_kind(self.out) != self.study.folder_kind:
            raise SduError(f"A worker cannot see {self.out}. Choose a folder that every node has, with --out.")
        for role, model in self.inputs.models.items():
            if not model.folder.is_dir():
                raise SduError(f"A worker cannot see the {role} model, {model.folder}. Put HF_HOME on shared storage.")
        return current_environment(describe(self.study.device))


class Worker:
    def __init__(self, brief: Brief, environment: Environment, observer: Observer) -> None:
        self._study = brief.study
        self._runner = Runner(RunFolder(brief.out), environment, observer, brief.keep_weights)
        self.design = design(Lab(brief.study, brief.inputs, self._runner, observer.advanced), brief.study)

    def do(self, name: str, needed: Sequence[Done]) -> Done:
        """A fault is the task's result, unless it is the disk's, which would fail every other task too."""
        task, lasting = self.design.tasks[name], self.design.lasting
        for other, done in zip(task.needs, needed, strict=True):
            if done.failure:
                return Done(failure=f"it needs {other}, which failed: {done.failure}")
        try:
            with deterministic():
                timings = self._runner.run_part(task.goals, lasting)
                if task.goals == lasting:  # if its weights were deleted, they are trained once, and not by every task
                    self._runner.weights(*lasting)
        except OSError:
            raise
        except Exception as error:
            for stage in task.stages:  # or an arm that fails on every seed would fill the disk
                if stage.makes_weights and stage not in lasting:
                    self._runner.discard(stage)
            cause = str(error) if isinstance(error, SduError) else f"{type(error).__name__}: {first_line(error)}"
            return Done(failure=": ".join([*getattr(error, "__notes__", [])[:1], cause]))
        own = {self._runner.file(stage) for stage in task.stages}
        return Done([timing for timing in timings if timing.file in own], self._row(task))

    def tidy(self) -> None:
        self._runner.drop_weights(self.design.lasting)

    def _row(self, task: Task) -> StudyRow | None:
        if (subject := task.subject) is None:
            return None
        metrics, evidence = subject.findings(self._runner, task.goals)
        evidence |= {s.kind: self._runner.file(s) for s in in_order(task.goals) if s.shape is Paraphrases}
        by_target: dict[str, list[float]] = {}
        for stage in task.goals:
            match found := self._runner.output(stage):
                case Leakage():
                    k = self._study.leak.k
                    for attack in found.attacks:
                        rate = leak_at_k(sum(attack.leaked), len(attack.leaked), k)
                        by_target.setdefault(leak_metric(k, attack.temperature), []).append(rate)
                case HeldOutLeakage():
                    by_target[held_out_metric(found.k)] = found.leaked_within(found.k)
                case Recovery():
                    by_target[RELEARN_PEAK] = found.peak.shares
                    by_target[RELEARN_RATE] = [float(attack.leaked[0]) for attack in found.attacks]
        return StudyRow(
            condition=subject.condition, seed=subject.seed, metrics=metrics, evidence=evidence, by_target=by_target
        )
