"""Progress on standard error: bars on a terminal, plain lines in a log."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from sdu.cli.terminal import console, plain
from sdu.runs.stages import Observer, StageTiming

_SECONDS_BETWEEN_LINES = 30


class PlainProgress:
    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._kinds: Sequence[str] = []
        self._at_once = 1
        self._finished = 0
        self._seconds: dict[str, list[float]] = defaultdict(list)  # by kind of stage
        self._stage = self._activity = ""
        self._stage_start = self._last_line = time.monotonic()
        self._activity_start = (self._stage_start, 0)  # when it was first heard of, and how far it was

    def planned(self, kinds: Sequence[str], at_once: int = 1) -> None:
        self._kinds, self._at_once = kinds, at_once

    def started(self, name: str) -> None:
        self._stage, self._activity = name, ""
        self._stage_start = self._last_line = time.monotonic()

    def advanced(self, activity: str, done: int, total: int) -> None:
        now = time.monotonic()
        if activity != self._activity or done <= self._activity_start[1]:
            self._activity, self._activity_start = activity, (now, done)
        start, done_at_start = self._activity_start
        left = (now - start) / (done - done_at_start) * (total - done) if done > done_at_start else None
        self._show(f"{self._stage}: {activity}", done, total, _time_left(left))

    def finished(self, timing: StageTiming, summary: str) -> None:
        if not timing.reused:
            self._seconds[self._kinds[self._finished]].append(timing.seconds)
        self._finished += 1
        self._stage_start = time.monotonic()
        outcome = "reused" if timing.reused else f"{timing.seconds:.1f} s"
        left = "" if timing.reused else self._run_time_left()
        self.note(f"[{self._finished}/{len(self._kinds)}] {timing.name}: {outcome}{left and ', '}{left}")
        if summary:
            self.note(f"  {summary}")

    def note(self, message: str) -> None:
        self._console.print(plain(message), soft_wrap=True)

    def _show(self, label: str, done: int, total: int, left: str) -> None:
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.note(f"  {label} {done}/{total}{left and ', '}{left}")

    def _run_time_left(self) -> str:
        """Each stage is taken to last as long as others of its kind did, or else as the timed ones still to come.

        A run opens with its longest stages, which teach the models, so there is no estimate until those timed
        speak for half of what is to come.
        """
        to_come = self._kinds[self._finished :]
        usual = {kind: fmean(seconds) for kind, seconds in self._seconds.items()}
        timed = [usual[kind] for kind in to_come if kind in usual]
        if not timed or 2 * len(timed) < len(to_come):
            return ""
        average = fmean(timed)
        current, *later = (usual.get(kind, average) for kind in to_come)
        return _time_left(max(0, current - (time.monotonic() - self._stage_start)) + sum(later) / self._at_once)


class _BarProgress(PlainProgress):
    def __init__(self) -> None:
        super().__init__()
        label, left = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[left]}"))
        self.bars = Progress(label, BarColumn(), MofNCompleteColumn(), left, console=self._console, transient=True)
        self._run_bar = self.bars.add_task("all stages", left="", visible=False)
        self._stage_bar = self.bars.add_task("", left="")

    def planned(self, kinds: Sequence[str], at_once: int = 1) -> None:
        super().planned(kinds, at_once)
        self.bars.update(self._run_bar, total=len(kinds), visible=True)

    def started(self, name: str) -> None:
        super().started(name)
        self.bars.start()  # not before, or it would fight with the bars of downloads
        self._show(name, 0, 1, "")

    def _show(self, label: str, done: int, total: int, left: str) -> None:
        self.bars.update(self._stage_bar, description=label, completed=done, total=total, left=left)
        self.bars.update(self._run_bar, completed=self._finished, left=self._run_time_left())


@contextmanager
def show_progress() -> Iterator[Observer]:
    from huggingface_hub.utils.tqdm import disable_progress_bars
    from transformers.utils import logging

    # Of the libraries' own bars only those of downloads are wanted, and only on a terminal.
    logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    if not console(stderr=True).is_terminal:
        disable_progress_bars()
        yield PlainProgress()
        return
    observer = _BarProgress()
    try:
        yield observer
    finally:
        observer.bars.stop()


def _time_left(seconds: float | None) -> str:
    return "" if seconds is None else f"about {timedelta(seconds=round(seconds))} left"
