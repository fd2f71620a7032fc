"""doctor, --dry-run and fetch."""

import errno
import json
import os
import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import needs_gpu
from helpers import QUICK, no_network, sdu_process

from sdu.cli import container
from sdu.engine.gpu import Gpu, NoGpu, probe_gpu
from sdu.engine.sources import find_model
from sdu.experiments import preflight
from sdu.experiments.profile import load_profile

GB = 10**9
A10 = Gpu(name="A10", cuda="13.0", has_bfloat16=True, free_bytes=23 * GB, total_bytes=24 * GB)


@pytest.fixture
def paper_hub(hub, shared, tiny_folder):
    """The paper's inputs by name, with the sizes of its models."""
    profile = load_profile("paper")
    hub.publish(profile.data.source, shared / "data/tofu")
    for role, name in profile.model_names().items():
        hub.publish(name, tiny_folder, parameters=7_615_616_512 if role == "paraphraser" else 1_235_814_400)
    return hub


@pytest.fixture
def doctor(sdu, paper_hub, monkeypatch):
    def run(*arguments, gpu=A10, disk=100 * GB):
        monkeypatch.setattr(preflight, "probe_gpu", lambda: gpu)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))
        outcome = sdu("doctor", "--json", *arguments)
        assert outcome.status == (2 if outcome.json["failures"] else 0)
        return {check["name"]: check for check in outcome.json["checks"] if check["status"] != "ok"}

    return run


def test_a_fit_machine_passes_and_nothing_is_written(doctor, paper_hub, tmp_path):
    assert doctor() == {}
    assert not [request for request in paper_hub.requests if request.startswith("GET") and "/resolve/" in request]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("gpu", "name", "status", "remedy"),
    [
        (NoGpu(cause="no_driver", detail="no driver"), "GPU and driver", "FAIL", "--gpus all"),
        (NoGpu(cause="unusable", detail="driver too old"), "GPU and driver", "FAIL", "580.65.06"),
        (NoGpu(cause="cpu_build", detail="CPU build"), "GPU and driver", "FAIL", "CUDA build of torch"),
        (A10.model_copy(update={"has_bfloat16": False}), "bfloat16", "FAIL", "Ampere"),
        (A10.model_copy(update={"free_bytes": 11 * GB, "total_bytes": 12 * GB}), "GPU memory", "FAIL", "21.3 GB"),
        (A10.model_copy(update={"free_bytes": 11 * GB}), "GPU memory", "FAIL", "Stop what else"),
        (A10.model_copy(update={"free_bytes": 16 * GB}), "GPU memory", "tight", "micro_batch_tokens"),
    ],
)
def test_each_fault_of_a_gpu_has_its_remedy(doctor, sdu, gpu, name, status, remedy):
    ((found_name, found),) = doctor(gpu=gpu).items()
    assert (found_name, found["status"]) == (name, status)
    assert remedy in found["remedy"]
    if status == "FAIL":
        assert remedy in sdu("reproduce").error


def test_disk_is_weighed_against_the_weights_that_a_run_holds(doctor):
    assert doctor(disk=3 * GB) == {}
    assert "needs 2.5 GB" in doctor(disk=2 * GB)["disk"]["detail"]
    assert "needs 14.9 GB" in doctor("--keep-weights", disk=3 * GB)["disk"]["detail"]


def test_every_failure_is_listed_at_once(doctor, paper_hub, tmp_path):
    del paper_hub.repositories["Qwen/Qwen2.5-7B-Instruct"]
    (tmp_path / "notes.txt").touch()
    found = doctor("--out", tmp_path, "--tofu", "nowhere", gpu=NoGpu(cause="no_driver", detail=""))
    assert list(found) == ["GPU and driver", "run folder", "tofu", "paraphraser"]


def test_a_folder_that_cannot_be_written_is_found_first(doctor, sdu, monkeypatch):
    def read_only(dir):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr("sdu.runs.folder.TemporaryFile", read_only)
    assert list(doctor()) == ["run folder", "temporary folder", "cache"]
    assert "Read-only file system. Choose another with --out" in sdu("reproduce", "--smoke").error


def test_without_a_gpu_the_run_stops_before_it_asks_the_hub(sdu, hub, tmp_path):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert "--profile small, --profile smoke" in sdu("reproduce").error
    assert (list(tmp_path.iterdir()), hub.requests) == ([], [])


@needs_gpu
def test_a_real_gpu_is_found():
    gpu = probe_gpu()
    assert 0 < gpu.free_bytes <= gpu.total_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="torch has another OpenMP elsewhere")
