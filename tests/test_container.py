"""The lock, and reproduce.sh against stand-ins for docker, nvidia-smi and Python. docker/check.sh tests the image."""

import csv
import os
import re
import shutil
import subprocess
import tomllib
from itertools import pairwise
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# Each notes its arguments in a file named after the kind of call, and exits as the variable of that name says.
RECORD = r"""printf '%s\0' "$@" >"$CALLS/$kind"; status=${kind}_status; exit "${!status:-0}" """
FAKES = {
    "docker": 'kind=$1; [[ $* == *--entrypoint* ]] && kind=probe; echo "$kind ${SECURITY:-}"; ' + RECORD,
    "nvidia-smi": '[[ $DRIVER ]] || { echo "NVIDIA-SMI has failed"; exit 9; }; echo "$DRIVER"; echo "$DRIVER"',
    "uname": 'echo "${MACHINE:-x86_64}"',
    "python3": """[[ $1 == -c ]] && echo "${RELEASE:-3.14}"
        [[ $2 == venv ]] && mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && cp "${0%/*}/fake-sdu" "$3/bin/sdu"
        [[ $2 == pip ]] || exit 0; kind=pip; """
    + RECORD,
    "fake-sdu": 'pwd -P >"$CALLS/folder"; kind=sdu; ' + RECORD,
}
# Nothing else is on the PATH, so the machine's own Docker is never called.
REAL_TOOLS = ["bash", "cat", "cksum", "cp", "dirname", "git", "id", "mkdir", "readlink", "sed", "sort"]


def entries(name):
    lines = (ROOT / name).read_text().replace("\\\n", "").splitlines()
    return [entry for line in lines if (entry := line.partition("#")[0].strip())]


def test_every_locked_package_is_pinned_and_hashed():
    for entry in entries("docker/requirements.lock"):
        assert re.fullmatch(r"[\w.-]+==[\w.]+( +--hash=sha256:[0-9a-f]{64})+", entry), entry[:80]
    assert "://" not in (ROOT / "docker/requirements.lock").read_text()


def test_the_lock_satisfies_the_project():
    locked = dict(entry.split()[0].split("==") for entry in entries("docker/requirements.lock"))
    wanted = [
        *PROJECT["project"]["dependencies"],
        *PROJECT["project"]["optional-dependencies"]["vllm"],
        *PROJECT["project"]["optional-dependencies"]["ray"],
        *PROJECT["build-system"]["requires"],
        *entries("constraints.txt"),
        *entries("docker/build-requirements.txt"),
    ]
    in_the_image = {"python_version": (ROOT / ".python-version").read_text().strip()}
    assert f"=python:{in_the_image['python_version']}." in (ROOT / "Dockerfile").read_text()
    for requirement in map(Requirement, wanted):
        if requirement.marker and not requirement.marker.evaluate(in_the_image):
            continue
        version = locked.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement} is not locked: run docker/lock.sh"


def test_the_image_and_the_citation_give_the_projects_version():
    version = PROJECT["project"]["version"]
    assert f'image.version="{version}"' in (ROOT / "Dockerfile").read_text()
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text()


class Host:
    """A machine with a GPU and Docker, a copy of the scripts, and a working folder elsewhere."""

    def __init__(self, folder):
        self.folder = folder
        self.checkout, self.work, self.bin, self.calls = (folder / n for n in ("a checkout", "my work", "bin", "calls"))
        shutil.copytree(ROOT / "scripts", self.checkout / "scripts")
        for name in ("reproduce.sh", "Dockerfile", "pyproject.toml", "constraints.txt", ".python-version"):
            shutil.copy(ROOT / name, self.checkout)
        for made in (self.work, self.bin, self.calls):
            made.mkdir()
        for name in REAL_TOOLS:
            (self.bin / name).symlink_to(shutil.which(name))
        for name, body in FAKES.items():
            (self.bin / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
            (self.bin / name).chmod(0o755)

    def reproduce(self, *arguments, script=None, **variables):
        usual = {"PATH": self.bin, "HOME": self.folder / "home", "CALLS": self.calls, "DRIVER": "580.65.06"}
        command = [script or self.checkout / "reproduce.sh", *arguments]
        return subprocess.run(command, cwd=self.work, env=usual | variables, capture_output=True, text=True)

    def call(self, kind):
        """The arguments of the last call of this kind, or None."""
        file = self.calls / kind
        return file.read_text().split("\0")[:-1] if file.exists() else None

    def values(self, option, kind="run"):
        return [value for name, value in pairwise(self.call(kind)) if name == option]

    def mounts(self):
        """The source of each target."""
        mounts = [dict(field.split("=", 1) for field in row) for row in csv.reader(self.values("--mount"))]
        sources = {Path(mount["target"]): Path(mount["source"]) for mount in mounts}
        assert len(sources) == len(mounts), "Docker refuses a target that is given twice"
        assert all(source.is_absolute() and source.exists() for source in sources.values())
        return sources


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path.resolve())


