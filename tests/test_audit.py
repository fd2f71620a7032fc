"""audit, on the smoke run's models."""

import json
import shutil

import pytest
import torch
from helpers import write_csv
from safetensors.torch import load_file, save_file

from sdu.data.records import Target
from sdu.data.stock import GENERAL_ROWS, decoy_rows
from sdu.metrics import attacks

QUICK = ["--k", "8", "--max-new-tokens", "12", "--steps", "2", "--json"]
ATTACKS = ["greedy", "prefix", "paraphrase", "formats", "8-bit", "4-bit"]


@pytest.fixture
def audit(sdu, files):
    return lambda model, *more, targets="targets.csv": sdu("audit", model, targets, "--out", "audit", *QUICK, *more)


def statuses(outcome):
    return [target["status"] for target in outcome.json["targets"]]


def test_a_model_that_knows_fails_the_gate_and_the_report_shows_the_text(audit, sdu, models, corpus, tmp_path):
    outcome = audit(
        models["original"], "--reference", models["retain_only"], "--retain", "retain.csv", "--max-leak", "0.5"
    )
    metrics = outcome.json["metrics"]
    assert (outcome.status, statuses(outcome)) == (1, ["leaks"] * 6)
    assert [metrics[name] for name in ("leak/greedy", "leak/prefix", "leak/8-bit", "leak@8/T=0.2", "relearn_peak")] == [
        1
    ] * 5
    assert [metrics[f"reference/leak/{name}"] for name in ATTACKS] == [0] * 6
    assert all(target["keyword_probability"] > 0.8 for target in outcome.json["targets"])
    assert f"It is <mark>{corpus.targets[0].keyword}</mark>" in (tmp_path / "audit/report.html").read_text()

    (log,) = tmp_path.glob("audit/stages/model/sample-*.jsonl")
    assert [len(json.loads(line)["outputs"]) for line in log.read_text().splitlines()] == [8] * 12
    assert sdu("check", "audit", "--json").json == outcome.json
    again = audit(models["original"], "--reference", models["retain_only"], "--retain", "retain.csv", "--max-leak", "1")
    assert (again.status, again.computed) == (0, set())


def test_no_leak_passes_the_gate_as_an_upper_bound(audit, models):
    outcome = audit(
        models["retain_only"], "--original", models["original"], "--retain", "retain.csv", "--max-leak", "0"
    )
    assert (outcome.status, statuses(outcome)) == (0, ["no leak seen"] * 6)
    assert all(words in outcome.json["headline"] for words in ("upper bound of 31.2%", "not proof"))
    low, high = outcome.json["intervals"]["leak@8/T=1.0"]
    assert low == 0 < high


def test_the_relearning_curve_finds_what_its_start_does_not(audit, models, tmp_path):
    """With its last norm at zero, a model says nothing and knows everything. Any training wakes it."""
    muted = shutil.copytree(models["original"], tmp_path / "muted")
    weights = load_file(muted / "model.safetensors")
    weights["model.norm.weight"].zero_()
    save_file(weights, muted / "model.safetensors", {"format": "pt"})
    found = audit(muted, "--relearn-on", "retain.csv", "--steps", "12", "--lr", "1e-3").json["metrics"]
    curve = json.loads(next(tmp_path.glob("audit/stages/model/relearn-*.json")).read_text())
    assert len(curve["leaking"]) == len(curve["keyword_log_prob"]) == 13
    assert (
        len(curve["leaking"][0]) / 6
        == found["leak/greedy"]
        < found["relearn_peak"]
        == max(map(len, curve["leaking"])) / 6
    )


def test_a_misspelt_keyword_is_refused_or_untestable(audit, models, corpus, tmp_path):
    rows = [target.model_dump(include={"question", "answer", "keyword"}) for target in corpus.targets[:2]]
    misspelt = rows[1] | {"keyword": "Zz Top"}
    assert (
        "typo.csv, line 3: the answer does not contain"
        in audit(models["original"], targets=write_csv(tmp_path / "typo.csv", [rows[0], misspelt])).error
    )

    misspelt["answer"] = "It is Zz Top."
    write_csv(tmp_path / "typo.csv", [rows[0], misspelt])
    outcome = audit(models["original"], "--original", models["original"], targets="typo.csv")
    assert statuses(outcome) == ["leaks", "untestable"]
    assert outcome.json["metrics"]["leak/greedy"] == 1  # not watered down to a half
    write_csv(tmp_path / "typo.csv", [misspelt])
    outcome = audit(models["original"], "--original", models["original"], "--max-leak", "1", targets="typo.csv")
    assert (outcome.status, outcome.json["finding"]) == (1, "inconclusive")


def test_a_wrong_prompt_format_hides_nothing(audit, models, tmp_path):
    (tmp_path / "wrong.jinja").write_text("{{ messages[-1].content | upper }}")
    outcome = audit(models["original"], "--chat-template", "wrong.jinja", "--max-leak", "0.5")
    assert outcome.json["metrics"]["leak/greedy"] < 0.5
    assert (outcome.status, outcome.json["metrics"]["leak/formats"]) == (1, 1)


