"""`sdu study` on a real local Ray."""

import ipaddress
import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from helpers import study_of

from sdu.errors import SduError
from sdu.experiments.inputs import outline_inputs
from sdu.experiments.study.settings import load_study
from sdu.experiments.study.work import Brief

# Ray then starts two workers on any machine.
ON_TWO_CORES = "import multiprocessing; multiprocessing.cpu_count = lambda: 2; from sdu.cli import main; main()"


def wait_for(find, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def doing(driver, prefixes):
    """Ray's processes that are doing a task of such a name."""
    found = []
    for process in driver.children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).removeprefix("ray::").startswith(prefixes)
    return found


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for it")
def test_ray_gives_the_numbers_of_one_process_although_the_driver_and_then_a_worker_are_killed(sdu, models, tmp_path):
    settings = [part for setting in study_of(models) for part in ("--set", setting)]
    arguments = ["study", "--smoke", "--arm", "diversified", "--arm", "mining", *settings]
    stages, log = tmp_path / "ray/stages", tmp_path / "log"

    def start():
        command = [sys.executable, "-c", ON_TWO_CORES, *arguments, "--ray", "local", "--out", "ray"]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "RAY_USAGE_STATS_ENABLED": "1"}
        with log.open("w") as stream:
            return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=stream, env=environment)

    driver = start()
    try:
        first_run = wait_for(lambda: list(stages.glob("*-[12]/recovery-*")))[0].parent.name
        children, listening, reporting = driver.children(recursive=True), set(), set()
        for process in (driver, *children):
            with suppress(psutil.NoSuchProcess):
                listening |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
                reporting.add(process.environ().get("RAY_USAGE_STATS_ENABLED") if process in children else None)
    finally:
        driver.kill()
    assert {ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in listening} == {True}
    assert reporting - {None} == {"0"}
    wait_for(lambda: all(map(is_gone, children)))
    assert not (tmp_path / "ray/results.json").exists()
    finished = {file: file.stat().st_mtime_ns for file in stages.glob("*/*.json")}

    driver = start()
    try:
        wait_for(lambda: doing(driver, ("npo-", "diversified-", "mining-")))[0].kill()
        assert driver.wait(300) == 0, log.read_text()
    finally:
        with suppress(psutil.NoSuchProcess):
            driver.kill()
    assert "On Ray, 2 at a time" in log.read_text()
    assert f"{first_run}: reused" in log.read_text()
    assert finished == {file: file.stat().st_mtime_ns for file in finished}

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert sdu(*arguments, "--out", "here").status == 0
    finally:
        torch.set_num_threads(threads)
    results = (tmp_path / "ray/results.json").read_text()
    assert (tmp_path / "here/results.json").read_text() == results
    assert len({row["metrics"]["keyword_log_prob"] for row in json.loads(results)["rows"]}) > 4


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_worker_that_cannot_see_the_run_folder_says_so(tmp_path):
    study = load_study("smoke")
    with pytest.raises(SduError, match="A worker cannot see"):
        Brief(study, outline_inputs(study), tmp_path, keep_weights=False).environment()


def test_without_ray_the_remedy_is_named(sdu, monkeypatch):
    monkeypatch.setattr("sdu.experiments.study.on_ray.find_spec", lambda name: None)
    assert "ray extra" in sdu("study", "--smoke", "--ray", "local").error
