import re

import pytest

from sdu.cli.progress import PlainProgress
from sdu.runs.stages import StageTiming


@pytest.fixture
def estimates(capsys, monkeypatch):
    monkeypatch.setattr("sdu.cli.progress.time.monotonic", lambda: 0.0)

    def after_each(*stages):
        progress = PlainProgress()
        progress.planned([kind for kind, _ in stages])
        for kind, seconds in stages:
            progress.started(kind)
            progress.finished(StageTiming(name=kind, file="", seconds=seconds, reused=False), "")
        return ["".join(re.findall(r"about (\S+) left", line)) for line in capsys.readouterr().err.splitlines()]

    return after_each


def test_the_time_left_follows_only_the_kinds_of_stage_still_to_come(estimates):
    found = estimates(("learn", 900), ("npo", 120), ("whp", 60), ("npo", 180), ("whp", 60))
    assert found == ["", "", "0:03:00", "0:01:00", ""]


def test_a_long_opening_stage_that_recurs_once_does_not_stand_for_all_the_rest(estimates):
    found = estimates(*[("learn", 1200), ("leak", 60)] * 2, *[("npo", 120), ("leak", 60)] * 2)
    assert found[:4] == ["", "0:34:30", "0:05:00", "0:04:00"]