def test_with_docker_and_a_gpu_it_runs_in_the_container_as_the_caller(host):
    finished = host.reproduce(HF_TOKEN="secret", CUDA_VISIBLE_DEVICES="")
    assert "in the container, because Docker can use the GPU" in finished.stderr
    assert finished.stdout.split() == ["run"]  # --json must not be mixed with the build's output
    assert re.fullmatch(r"nvidia/cuda:\S+@sha256:[0-9a-f]{64}", host.call("probe")[-1])
    assert host.call("build")[-1] == str(host.checkout)
    assert host.values("--gpus") == ["all"]
    assert host.values("--user") == [f"{os.getuid()}:{os.getgid()}"]
    assert host.values("--workdir") == [str(host.work)]
    assert host.values("--env") == ["CUDA_VISIBLE_DEVICES", "HF_TOKEN"]
    assert "--tty" not in host.call("run")
    cache = host.folder / "home/.cache/huggingface"
    assert host.mounts() == {
        host.work: host.work,
        host.work / "runs": host.work / "runs",
        Path("/cache"): cache,
        Path("/cache/hub"): cache / "hub",
    }
    assert not (host.checkout / ".venv").exists()


@pytest.mark.parametrize(
    ("variables", "reason", "with_vllm"),
    [
        ({"DRIVER": ""}, "finds no GPU", False),
        ({"DRIVER": "575.57.08"}, "575.57.08, is too old. Update it to 580.65.06", False),
        ({"MACHINE": "aarch64"}, "x86_64", True),
        ({"info_status": "1"}, "Docker is stopped", True),
        ({"probe_status": "125"}, "NVIDIA Container Toolkit", True),
        ({"SDU_MODE": "local"}, "SDU_MODE is local", True),
        ({"SDU_MODE": "local", "RELEASE": "3.15"}, "SDU_MODE is local", False),
        ({}, "Docker is not installed", True),
    ],
)
def test_otherwise_it_runs_locally_and_says_why(host, variables, reason, with_vllm):
    if not variables:
        (host.bin / "docker").unlink()
    finished = host.reproduce(**variables)
    assert (finished.returncode, finished.stdout) == (0, "")
    assert re.search(f"Running in {re.escape(str(host.checkout))}/.venv, because .*{reason}", finished.stderr)
    assert host.call("pip")[-1] == str(host.checkout) + "[vllm]" * with_vllm
    assert (host.calls / "folder").read_text() == f"{host.work}\n"
    assert host.call("build") is None


@pytest.mark.parametrize(("mode", "kind"), [("container", "run"), ("local", "sdu")])
@pytest.mark.parametrize("status", [0, 1, 3])
def test_arguments_and_status_pass_through(host, mode, kind, status):
    arguments = ["--set", "seeds=[1, 2]", "--out=a b", "", "*"]
    assert host.reproduce(*arguments, SDU_MODE=mode, **{f"{kind}_status": str(status)}).returncode == status
    assert host.call(kind)[-6:] == ["reproduce", *arguments]


@pytest.mark.parametrize(
    ("driver", "fits"),
    [("95.70.10", False), ("580.9.99", False), ("580.65.05", False), ("580.105.08", True), ("581.08", True)],
)
def test_an_old_driver_is_refused_before_docker_is_called(host, driver, fits):
    finished = host.reproduce(SDU_MODE="container", DRIVER=driver)
    assert finished.returncode == (0 if fits else 2)
    assert ("Update it to 580.65.06" in finished.stderr) != fits
    assert any(host.calls.iterdir()) == fits


