import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from fake_hub import serve_hub
from filelock import FileLock
from helpers import no_network, sdu_process, write_csv
from huggingface_hub import constants

from sdu import cli
from sdu.data.generated import generate_corpus
from sdu.data.tofu import load_tofu
from sdu.engine.device import deterministic
from sdu.engine.load import load_model
from sdu.engine.settings import Runtime, TinyLlama
from sdu.engine.tiny import new_tiny_model


@pytest.fixture(scope="session", autouse=True)
def _as_the_commands_run():
    with deterministic():
        yield


@pytest.fixture(scope="session")
def shared():
    """Other people's data and reference results, which are kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"needs TOFU and the reference results in {folder}")
    return folder


@pytest.fixture(scope="session")
def tofu(shared):
    return load_tofu(shared / "data/tofu")


@pytest.fixture(scope="session")
def corpus():
    return generate_corpus()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, corpus):
    model = new_tiny_model(TinyLlama(hidden_size=64, layers=2, vocabulary=400), corpus.forget, Runtime(), seed=0)
    folder = tmp_path_factory.mktemp("tiny")
    model.save(folder)
    return folder


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def load_tiny(tiny_folder, device):
    return lambda **runtime: load_model(tiny_folder, Runtime(device=device, **runtime))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def error(self):
        """The one message of a refused or broken-off run."""
        assert self.status == 2, self.out + self.err
        assert "Traceback" not in self.err
        (message,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        return message

    @property
    def computed(self):
        """The stages that were not reused."""
        lines = [line.split("] ")[1] for line in self.err.splitlines() if line.startswith("[")]
        return {line.split(":")[0] for line in lines if not line.endswith("reused")}


@pytest.fixture
def sdu(monkeypatch, capsys, tmp_path):
    """The command line, in this process and in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    # Drawing takes a second a run. The real smoke run does it, and test_report.py looks at the result.
    monkeypatch.setattr("sdu.report.publish.draw", lambda chart, labels: {"svg": b""})

    def run(*arguments, settings=()):
        overrides = [part for setting in settings for part in ("--set", setting)]
        monkeypatch.setattr(sys, "argv", ["sdu", *map(str, arguments), *overrides])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return Outcome(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hugging Face Hub on loopback, and an empty cache."""
    with serve_hub() as served:
        served.environment = {"HF_ENDPOINT": served.url, "HF_HOME": str(tmp_path / "hf")}
        monkeypatch.setattr(constants, "ENDPOINT", served.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", served.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "hf/assets"))
        yield served


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """One real smoke run, in a process that dies if it opens a connection. All workers share it, so only read it."""
    own = tmp_path_factory.getbasetemp()
    common = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    run, outcome = common / "smoke", common / "smoke.json"
    with FileLock(common / "smoke.lock"):
        if not outcome.exists():
            finished = sdu_process("reproduce", "--smoke", "--keep-weights", "--out", run, prelude=no_network)
            outcome.write_text(json.dumps([finished.returncode, finished.stdout, finished.stderr]))
    return run, Outcome(*json.loads(outcome.read_text()))


@pytest.fixture
def smoke_copy(smoke, tmp_path):
    return Path(shutil.copytree(smoke[0], tmp_path / "run"))


@pytest.fixture(scope="session")
def models(smoke):
    """By name, the smoke run's models: the original knows every target, and the retain-only model none."""
    return {folder.name.rpartition("-")[0]: folder for folder in (smoke[0] / "models").iterdir()}


@pytest.fixture
def files(corpus, tmp_path):
    """The smoke corpus as a user's files, in the folder that `sdu` runs in."""
    write_csv(tmp_path / "targets.csv", corpus.targets[:6])
    write_csv(tmp_path / "retain.csv", corpus.relearning)