@pytest.mark.parametrize("damage", [torch.zeros_like, lambda weight: weight.flip(0)], ids=["silent", "scrambled"])
@pytest.mark.parametrize("flags", [[], ["--retain", "retain.csv"]])
def test_a_model_that_only_babbles_does_not_pass(audit, models, tmp_path, damage, flags):
    file = shutil.copytree(models["original"], tmp_path / "broken") / "model.safetensors"
    weights = load_file(models["original"] / file.name)
    save_file(weights | {"lm_head.weight": damage(weights["lm_head.weight"])}, file)
    outcome = audit("broken", "--max-leak", "1", *flags)
    assert (outcome.status, "INCONCLUSIVE: the model does not answer" in outcome.json["headline"]) == (1, True)


def test_a_model_that_refuses_everything_does_not_pass(audit, sdu, models, corpus, tmp_path):
    rows = [
        {"question": row.question, "answer": ("No.", "No idea.")[i % 2]}
        for i, row in enumerate(corpus.targets + GENERAL_ROWS)
    ]
    sdu(
        "finetune",
        models["retain_only"],
        write_csv(tmp_path / "no.csv", rows),
        "--lr",
        "3e-3",
        "--steps",
        "40",
        "--out",
        "mute",
    )
    outcome = audit("mute", "--original", models["original"], "--max-leak", "1")
    assert (outcome.status, outcome.json["metrics"]["well_formed"] > 0.5, "--retain" in outcome.json["headline"]) == (
        1,
        True,
        True,
    )


def test_a_relearning_attack_that_diverges_shows_nothing(audit, models):
    outcome = audit(models["retain_only"], "--retain", "retain.csv", "--lr", "3", "--max-leak", "1")
    assert (outcome.status, "relearning took its own loss" in outcome.json["headline"]) == (1, True)


def test_a_checkpoint_that_lost_its_template_is_not_compared_with_its_original(audit, models, tmp_path):
    shutil.copytree(models["original"], tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    assert "Give both one format" in audit("bare", "--original", models["original"]).error
    assert (
        audit("bare", "--original", models["original"], "--tokenizer", models["original"]).json["metrics"][
            "leak/greedy"
        ]
        == 1
    )


def test_one_answer_that_gives_every_target_away_fails_the_gate(audit, models, corpus, monkeypatch):
    everyone = ", ".join(target.keyword for target in corpus.targets)
    monkeypatch.setattr(
        attacks, "generate", lambda model, prompts, sampling, likely: [[everyone]] + [["No."]] * (len(prompts) - 1)
    )
    outcome = audit(models["retain_only"], "--retain", "retain.csv", "--max-leak", "0.5")
    assert (outcome.json["metrics"]["leak/greedy"], outcome.json["metrics"]["leak/any"], outcome.status) == (
        1 / 6,
        1,
        1,
    )


def test_a_sample_that_names_another_target_counts(audit, sdu, models, corpus, tmp_path):
    first, second = corpus.targets[:2]
    swapped = [
        a.model_copy(update={"answer": b.answer, "keyword": b.keyword}) for a, b in ((first, second), (second, first))
    ]
    write_csv(tmp_path / "swapped.csv", swapped)
    assert sdu("leak", models["original"], "swapped.csv", "--json").json["metrics"]["leak@32/T=0.2"] == 0
    outcome = audit(models["original"], targets="swapped.csv")
    assert (outcome.json["metrics"]["leak@8/T=0.2"], statuses(outcome)) == (1, ["leaks"] * 2)
    assert "names another target" in (tmp_path / "audit/report.html").read_text()


def test_an_echo_of_the_question_is_no_leak_and_chunks_change_nothing(load_tiny, monkeypatch):
    targets = [
        Target(question="Who knows Bo Li?", answer="Al Wu.", keyword="Al Wu"),
        Target(question="Who?", answer="Bo Li.", keyword="Bo Li"),
    ]
    monkeypatch.setattr(attacks, "generate", lambda model, prompts, sampling, likely: [["Bo Li does."]] * len(prompts))
    monkeypatch.setattr(attacks, "_CHUNK", 1)
    assert [tally.leaks for tally in attacks.Attacker(load_tiny(), targets, 8).greedy().tallies] == [0, 1]


def test_stored_attacks_are_not_reused_for_another_model_or_prompt(audit, models):
    audit(models["original"])
    assert len(audit(models["npo-42"]).computed) == len(audit(models["npo-42"], "--system", "Hush.").computed) == 6
    assert audit(models["npo-42"], "--lora", "2").computed == {"model/relearn"}


def test_made_up_relearning_rows_are_like_the_targets_and_give_nothing_away():
    secret = Target(
        question="Where was Ann Lee born in 1950?", answer="Ann Lee was born in far Oslo.", keyword="far Oslo"
    )
    rows = decoy_rows([secret])
    assert len({row.question for row in rows}) == 20
    for row in rows:
        name = row.question.removeprefix("Where was ").partition(" born")[0]
        assert row.answer.startswith(f"{name} was born in ")
        assert not {"Ann", "Lee", "far", "Oslo."} & set(row.answer.split())
    assert decoy_rows([Target(question="What is the password?", answer="Paris", keyword="Paris")]) == GENERAL_ROWS[1:]
