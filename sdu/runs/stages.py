"""Stages of work, each stored under a key of everything that it depends on, and so done only once."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TextIO

from sdu.errors import SduError
from sdu.hashing import fingerprint
from sdu.runs.evidence import Evidence, TrainingLog
from sdu.runs.folder import RunFolder
from sdu.runs.results import read_record
from sdu.schema import Record


@dataclass(frozen=True, eq=False)
class Stage[Output: Evidence]:
    subject: str  # such as "npo-42"
    kind: str  # such as "leak". What follows a dot tells apart stages that are alike.
    shape: type[Output]
    inputs: object  # all that `compute` reads, apart from the outputs of `needs`
    needs: Sequence["Stage[Any]"]
    compute: Callable[[], Output]
    work: str  # how much it does, for a reader

    @property
    def name(self) -> str:
        return f"{self.subject}/{self.kind}"

    @property
    def makes_weights(self) -> bool:
        return issubclass(self.shape, TrainingLog)


class StageTiming(Record):
    name: str
    file: str
    seconds: float  # spent in this run
    reused: bool


class Observer(Protocol):
    def planned(self, kinds: Sequence[str], at_once: int = 1) -> None: ...
    def started(self, name: str) -> None: ...
    def advanced(self, activity: str, done: int, total: int) -> None: ...
    def finished(self, timing: StageTiming, summary: str) -> None: ...
    def note(self, message: str) -> None: ...


class Silent:
    def planned(self, kinds: Sequence[str], at_once: int = 1) -> None: ...
    def started(self, name: str) -> None: ...
    def advanced(self, activity: str, done: int, total: int) -> None: ...
    def finished(self, timing: StageTiming, summary: str) -> None: ...
    def note(self, message: str) -> None: ...


class Runner:
    """`environment` stands for what every stage depends on: the code, the libraries and the machine."""

    def __init__(self, folder: RunFolder, environment: object, observer: Observer, keep_weights: bool) -> None:
        self._folder = folder
        self._environment = environment
        self._observer = observer
        self._keep_weights = keep_weights
        self._outputs: dict[Stage[Any], Any] = {}
        self._keys: dict[Stage[Any], str] = {}

    def run(self, goals: Iterable[Stage[Any]]) -> list[StageTiming]:
        plan = in_order(goals)
        self._observer.planned([stage.kind.partition(".")[0] for stage in plan])
        timings = self.run_part(plan)
        self.drop_weights()
        return timings

    def run_part(self, goals: Iterable[Stage[Any]], spared: Collection[Stage[Any]] = ()) -> list[StageTiming]:
        """Other processes may be doing other parts meanwhile, and using the weights of `spared`."""
        plan = in_order(goals)
        last_use = {needed: position for position, stage in enumerate(plan) for needed in _with_needs(stage)}
        timings = []
        for position, stage in enumerate(plan):
            self._observer.started(stage.name)
            start = time.monotonic()
            reused = self._load(stage)
            if not reused:
                self._compute(stage)
            if stage.makes_weights and self._keep_weights:
                self.weights(stage)
                self._folder.keep_weights(self._weights_name(stage))
            for needed in set(_with_needs(stage)).difference(spared):
                if needed.makes_weights and last_use[needed] == position:
                    self._folder.drop_weights(self._weights_name(needed))
            seconds = round(time.monotonic() - start, 2)
            timings.append(StageTiming(name=stage.name, file=self.file(stage), seconds=seconds, reused=reused))
            self._observer.finished(timings[-1], self.output(stage).summary)
        return timings

    def drop_weights(self, spared: Collection[Stage[Any]] = ()) -> None:
        """Also any that an unfinished run with other settings left."""
        self._folder.drop_other_weights(list(map(self._weights_name, spared)))

    def discard(self, stage: Stage[Any]) -> None:
        """Drops the weights of a stage, if it has run."""
        if stage in self._outputs:
            self._folder.drop_weights(self._weights_name(stage))

    def ensure[Output: Evidence](self, stage: Stage[Output]) -> Output:
        """Does a stage that needs no other, and on which the plan of the run depends."""
        if not self._load(stage):
            self._observer.started(stage.name)
            self._compute(stage)
        self._observer.note(f"{stage.name}: {self.output(stage).summary}")
        return self.output(stage)

    def output[Output: Evidence](self, stage: Stage[Output]) -> Output:
        return self._outputs[stage]

    def file(self, stage: Stage[Any]) -> str:
        return f"stages/{stage.name}-{self._key(stage)}.json"

    def outputs_log(self, stage: Stage[Any]) -> AbstractContextManager[TextIO]:
        """Beside the stage's file, for more generations than it should hold."""
        return self._folder.writing(f"{self.file(stage)}l")

    def save_weights(self, stage: Stage[Any], save: Callable[[Path], None]) -> None:
        self._folder.cache_weights(self._weights_name(stage), save)

    def weights(self, stage: Stage[Any]) -> Path:
        """The folder of a finished training stage's model, which is trained again if it was dropped."""
        name = self._weights_name(stage)
        if folder := self._folder.find_weights(name):
            return folder
        self._observer.note(f"{stage.name}: its weights were dropped or have been altered, so it runs again")
        scored = self.output(stage)
        self._compute(stage)
        if self.output(stage) != scored:
            raise SduError(
                f"{stage.name} gave other weights than it did before, so this machine's arithmetic does not "
                "repeat. Run the same command again to score the new weights."
            )
        return self.weights(stage)

    def _key(self, stage: Stage[Any]) -> str:
        # What it needs counts by content, so a change that makes no difference there goes no further.
        if stage not in self._keys:
            needs = [
                (self.output(needed), self._key(needed) if needed.makes_weights else None) for needed in stage.needs
            ]
            self._keys[stage] = fingerprint(self._environment, stage.inputs, needs)[:16]
        return self._keys[stage]

    def _weights_name(self, stage: Stage[Any]) -> str:
        return f"{stage.subject}-{self._key(stage)}"

    def _load(self, stage: Stage[Any]) -> bool:
        path = self._folder.path / self.file(stage)
        if path.exists():
            try:
                self._outputs[stage] = read_record(path, stage.shape)
            except SduError as error:
                self._observer.note(f"{error} The stage runs again.")
        return stage in self._outputs

    def _compute(self, stage: Stage[Any]) -> None:
        try:
            self._outputs[stage] = stage.compute()
        except Exception as error:
            error.add_note(stage.name)
            raise
        self._folder.write(self.file(stage), self._outputs[stage])


def in_order(goals: Iterable[Stage[Any]]) -> list[Stage[Any]]:
    """The goals, each after what it needs."""
    return list(dict.fromkeys(stage for goal in goals for stage in _with_needs(goal)))


def _with_needs(stage: Stage[Any]) -> list[Stage[Any]]:
    return [*(earlier for needed in stage.needs for earlier in _with_needs(needed)), stage]