def test_a_commands_threads_spin_briefly(monkeypatch, tmp_path):
    """OpenMP reads this once, as it loads, so only its own word shows that it was set in time."""
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    finished = sdu_process("doctor", "--smoke", "--out", tmp_path / "run", environment={"OMP_DISPLAY_ENV": "verbose"})
    assert "GOMP_SPINCOUNT = '3000'" in finished.stderr


def test_a_dry_run_lists_what_the_real_run_does(sdu, smoke, tmp_path):
    planned = {
        stage["name"]: stage["work"] for stage in sdu("reproduce", "--smoke", "--dry-run", "--json").json["stages"]
    }
    done = json.loads((smoke[0] / "manifest.json").read_text())["stages"]
    assert list(planned) == [stage["name"] for stage in done]
    for stage in done:
        if steps := json.loads((smoke[0] / stage["file"]).read_text()).get("steps"):
            assert f"{len(steps)} steps" in planned[stage["name"]]
    assert not list(tmp_path.iterdir())


def test_a_dry_run_of_the_paper_needs_no_gpu_and_downloads_nothing(sdu, paper_hub, tmp_path, tiny_folder):
    plan = sdu("reproduce", "--dry-run", "--json").json
    work = {stage["name"]: stage["work"] for stage in plan["stages"]}
    assert work["npo-42/unlearn"] == "250 steps on 400 rows"
    assert work["npo_diversified-42/unlearn"] == "at most 280 steps on 460 rows"
    assert plan["inputs"][1]["download_bytes"] == sum(file.stat().st_size for file in tiny_folder.iterdir())
    assert "Downloads in all: " in sdu("reproduce", "--dry-run").out
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", ["paper", "small"])
def test_a_plan_counts_the_rows_that_tofu_has(tofu, name):
    def sizes(corpus):
        return list(
            map(len, (corpus.forget, corpus.retain, corpus.targets, corpus.relearning, *dict(corpus.utility).values()))
        )

    wanted = load_profile(name).data
    assert sizes(wanted.outline()) == sizes(tofu.corpus(wanted))


def test_after_a_fetch_a_run_opens_no_connection(sdu, paper_hub, tmp_path):
    """The paper's two checkpoints have no pinned revision, which is the hard case."""
    assert sdu("fetch").status == 0
    fewer = [*QUICK, "device=cpu", "data.rows_per_author=1", "data.general_rows=1", "unlearn.steps=1"]
    arguments = ["reproduce", "--json", "--out", tmp_path / "run", *(f"--set={setting}" for setting in fewer)]
    finished = sdu_process(*arguments, prelude=no_network, environment=paper_hub.environment)
    assert finished.returncode == 1, finished.stderr  # random weights fail the claims
    assert not [change for change in json.loads(finished.stdout)["changes"] if "published" in change]


def test_a_branch_is_followed_until_it_is_fetched(sdu, hub, tiny_folder, tmp_path):
    def push(note):
        (folder / "notes.json").write_text(note)
        hub.publish("me/model", folder)
        return hub.repositories["me/model"][0]

    def fetch():
        assert sdu("fetch", "--smoke", settings=["models.paraphraser=me/model"]).status == 0

    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    assert push("1") == find_model("me/model").version
    assert (second := push("2")) == find_model("me/model").version
    fetch()
    third = push("3")
    assert find_model("me/model").version == second
    fetch()
    assert find_model("me/model").version == third


def test_a_mirrors_endless_timeouts_do_not_stop_a_download(hub, tiny_folder):
    hub.publish("me/model", tiny_folder)
    endless = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
    fetch = sdu_process("fetch", "--smoke", "--set=models.paraphraser=me/model", environment=hub.environment | endless)
    assert fetch.returncode == 0, fetch.stderr
    (config,) = Path(hub.environment["HF_HOME"]).rglob("config.json")
    assert config.read_text() == (tiny_folder / "config.json").read_text()


def test_a_download_that_was_cut_off_is_finished(hub, tiny_folder):
    hub.publish(name := f"me/model@{'a' * 40}", tiny_folder)
    (weights := find_model(name).folder / "model.safetensors").unlink()
    assert find_model(name).folder / weights.name == weights
    assert weights.exists()


def test_a_container_with_no_mount_says_how_to_resume_and_copy_out(monkeypatch):
    inside, mounted = Path("/no such/run"), Path("/dev/run")
    assert container.how_to_copy_out(inside) == []
    monkeypatch.setenv("SDU_CONTAINER", "1")
    assert f"docker cp '{socket.gethostname()}:/no such/run' ." in container.how_to_copy_out(inside)[0]
    assert f"docker start --attach {socket.gethostname()}" in container.how_to_resume(mounted, inside)[0]
    assert container.how_to_copy_out(mounted) == container.how_to_resume(mounted, None) == []
