import re

from sdu.cli.progress import PlainProgress
from sdu.runs.stages import StageTiming


def test_the_time_left_follows_only_the_kinds_of_stage_still_to_come(capsys, monkeypatch):
    monkeypatch.setattr("sdu.cli.progress.time.monotonic", lambda: 0.0)
    stages = [("learn", 900), ("npo", 120), ("whp", 60), ("npo", 180), ("whp", 60)]
    progress = PlainProgress()
    progress.planned([kind for kind, _ in stages])
    for kind, seconds in stages:
        progress.started(kind)
        progress.finished(StageTiming(name=kind, file="", seconds=seconds, reused=False), "")
    estimates = [re.findall(r"about (\S+) left", line) for line in capsys.readouterr().err.splitlines()]
    assert estimates == [[], ["0:06:00"], ["0:03:00"], ["0:01:00"], []]