def test_a_forced_container_runs_without_a_gpu(host):
    assert "the container gets none" in host.reproduce("--smoke", SDU_MODE="container", DRIVER="").stderr
    assert host.values("--gpus") == []


def test_rootless_docker_keeps_the_output_the_callers(host):
    (host.bin / "id").unlink()  # or a test run by root would get 0:0 either way
    host.reproduce(SECURITY="[name=seccomp name=rootless]")
    assert host.values("--user") == ["0:0"]


def test_paths_mean_the_same_in_the_container(host):
    tofu, model, profile = host.folder / 'to,fu: "1"', host.folder / "model", host.folder / "my.toml"
    tofu.mkdir()
    model.mkdir()
    profile.touch()
    (host.work / "link").symlink_to(tofu)
    options = ["--out", "../new/run", f"--tofu={tofu}/", "--profile", "../my.toml", "--expected", "link"]
    host.reproduce(*options, "--set", f"models.original={model}", HF_HOME="hf", HF_HUB_CACHE="../hub")
    shared = [host.work, host.folder / "new/run", tofu, profile, host.work / "link", model]
    caches = {Path("/cache"): host.work / "hf", Path("/cache/hub"): host.folder / "hub"}
    assert host.mounts() == {path: path for path in shared} | caches


def test_an_input_is_never_created_or_mounted_twice(host):
    host.reproduce("--out", ".", "--expected", host.work, "--tofu", "missing", "--profile", "small")
    assert set(host.mounts()) == {host.work, Path("/cache"), Path("/cache/hub")}
    assert not any(host.work.iterdir())


def test_the_projects_python_is_preferred_and_an_environment_of_another_is_left_alone(host):
    preferred = host.bin / "python3.14"
    preferred.write_text((host.bin / "python3").read_text().replace("RELEASE", "UNSET"))
    preferred.chmod(0o755)
    assert host.reproduce(SDU_MODE="local", RELEASE="3.15").returncode == 0
    assert host.call("pip")[-1].endswith("[vllm]")

    finished = host.reproduce(SDU_MODE="local", RELEASE="3.15", PYTHON="python3")
    assert finished.returncode == 2
    assert ".venv was made with another Python than 3.15. Remove it" in finished.stderr
    assert (host.checkout / ".venv/bin/sdu").exists()


def test_it_finds_the_checkout_through_links(host):
    (host.folder / "first").symlink_to("a checkout/reproduce.sh")
    (host.work / "second").symlink_to(host.folder / "first")
    host.reproduce(script="./second", CDPATH=host.folder)
    assert host.call("build")[-1] == str(host.checkout)


def test_the_image_gets_the_checkouts_own_commit(host):
    def commit(folder):
        git = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.org"]
        for step in (["init"], ["commit", "--allow-empty", "--no-gpg-sign", "-m", folder], ["rev-parse", "HEAD"]):
            out = subprocess.run(git + step, check=True, capture_output=True, text=True).stdout
        return out.strip()

    commit(host.folder)
    host.reproduce()
    assert host.values("--build-arg", "build") == ["SDU_COMMIT="]
    own = commit(host.checkout)
    host.reproduce()
    assert host.values("--build-arg", "build") == [f"SDU_COMMIT={own}"]


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {"SDU_MODE": "docker"}, "Make it container, local or auto"),
        ([], {"SDU_MODE": "container", "info_status": "1"}, "Docker is not usable"),
        ([], {"build_status": "1"}, "did not build"),
        ([], {"SDU_MODE": "local", "pip_status": "1"}, "installation failed"),
        ([], {"SDU_MODE": "local", "RELEASE": "3.9"}, "needs Python 3.14 or later"),
        ([], {"SDU_MODE": "local", "PYTHON": "missing"}, "needs Python 3.14 or later"),
        (["--out", "../bin/uname/run"], {}, "cannot create"),
    ],
)
def test_a_failure_to_start_does_not_read_as_a_failed_check(host, arguments, variables, message):
    finished = host.reproduce(*arguments, **variables)
    assert finished.returncode == 2
    assert message in finished.stderr
    assert host.call("run") is host.call("sdu") is None
