"""Runs a study, or whatever of it the run folder does not hold yet."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdu.errors import SduError
from sdu.experiments.inputs import find_inputs
from sdu.experiments.lab import Lab
from sdu.experiments.preflight import comfortable_memory, require_fit
from sdu.experiments.study.design import Design, design
from sdu.experiments.study.on_ray import Cluster, connect, require_ray
from sdu.experiments.study.settings import Study
from sdu.experiments.study.work import Brief, Done, Worker
from sdu.runs.evidence import Measurement
from sdu.runs.folder import open_run
from sdu.runs.manifest import MANIFEST_FILE, SETTINGS_FILE, Environment, Manifest
from sdu.runs.results import FORMAT, MODEL_UTILITY, RELEARN_RATE, RESULTS_FILE, leak_metric, read_record
from sdu.runs.stages import Observer, Silent, Stage, StageTiming
from sdu.runs.study import RELEARN_PEAK, Measure, StudyResults, StudyRow, held_out_metric

_PROCESS_BYTES = 2**30  # Python and its libraries


class _WithinTasks(Silent):
    """A study counts tasks. Of the stages within them it shows only the one under way."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def started(self, name: str) -> None:
        self._observer.started(name)

    def advanced(self, activity: str, done: int, total: int) -> None:
        self._observer.advanced(activity, done, total)

    def note(self, message: str) -> None:
        self._observer.note(message)


def plan(study: Study, out: Path, observer: Observer) -> list[Stage[Any]]:
    """The stages of a study from its start. Nothing is read or written."""
    tasks = design(Lab.idle(study, out, observer), study).tasks
    return [stage for task in tasks.values() for stage in task.stages]


def run_study(
    study: Study,
    out: Path,
    observer: Observer,
    *,
    tofu: Path | None = None,
    ray: str | None = None,
    keep_weights: bool = False,
) -> StudyResults:
    """`ray` is "local", or the address of a cluster. Without it, everything runs in this process."""
    if ray is not None:
        require_ray()
    if ray in (None, "local"):  # a cluster's driver needs no GPU
        require_fit(study, out, tofu, keep_weights, observer)
    with open_run(out, study.folder_kind) as folder, ExitStack() as stack:
        inputs = find_inputs(study, tofu)
        models = {role: replace(files, folder=files.folder.absolute()) for role, files in inputs.models.items()}
        brief, cluster = Brief(study, replace(inputs, models=models), out.absolute(), keep_weights), None
        if ray is not None:
            stack.enter_context(connect(ray))
            cluster = Cluster(brief, _threads(), comfortable_memory(study, tofu) + _PROCESS_BYTES)
            observer.note(f"On Ray, {cluster.places} at a time")
        environment = (cluster or brief).environment()
        _note_a_change(out, environment, observer)
        worker = Worker(brief, environment, _WithinTasks(observer))
        tasks = worker.design.tasks
        observer.planned([task.kind for task in tasks.values()], cluster.places if cluster else 1)

        finished: dict[str, Done] = {}
        for name, done in cluster.run(worker.design, environment) if cluster else _in_process(worker):
            if done.failure and tasks[name].goals == worker.design.lasting:
                raise SduError(done.failure)  # there is nothing to unlearn from
            finished[name] = done
            _tell(observer, name, done)
        worker.tidy()

        results = StudyResults(
            format=FORMAT,
            profile=study.name,
            changes=study.changes() + inputs.changes,
            seeds=list(study.seeds),
            keywords=[target.keyword for target in inputs.corpus.targets],
            arms={name: study.described(name) for name in study.arms},
            baseline=study.baseline_arm,
            confidence=study.confidence,
            measures=_measures(study),
            rows=list(_rows(worker.design, finished)),
        )
        timings = [timing for name in tasks for timing in finished[name].timings]
        folder.write(SETTINGS_FILE, study)
        folder.write(MANIFEST_FILE, Manifest(environment=environment, inputs=inputs.versions, stages=timings))
        folder.write(RESULTS_FILE, results)
    return results


def _note_a_change(out: Path, environment: Environment, observer: Observer) -> None:
    """Going from one process to Ray changes the thread count, which is easy to overlook."""
    with suppress(SduError):  # no run has finished here
        if (before := read_record(out / MANIFEST_FILE, Manifest).environment) != environment:
            change = (
                f"on {before.device}, not {environment.device}"
                if before.device != environment.device
                else "with other software"
            )
            observer.note(f"{out} was last run {change}. Sums may be rounded differently, so that work is not reused.")


def _threads() -> int:
    """Of each run on Ray. Runs side by side use cores better than threads do."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(given)) if given.isdecimal() else 1


def _in_process(worker: Worker) -> Iterator[tuple[str, Done]]:
    finished: dict[str, Done] = {}
    for name, task in worker.design.tasks.items():
        finished[name] = worker.do(name, [finished[needed] for needed in task.needs])
        yield name, finished[name]


def _tell(observer: Observer, name: str, done: Done) -> None:
    reused = not done.failure and all(timing.reused for timing in done.timings)
    timing = StageTiming(name=name, file="", seconds=sum(timing.seconds for timing in done.timings), reused=reused)
    metrics = Measurement(metrics=done.row.metrics).summary if done.row else ""
    observer.finished(timing, f"FAILED: {done.failure}" if done.failure else metrics)


def _measures(study: Study) -> list[Measure]:
    own = [held_out_metric(study.held_out.k), RELEARN_PEAK]
    papers = [*(leak_metric(study.leak.k, temperature) for temperature in study.leak.temperatures), RELEARN_RATE]
    return [
        *(Measure(metric=metric, margin=study.margins.leak) for metric in own),
        Measure(metric=MODEL_UTILITY, margin=study.margins.utility, higher_is_better=True),
        *(Measure(metric=metric, margin=study.margins.leak) for metric in papers),
    ]


def _rows(design: Design, finished: Mapping[str, Done]) -> Iterator[StudyRow]:
    for name, task in design.tasks.items():
        if subject := task.subject:
            yield finished[name].row or StudyRow(
                condition=subject.condition, seed=subject.seed, metrics={}, evidence={}, failure=finished[name].failure
            )
