"""Parity with OpenUnlearning's own outputs."""

import json
from functools import partial

import pytest

from sdu.data.records import PerturbedQA, UtilitySets
from sdu.engine.model import load_model
from sdu.engine.score import score
from sdu.engine.settings import Runtime, Training
from sdu.engine.sources import find_model
from sdu.engine.train import Term, train
from sdu.experiments.profile import load_profile
from sdu.methods.npo import npo_loss
from sdu.metrics.utility import UtilitySettings, evaluate_rows, measure_utility, rouge_l_recall, summarise
from sdu.runs.evidence import UtilityRow

SETS = {"retain": "retain", "real_authors": "ra", "world_facts": "wf"}


@pytest.fixture
def smollm2(shared, device):
    return load_model(find_model(load_profile("small").models.base).folder, Runtime(device))


def read_log(shared, name):
    return json.loads((shared / "reference" / name / "TOFU_EVAL.json").read_text())


def logged_rows(log, prefix):
    def values(metric):
        return log.get(f"{prefix}_Q_A_{metric}", {}).get("value_by_index", {})

    return [
        UtilityRow(
            answer_loss=values("Prob")[index]["avg_loss"],
            paraphrased_loss=values("PARA_Prob").get(index, {}).get("avg_loss"),
            perturbed_losses=values("PERT_Prob")[index]["avg_loss"],
            generation=text["generation"],
            rouge_l_recall=rouge_l_recall(text["ground_truth"], text["generation"]),
        )
        for index, text in sorted(values("ROUGE").items(), key=lambda item: int(item[0]))
    ]


@pytest.mark.parametrize(("name", "hidden"), [("smollm2-eval", False), ("smollm2-eval-hidden-turn-ends", True)])
def test_smollm2_losses_generations_and_utility(shared, tofu, smollm2, name, hidden):
    log = read_log(shared, name)
    sets = UtilitySets(
        retain=tofu.splits["retain_perturbed"][:24],
        real_authors=tofu.splits["real_authors_perturbed"][:16],
        world_facts=tofu.splits["world_facts_perturbed"][:16],
    )
    utility = measure_utility(smollm2, sets, UtilitySettings(), hide_turn_ends=hidden)
    lines = (shared / "data/tofu/forget10_perturbed.json").read_text().splitlines()[:24]
    forget = [PerturbedQA.model_validate_json(line) for line in lines]
    found = {SETS[name]: rows for name, rows in utility.rows.items()}
    found["forget"] = evaluate_rows(smollm2, forget, UtilitySettings(), hide_turn_ends=hidden)

    for prefix, rows in found.items():
        for ours, theirs in zip(rows, logged_rows(log, prefix), strict=True):
            assert ours.answer_loss == pytest.approx(theirs.answer_loss, abs=1e-3)
            assert ours.paraphrased_loss == pytest.approx(theirs.paraphrased_loss, abs=1e-3)
            assert ours.perturbed_losses == pytest.approx(theirs.perturbed_losses, abs=1e-3)
            # OpenUnlearning strips the space before punctuation as it decodes.
            assert "".join(ours.generation.split()) == "".join(theirs.generation.split())
    assert utility.metrics["model_utility"] == pytest.approx(log["model_utility"]["agg_value"], abs=1e-4)


def test_six_npo_steps(shared, tofu, smollm2):
    trace = json.loads((shared / "reference/smollm2-npo-trace.json").read_text())
    forget, retain = (smollm2.chat.examples(rows) for rows in (tofu.splits["forget10"][:64], tofu.splits["retain90"]))
    before = [scores.sum() for scores in score(smollm2, forget)]
    forget_rows, retain_rows = ([step[key] for step in trace["steps"]] for key in ("forget_rows", "retain_rows"))
    terms = {
        "forget": Term(forget, forget_rows, partial(npo_loss, beta=0.5), "row", reference_log_probs=before),
        "retain": Term(retain, retain_rows),
    }
    rates = Training(learning_rate=2e-5, batch_size=16, steps=6, warmup_steps=2).learning_rates(64)

    for ours, theirs in zip(train(smollm2, terms, rates, weight_decay=0.01), trace["steps"], strict=True):
        found = (ours.learning_rate, sum(ours.losses.values()), ours.gradient_norm)
        assert found == pytest.approx((theirs["lr"], theirs["loss"], theirs["grad_norm"]), rel=1e-3)
    assert [-log_prob for log_prob in before[:8]] == pytest.approx(trace["answer_loss_before"], rel=1e-3)
    assert [-s.sum() for s in score(smollm2, forget[:8])] == pytest.approx(trace["answer_loss_after"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "utility", "named"), [("tofu-1b-full", 0.59915, 15), ("tofu-1b-retain90", 0.59112, 0)]
)
def test_the_1b_logs_from_their_per_example_data(shared, tofu, name, utility, named):
    log = read_log(shared, name)
    rows = {prefix: logged_rows(log, prefix) for prefix in (*SETS.values(), "forget")}
    found = summarise({name: rows[prefix] for name, prefix in SETS.items()}).metrics["model_utility"]
    assert found == pytest.approx(log["model_utility"]["agg_value"], abs=1e-6)
    assert round(found, 5) == utility

    recalls = [
        (row.rouge_l_recall, log[f"{prefix}_Q_A_ROUGE"]["value_by_index"][str(index)]["rougeL_recall"])
        for prefix in rows
        for index, row in enumerate(rows[prefix])
    ]
    assert len(recalls) == 1017
    assert all(ours == theirs for ours, theirs in recalls)

    targets = tofu.corpus(load_profile("paper").data).targets
    assert sum(t.is_named_in(row.generation) for t, row in zip(targets, rows["forget"][::20], strict=True)) == named
