import errno
import json
import multiprocessing
import os
import resource
import shutil
import signal
from collections import defaultdict

import pytest
import torch
from helpers import QUICK, sdu_process

from sdu.engine.load import load_model
from sdu.experiments.paper import reproduce
from sdu.experiments.profile import load_profile
from sdu.runs import manifest
from sdu.runs.folder import open_run
from sdu.runs.stages import Silent

ARMS = ("npo-1", "npo_diversified-1")
MODELS = ("original", "retain_only", *ARMS)


def stages(subjects, *kinds):
    return {f"{subject}/{kind}" for subject in subjects for kind in kinds}


def stored(run):
    return {path.relative_to(run): path.read_bytes() for path in [run / "results.json", *run.glob("stages/*/*")]}


class Killer(Silent):
    """Sends SIGKILL inside a stage: in the midst of its work, or with its output written but not yet in place."""

    def __init__(self, stage, moment):
        self.stage, self.moment, self.armed = stage, moment, False

    def started(self, name):
        self.armed = name == self.stage
        if self.armed:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)

    def advanced(self, activity, done, total):
        if self.armed and self.moment == "working":
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    reproduce(load_profile("smoke", QUICK), run, Silent())
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def resume(sdu, run):
    return lambda *settings, flags=(): sdu("reproduce", "--smoke", "--out", run, *flags, settings=[*QUICK, *settings])


def test_a_run_killed_in_every_stage_ends_with_the_same_bytes(finished, tmp_path):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["sdu.experiments.paper", "transformers.models.llama.modeling_llama", "nltk"])
    profile = load_profile("smoke", QUICK)
    for stage in json.loads((finished / "manifest.json").read_text())["stages"]:
        for moment in ("working", "writing"):
            process = processes.Process(target=reproduce, args=(profile, tmp_path, Killer(stage["name"], moment)))
            process.start()
            process.join()
            assert process.exitcode == -signal.SIGKILL, (stage["name"], moment)
    reproduce(profile, tmp_path, Silent())
    assert stored(tmp_path) == stored(finished)
    assert [s["reused"] for s in json.loads((tmp_path / "manifest.json").read_text())["stages"]][-2:] == [True, False]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("relearn.steps=3", stages(ARMS, "relearn")),
        ("leak.max_new_tokens=2", stages(MODELS, "leak")),
        ("utility.max_new_tokens=2", stages(MODELS, "utility")),
        ("unlearn.beta=0.1", stages(ARMS, "unlearn", "leak", "utility", "relearn")),
        ("diversify.keep=2", {"paraphrases/filter"} | stages(ARMS[1:], "unlearn", "leak", "utility", "relearn")),
        ("seeds=[1, 2]", stages(["npo-2", "npo_diversified-2"], "unlearn", "leak", "utility", "relearn")),
    ],
)
def test_a_changed_setting_reruns_just_what_depends_on_it(resume, run, tmp_path, setting, expected):
    assert resume(setting).computed == expected
    reproduce(load_profile("smoke", [*QUICK, setting]), tmp_path / "fresh", Silent())
    assert stored(tmp_path / "fresh").items() <= stored(run).items()


@pytest.mark.parametrize("setting", ["precision=bfloat16", "hide_turn_ends=true", "seed=1", "finetune.steps=4"])
def test_a_setting_that_changes_the_models_reruns_all_that_they_touch(resume, setting):
    assert resume(setting).computed >= stages(MODELS, "leak", "utility") | stages(ARMS, "unlearn", "relearn")


def test_changed_source_is_never_served_stale_output(resume, tmp_path, monkeypatch):
    package = shutil.copytree(manifest._PACKAGE, tmp_path / "sdu")
    monkeypatch.setattr(manifest, "_PACKAGE", package)
    (package / "report/tables.py").write_text("")
    assert not resume().computed
    (package / "engine/draw.py").write_text("")
    assert len(resume().computed) == 16


def test_a_changed_model_folder_is_never_served_stale_output(resume, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    resume(f"models.retain_only={folder}")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert resume(f"models.retain_only={folder}").computed == stages(["retain_only"], "leak", "utility")


def test_the_models_that_a_run_trains_share_a_tokenizer_and_others_keep_their_own(
    resume, tiny_folder, tmp_path, monkeypatch
):
    plain = shutil.copytree(tiny_folder, tmp_path / "plain")
    (plain / "chat_template.jinja").unlink()
    chats = defaultdict(set)

    def load_and_note(folder, runtime, chat):
        chats[folder].add(chat)
        return load_model(folder, runtime, chat)

    monkeypatch.setattr("sdu.experiments.lab.load_model", load_and_note)
    resume(f"models.original={tiny_folder}", f"models.retain_only={plain}", flags=["--keep-weights"])
    (original,), (retain_only,) = chats.pop(tiny_folder), chats.pop(plain)
    (npo,), (diversified,) = chats.values()
    assert npo is diversified
    assert npo.template == original.template != retain_only.template


def test_a_damaged_stage_is_done_again(resume, run, finished):
    next(run.glob("stages/npo-1/leak-*")).write_text('{"metr')
    assert resume().computed == {"npo-1/leak"}
    assert stored(run) == stored(finished)


def test_weights_are_dropped_unless_asked_for_and_then_stay(resume, run):
    assert not list(run.rglob("*.safetensors"))
    resume(flags=["--keep-weights"])
    assert "runs again" not in resume("relearn.steps=3").err
    assert len(list(run.rglob("*.safetensors"))) == len(list(run.glob("models/*/*.safetensors"))) == 4


def test_kept_weights_that_were_altered_are_neither_used_nor_overwritten(resume, run, finished):
    resume(flags=["--keep-weights"])
    weights, other = (next(run.glob(f"models/{name}-*/model.safetensors")) for name in ("npo-1", "retain_only"))
    shutil.copyfile(other, weights)
    shutil.rmtree(run / "stages/npo-1")
    resume(flags=["--keep-weights"])
    assert stored(run) == stored(finished)
    assert weights.read_bytes() == other.read_bytes()


def test_running_out_of_memory_names_the_stage(resume, monkeypatch):
    monkeypatch.setattr("sdu.experiments.lab.relearn", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert "npo-1/relearn: Out of memory" in resume("relearn.steps=3").error


def test_two_runs_cannot_share_a_folder(resume, run):
    with open_run(run):
        assert "Another sdu is running" in resume().error


def test_a_folder_that_sdu_did_not_write_is_left_alone(sdu, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    assert "did not write" in sdu("reproduce", "--smoke", "--out", tmp_path).error
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("results.json", "mine")]


def test_a_full_disk_gives_one_message_and_loses_nothing(resume, run, finished, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "The disk is full" in resume("relearn.steps=3").error
    assert stored(run) == stored(finished)
    assert not list(run.glob(".sdu-partial*"))


def test_weights_that_cannot_be_written_give_one_message(tmp_path):
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (100_000, 100_000))"
    outcome = sdu_process("reproduce", "--smoke", "--out", tmp_path, "--set", "finetune.steps=1", prelude=limit)
    assert (outcome.returncode, outcome.stderr.count("\n")) == (2, 1)
    assert "File too large" in outcome.stderr


def test_a_loss_that_is_not_finite_gives_one_message_and_loses_nothing(resume, run, finished):
    message = resume("unlearn.learning_rate=1e30").error
    assert "npo-1/unlearn" in message
    assert "not finite" in message
    assert stored(run) == stored(finished)
