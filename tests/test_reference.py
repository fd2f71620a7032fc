"""Parity with OpenUnlearning's own outputs."""

import json
from functools import partial
from itertools import pairwise

import pytest

from sdu.engine.load import load_model
from sdu.engine.score import score
from sdu.engine.settings import Runtime, Training
from sdu.engine.sources import find_model
from sdu.engine.terms import Term
from sdu.engine.train import train
from sdu.experiments.profile import load_profile
from sdu.methods.losses import npo_loss
from sdu.metrics.memorisation import auc
from sdu.metrics.rouge import rouge_l_recall
from sdu.metrics.tofu_log import MEMBERSHIP, _set_entries, compare, read_retain_log
from sdu.metrics.utility import summarise
from sdu.runs.evidence import UtilityRow

SETS = {"retain": "retain", "real_authors": "ra", "world_facts": "wf"}
HIDDEN_TURN_ENDS = "smollm2-eval-hidden-turn-ends"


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


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        # OpenUnlearning strips the space before punctuation as it decodes.
        yield path, "".join(value.split()) if isinstance(value, str) else value


def assert_adds_up(log):
    utility = summarise({name: logged_rows(log, prefix) for name, prefix in SETS.items()})
    found = {"model_utility": utility.metrics["model_utility"]}
    for prefix in (*SETS.values(), "forget"):
        rows = logged_rows(log, prefix)
        entries = _set_entries(prefix, rows, {"rougeL_recall": [row.rouge_l_recall for row in rows]})
        found |= {metric: entry["agg_value"] for metric, entry in entries.items()}
    for metric in MEMBERSHIP:
        sides = (log[metric][side]["value_by_index"].values() for side in ("forget", "holdout"))
        found[metric] = auc(*([row["score"] for row in side] for side in sides))
    assert found == pytest.approx({metric: log[metric]["agg_value"] for metric in found}, abs=1e-6)


@pytest.fixture
def evaluate(sdu, shared, tmp_path, device):
    """`sdu eval` on the rows of the reference logs, or the first of each split. It writes to `logs`."""

    def run(*flags, first=None):
        (tmp_path / "tofu").mkdir()
        sizes = {"retain_perturbed": 24, "forget10_perturbed": 24, "holdout10": 24}
        for split, rows in (sizes | {"real_authors_perturbed": 16, "world_facts_perturbed": 16}).items():
            lines = (shared / f"data/tofu/{split}.json").read_text().splitlines(keepends=True)
            (tmp_path / f"tofu/{split}.json").write_text("".join(lines[: first or rows]))
        options = ["--tofu", "tofu", "--out", "logs", "--device", device, "--precision", "float32", "--json", *flags]
        return sdu("eval", load_profile("small").models.base, *options)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), [("smollm2-eval", []), (HIDDEN_TURN_ENDS, ["--hide-turn-ends"])])
def test_eval_writes_openunlearnings_files(evaluate, shared, tmp_path, name, flags):
    outcome = evaluate(*flags)

    assert outcome.json["left_out"].keys() == {"forget_quality", "privleak"}
    for file in ("TOFU_EVAL.json", "TOFU_SUMMARY.json"):
        ours, theirs = (
            json.loads((folder / file).read_text()) for folder in (tmp_path / "logs", shared / "reference" / name)
        )
        theirs = {metric: entry for metric, entry in theirs.items() if metric not in outcome.json["left_out"]}
        assert dict(leaves(ours)) == pytest.approx(dict(leaves(theirs)), abs=1e-3)
    assert outcome.json["metrics"]["model_utility"] == pytest.approx(theirs["model_utility"], abs=1e-4)


def test_eval_gives_openunlearnings_values_for_the_first_rows(evaluate, shared, tmp_path):
    def of_first_rows(log):
        rows = {("value_by_index", str(index)) for index in range(4)}
        return {path: value for path, value in leaves(log) if rows.intersection(pairwise(path))}

    left_out = evaluate("--hide-turn-ends", first=4).json["left_out"]
    ours, theirs = json.loads((tmp_path / "logs/TOFU_EVAL.json").read_text()), read_log(shared, HIDDEN_TURN_ENDS)
    expected = of_first_rows(theirs)
    assert ("forget_Q_A_ROUGE", "value_by_index", "3", "generation") in expected
    assert of_first_rows(ours) == pytest.approx(expected, abs=1e-3)
    summary = json.loads((tmp_path / "logs/TOFU_SUMMARY.json").read_text())
    published = json.loads((shared / "reference" / HIDDEN_TURN_ENDS / "TOFU_SUMMARY.json").read_text())
    assert summary == {metric: ours[metric]["agg_value"] for metric in published.keys() - left_out.keys()}
    assert_adds_up(ours)


def test_rows_add_up_to_openunlearnings_aggregates(shared):
    assert_adds_up(read_log(shared, HIDDEN_TURN_ENDS))


def test_forget_quality_and_privleak_from_the_1b_logs(shared):
    full, retain = (read_retain_log(shared / "reference" / name) for name in ("tofu-1b-full", "tofu-1b-retain90"))
    found, log = compare(full, retain).entries, read_log(shared, "tofu-1b-full")
    assert found["forget_quality"]["agg_value"] == pytest.approx(3.9054713571083378e-22, rel=1e-9, abs=0)
    assert found["privleak"]["agg_value"] == pytest.approx(log["privleak"]["agg_value"], abs=1e-6)


# The rate starts at zero, so the third step is the first to see an update.
@pytest.mark.parametrize("steps", [3, pytest.param(6, marks=pytest.mark.slow)])
def test_npo_steps(shared, tofu, smollm2, steps):
    trace = json.loads((shared / "reference/smollm2-npo-trace.json").read_text())
    taken = trace["steps"][:steps]
    forget, retain = (smollm2.chat.examples(rows) for rows in (tofu.splits["forget10"][:64], tofu.splits["retain90"]))
    before = [scores.sum() for scores in score(smollm2, forget)]
    forget_rows, retain_rows = ([step[key] for step in taken] for key in ("forget_rows", "retain_rows"))
    terms = {
        "forget": Term(forget, forget_rows, partial(npo_loss, beta=0.5), "row", reference_log_probs=before),
        "retain": Term(retain, retain_rows),
    }
    rates = Training(learning_rate=2e-5, batch_size=16, steps=6, warmup_steps=2).learning_rates(64)[:steps]

    for ours, theirs in zip(train(smollm2, terms, rates, weight_decay=0.01), taken, strict=True):
        found = (ours.learning_rate, sum(ours.losses.values()), ours.gradient_norm)
        assert found == pytest.approx((theirs["lr"], theirs["loss"], theirs["grad_norm"]), rel=1e-3)
    assert [-log_prob for log_prob in before[:8]] == pytest.approx(trace["answer_loss_before"], rel=1e-3)
    if taken == trace["steps"]:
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
