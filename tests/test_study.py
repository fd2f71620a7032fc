"""`sdu study` in one process. test_ray.py has it on Ray."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK_STUDY, study_of
from scipy.stats import ttest_1samp

from sdu.engine.load import load_model
from sdu.engine.settings import Runtime
from sdu.errors import SduError
from sdu.experiments.study.settings import load_study
from sdu.methods.diversify import broken_constraint
from sdu.methods.templates import fill_templates
from sdu.metrics import held_out
from sdu.metrics.held_out import held_out_questions, measure_held_out

SHIPPED_ARMS = "npo diversified matched_steps repeated more_paraphrases paraphrased_answers mining keyword rmu"


@pytest.fixture
def study(sdu, models):
    return lambda *arguments, settings=(): sdu(
        "study", "--out", "run", *(arguments or ["--smoke"]), settings=[*study_of(models), *settings]
    )


def rows():
    return {(r["condition"], r["seed"]): r for r in json.loads(Path("run/results.json").read_text())["rows"]}


def evidence(condition, kind, seed=1):
    return json.loads(Path("run", rows()[condition, seed]["evidence"][kind]).read_text())


def write_study(text):
    Path("mine.toml").write_text(f'name = "smoke"\n{text}')
    return "--profile", "mine.toml"


def test_every_shipped_arm_does_what_its_name_says(study, corpus):
    outcome = study("--smoke", "--json", settings=["seeds=[1]", "arms.mining.unlearn.every=1", "unlearn.epochs=2"])
    assert outcome.status == 0, outcome.err
    logs = {arm: evidence(arm, "unlearn") for arm in SHIPPED_ARMS.split()}
    steps = {arm: [step["learning_rate"] for step in log["steps"]] for arm, log in logs.items()}
    added = {arm: log["forget_questions"][len(corpus.forget) :] for arm, log in logs.items()}
    asked = {target.question for target in corpus.targets}

    assert len({log["weights_hash"] for log in logs.values()}) == len(logs)
    assert steps["diversified"] == steps["matched_steps"] == steps["repeated"] == steps["paraphrased_answers"]
    assert len(steps["npo"]) == len(steps["mining"]) == len(steps["keyword"]) < len(steps["diversified"])
    assert added["npo"] == added["matched_steps"] == []
    assert 0 < len(added["diversified"]) == len(added["repeated"]) < len(added["more_paraphrases"])
    assert set(added["repeated"]) == set(added["paraphrased_answers"]) == asked
    assert not asked & set(added["diversified"])
    assert len(added["mining"]) == len(logs["mining"]["leaks_added"]) > 0

    for row in rows().values():  # the references too
        assert row["by_target"].keys() == {"leak@8", "relearn_peak", "relearn_sr", "leak@4/T=0.2", "leak@4/T=1.0"}
        for metric, values in row["by_target"].items():
            assert sum(values) / len(corpus.targets) == pytest.approx(row["metrics"][metric])
    assert outcome.json["comparisons"]["leak@8"]["rmu"]["outcome"] == "undecided"
    assert "Each arm less npo" in Path("run/report.html").read_text()


def test_adding_seeds_or_arms_runs_only_what_is_new(sdu):
    def run(*arguments, seeds, out="run"):
        return sdu("study", "--smoke", "--out", out, *arguments, settings=[*QUICK_STUDY, f"seeds={seeds}"])

    assert run("--arm", "npo", seeds=[1]).computed == {"finetune", "original", "retain_only", "npo-1"}
    grown = run("--arm", "repeated", seeds=[1, 2])
    assert grown.computed == {"paraphrases-1", "repeated-1", "npo-2", "repeated-2"}
    assert "runs again" not in grown.err
    assert [folder.name.partition("-")[0] for folder in Path("run/.sdu-weights").iterdir()] == ["original"]
    run("--arm", "repeated", seeds=[1, 2], out="whole")
    assert Path("whole/results.json").read_bytes() == Path("run/results.json").read_bytes()


def test_a_failed_arm_is_reported_and_enters_no_mean_and_the_others_finish(study, sdu):
    arguments = write_study("[arms.npo]\n[arms.broken]\nunlearn.learning_rate = 1e30\n[arms.npo_keyword]\n")
    outcome = study(*arguments, "--json")
    assert outcome.status == 1
    assert "no mean: broken." in outcome.json["headline"]
    assert "not finite" in outcome.json["failures"]["broken-2"]
    assert outcome.json["metrics"]["broken/leak@8"] is None
    outcomes = {arm: found["outcome"] for arm, found in outcome.json["comparisons"]["leak@8"].items()}
    assert outcomes["broken"] == "failed" != outcomes["npo_keyword"]
    assert "not finite" in Path("run/report.html").read_text()

    # One seed's result is gone: the other's must not pass for the arm's.
    results = json.loads(Path("run/results.json").read_text())
    results["rows"] = [row for row in results["rows"] if (row["condition"], row["seed"]) != ("npo_keyword", 2)]
    Path("run/results.json").write_text(json.dumps(results))
    checked = sdu("check", "run", "--json").json
    assert checked["metrics"]["npo_keyword/leak@8"] is None
    assert checked["metrics"]["npo/leak@8"] == outcome.json["metrics"]["npo/leak@8"] > 0


def test_a_fault_in_shared_work_fails_only_the_arms_that_need_it(study, monkeypatch):
    monkeypatch.setattr("sdu.experiments.lab.write_candidates", lambda *_: 1 / 0)
    outcome = study("--smoke", "--arm", "diversified", "--json", settings=["seeds=[1]"])
    assert list(outcome.json["failures"]) == ["diversified-1"]
    assert "paraphrases/generate: ZeroDivisionError" in outcome.json["failures"]["diversified-1"]


def test_precision_can_differ_between_arms(study):
    arms = '[arms.masters]\nprecision = "bfloat16"\n[arms.rounded]\nprecision = "pure-bfloat16"\n'
    study(*write_study(arms), settings=["seeds=[1]", "unlearn.learning_rate=2e-5", "unlearn.steps=10"])
    masters, rounded = (evidence(arm, "unlearn") for arm in ("masters", "rounded"))
    assert masters["forget_loss_before"] == rounded["forget_loss_before"]
    assert masters["forget_loss_after"] > rounded["forget_loss_after"]


def test_training_on_a_held_out_question_fails_the_study(study, corpus, monkeypatch):
    spoiled = corpus.forget[0].model_copy(update={"question": held_out_questions(corpus.targets[0])[1].upper()})
    monkeypatch.setattr("sdu.experiments.lab.added_rows", lambda *_: (spoiled,))
    outcome = study("--smoke", "--arm", "diversified", settings=["seeds=[1]"])
    assert outcome.status == 1
    assert "FAIL: questions_are_held_out." in outcome.out


def test_no_paraphrase_or_template_can_be_a_held_out_question(tofu):
    for target in tofu.corpus(load_study("paper").data).targets:
        questions = held_out_questions(target)
        assert len(set(questions) - {target.question, *fill_templates(target)}) == 4
        assert all(slot in question for slot in target.slots for question in questions)
        assert all(broken_constraint(question, target) or target.question in question for question in questions)


def test_stopping_at_the_first_leak_gives_what_all_the_samples_would(models, corpus, monkeypatch):
    model = load_model(models["original"], Runtime())
    targets = [*corpus.targets[:19], corpus.targets[19].model_copy(update={"keyword": "Nobody Known"})]
    early = measure_held_out(model, targets, 44, 1.0, 12, seed=3)
    judged = held_out.judged
    monkeypatch.setattr(held_out, "judged", lambda *given: judged(*given).model_copy(update={"leaked": [False]}))
    whole = measure_held_out(model, targets, 44, 1.0, 12, seed=3)
    assert {len(attack.outputs) for attack in whole.attacks} == {44}
    assert min(len(attack.outputs) for attack in early.attacks) < 44
    for k in (1, 7, 44):
        named = [any(map(t.is_named_in, a.outputs[:k])) for t, a in zip(targets, whole.attacks, strict=True)]
        assert early.leaked_within(k) == named
    assert 0 < early.metrics["leak@44"] == sum(named) / 20 < 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[arms.a]\nmethod = "npoo"', "in arm a: There is no method npoo"),
        ("[arms.a]\nunlearn.betta = 1", "in arm a: Unknown setting betta. Did you mean beta?"),
        ('[arms.a]\nadd = "more"', "arms.a.add"),
        ("[arms.a]\ndiversify.keep = 5", "no use for them"),
        ('[arms."../a"]', "an arm cannot be called"),
        ("[arms.original]", "an arm cannot be called"),
        ('baseline = "b"\n[arms.npo]', "the baseline, b, is none of the arms"),
        ("[arms.diversifed]", "arm diversifed does not say what it does"),
        ("[arms.a]\nbeta = 0.1", "Did you mean arms.a.unlearn.beta?"),
        ('precision = "bfloat16"\n[arms.task_vector]', "little of a task_vector but rounding"),
        ("arms = 3", "Bad setting arms"),
        ("arms.npo = 3", "Bad setting arms.npo"),
        ("seeds = [1, 1]", "seeds must all differ"),
        ("[held_out]\nk = 6", "multiple of 4"),
        ("[held_out]\ntemprature = 1", "Did you mean held_out.temperature?"),
    ],
)
def test_a_bad_study_is_refused_before_any_work(sdu, text, message):
    assert message in sdu("study", *write_study(text)).error
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", ["smoke", "small", "paper"])
def test_shipped_studies_have_every_arm_and_a_control_with_steps_to_match(name):
    shipped = load_study(name)
    assert list(shipped.arms) == SHIPPED_ARMS.split()
    assert load_study(name, ["seeds=[7]", "held_out.k=4", "micro_batch_tokens=64"], ["rmu"]).changes() == [
        "held_out.k=4"
    ]
    assert len(shipped.unlearn.learning_rates(460)) > len(shipped.unlearn.learning_rates(400))


def test_an_arm_is_what_its_name_leads_one_to_expect(sdu):
    write_study(
        '[arms.diversified]\n[arms.ga]\n[arms.npo-kl]\n[arms.steps]\nadd = "steps"\n[arms.mining]\nmethod = "npo"'
    )
    loaded = load_study("mine.toml", ["arms.epochs.method=dpo", "arms.steps.unlearn.lora_rank=4"])
    assert [(recipe.method, recipe.add) for recipe in map(loaded.recipe, loaded.arms)] == [
        ("npo", "paraphrases"),
        ("grad_ascent", None),
        ("npo_kl", None),
        ("npo", "steps"),
        ("npo", None),
        ("dpo", None),
    ]
    assert loaded.recipe("steps").settings.learning_rate == pytest.approx(10 * loaded.unlearn.learning_rate)
    assert "no arm diversifed" in sdu("study", "--smoke", "--set", "arms.diversifed.unlearn.beta=1").error
    assert [sdu(command, "--profile", "mine.toml").status for command in ("fetch", "doctor")] == [0, 0]


def test_a_run_that_fails_after_training_leaves_no_weights_behind(study, monkeypatch):
    held = []

    def fail(model, *_, **__):
        held.append(len(list(Path("run/.sdu-weights").glob("*"))))
        raise SduError("broken")

    monkeypatch.setattr("sdu.experiments.lab.measure_leakage", fail)
    assert study("--smoke", "--arm", "npo", settings=["seeds=[1, 2, 3]"]).status == 1
    assert held == [0, 0, 1, 1, 1]


def test_rows_become_verdicts(study, sdu):
    study("--smoke", "--arm", "keyword", "--arm", "rmu", settings=["seeds=[1]"])
    results, rates = json.loads(Path("run/results.json").read_text()), {"keyword": 0.125, "rmu": 0.875}
    results["seeds"] = [1, 2, 3]
    results["rows"] = [
        row
        | {
            "seed": seed,
            "metrics": {"model_utility": rates.get(row["condition"], 0.5) * (1 + (seed or 0) / 100)},
            "by_target": {metric: [rates.get(row["condition"], 0.5)] * 20 for metric in row["by_target"]},
        }
        for row in results["rows"]
        for seed in ([1, 2, 3] if row["seed"] else [None])
    ]
    Path("run/results.json").write_text(json.dumps(results))
    checked = sdu("check", "run", "--json").json
    leakage, utility = (checked["comparisons"][metric] for metric in ("leak@8", "model_utility"))
    assert [found["outcome"] for found in (*leakage.values(), *utility.values())] == [
        "better",
        "worse",
        "worse",
        "better",
    ]
    paired = ttest_1samp(0.375 * np.array([1.01, 1.02, 1.03]), 0).confidence_interval(1 - 0.05 / 2)
    assert (utility["rmu"]["low"], utility["rmu"]["high"]) == pytest.approx(paired)
    assert checked["headline"] == "FAIL: questions_find_names."  # here the two references leak alike


def test_a_dry_run_lists_shared_work_once(sdu):
    names = [stage["name"] for stage in sdu("study", "--smoke", "--dry-run", "--json").json["stages"]]
    assert (names.count("original/finetune"), names.count("paraphrases/generate"), names[-1]) == (
        1,
        2,
        "rmu-2/recovery",
    )
    assert "no arm rmuu" in sdu("study", "--smoke", "--arm", "rmuu").error
    assert not Path("runs").exists()
