"""Each unlearning method against its equation, written out on the stock model."""

import math
from pathlib import Path

import pytest
import torch
from helpers import stock_log_probs, write_csv
from torch.nn.functional import kl_div, logsigmoid
from transformers import AutoModelForCausalLM

from sdu.data.records import QA
from sdu.engine import train
from sdu.engine.load import load_model
from sdu.engine.score import score
from sdu.engine.settings import Runtime, with_changes
from sdu.engine.terms import Answers
from sdu.errors import SduError
from sdu.methods import unlearning
from sdu.methods.leak_directed import keyword_examples
from sdu.methods.losses import dpo_loss, npo_loss, simnpo_loss
from sdu.methods.unlearning import METHODS, method_of, unlearn


def test_losses_on_worked_values():
    log_probs = torch.tensor([[-1.0, -2.0], [-5.0, 0.0]])
    answers = Answers(log_probs, tokens=torch.tensor([2, 1]), reference_log_prob=torch.tensor([-3.0, -3.0]))
    assert npo_loss(answers, 0.5).tolist() == pytest.approx([4 * math.log(2), 4 * math.log(1 + math.exp(-1))])
    assert simnpo_loss(answers, 2, 1).tolist() == pytest.approx(
        [math.log1p(math.exp(-1)), math.log1p(math.exp(-8))], rel=1e-4
    )
    assert dpo_loss(answers, 0.5).tolist() == pytest.approx([4 * math.log(1 + math.exp(-1))])


def objective(name, settings, stock, start, terms, step):
    def rows(term, offset=0, width=1):
        return [terms[term].examples[width * row + offset] for row in step.rows[term]]

    def scores(network, examples):
        return [stock_log_probs(network, example.prompt, example.answer) for example in examples]

    def ratio(examples):
        return torch.stack(
            [a.sum() - b.sum() for a, b in zip(scores(stock, examples), scores(start, examples), strict=True)]
        )

    def outputs(network, examples, pick):
        passes = (network(torch.tensor([e.prompt + e.answer[:-1]]), output_hidden_states=True) for e in examples)
        return torch.cat([pick(output)[0, -len(e.answer) :] for output, e in zip(passes, examples, strict=True)])

    if name in ("grad_ascent", "grad_diff"):
        forget = torch.cat(scores(stock, rows("forget"))).mean()
    elif name in ("npo", "npo_kl", "npo_keyword", "npo_mining"):
        forget = -2 / 0.1 * logsigmoid(-0.1 * ratio(rows("forget"))).mean()
    elif name == "simnpo":
        forget = -2 / 4.5 * logsigmoid(-4.5 * torch.stack([s.mean() for s in scores(stock, rows("forget"))])).mean()
    elif name == "dpo":
        forget = -2 / 0.1 * logsigmoid(0.1 * (ratio(rows("forget", 0, 2)) - ratio(rows("forget", 1, 2)))).mean()
    else:
        goal = terms["forget"].loss.keywords["goal"].cpu().float()
        assert (goal.norm().item(), goal.min() >= 0) == (pytest.approx(6.5), True)
        forget = (outputs(stock, rows("forget"), lambda output: output.hidden_states[1]) - goal).square().mean()

    if name == "grad_ascent":
        return [forget]
    if name == "npo_kl":
        after, before = (
            outputs(n, rows("retain"), lambda output: output.logits.log_softmax(-1)) for n in (stock, start)
        )
        retain = kl_div(after, before, reduction="batchmean", log_target=True)
    elif name == "rmu":
        after, before = (outputs(n, rows("retain"), lambda output: output.hidden_states[1]) for n in (stock, start))
        retain = (after - before).square().mean()
    else:
        retain = -torch.cat(scores(stock, rows("retain"))).mean()
    return [settings.gamma * forget, settings.alpha * retain]


@pytest.mark.parametrize("micro_batch_tokens", [1, 2048])
@pytest.mark.parametrize("name", [name for name in METHODS if name != "task_vector"])  # test_deep.py has that
def test_each_methods_loss_and_gradient_are_its_equations(
    load_tiny, tiny_folder, corpus, monkeypatch, name, micro_batch_tokens
):
    """At the second step, when the model has left its start."""
    terms = {}
    monkeypatch.setattr(
        unlearning, "train", lambda model, given, *rest: terms.update(given) or train.train(model, given, *rest)
    )
    model = load_tiny(micro_batch_tokens=micro_batch_tokens)
    model.budget.most_head_rows = 16
    stock, start = (AutoModelForCausalLM.from_pretrained(tiny_folder) for _ in "ab")
    start.requires_grad_(False)
    briefly = {"samples": 1, "max_new_tokens": 2} if name == "npo_mining" else {}
    settings = with_changes(METHODS[name].defaults, {"steps": 2, "learning_rate": 3e-3, "batch_size": 4} | briefly)

    def copy_weights(step):
        if step == 1:
            stock.load_state_dict(model.network.state_dict())

    log = unlearn(
        model,
        corpus.forget,
        corpus.retain,
        settings,
        0,
        method=METHODS[name],
        targets=corpus.targets,
        after_step=copy_weights,
    )
    expected = objective(name, settings, stock, start, terms, log.steps[1])
    assert list(log.steps[1].losses.values()) == pytest.approx([part.item() for part in expected], rel=1e-3)
    assert all(abs(part) > 1e-20 for part in expected)
    sum(expected).backward()
    pairs = zip(stock.parameters(), model.network.parameters(), strict=True)
    norm = torch.stack([theirs.grad.norm() for theirs, ours in pairs if ours.requires_grad]).norm()
    assert log.steps[1].gradient_norm == pytest.approx(norm.item(), rel=1e-3)


def test_dpo_prefers_a_refusal_to_the_same_question(load_tiny, corpus, monkeypatch):
    terms = {}
    monkeypatch.setattr(unlearning, "train", lambda model, given, *rest: terms.update(given) or [])
    model = load_tiny()
    unlearn(model, corpus.forget[:3], (), METHODS["dpo"].defaults, 0, method=METHODS["dpo"])
    preferred, forgotten = terms["forget"].examples[::2], terms["forget"].examples[1::2]
    assert forgotten == model.chat.examples(corpus.forget[:3])
    assert [example.prompt for example in preferred] == [example.prompt for example in forgotten]
    assert all(model.chat.decode(example.answer) in unlearning.REFUSALS for example in preferred)


@pytest.mark.parametrize("hide_turn_ends", [False, True])
def test_the_keyword_loss_scores_the_name_alone_and_not_an_echo_of_the_question(load_tiny, corpus, hide_turn_ends):
    model, target = load_tiny(), corpus.targets[1]
    rows = [target, QA(question=f"Who is {target.keyword}?", answer=f"{target.keyword} writes."), corpus.forget[1]]
    whole, *_ = examples = model.chat.examples(rows, hide_turn_ends=hide_turn_ends)
    (name,) = keyword_examples(model.chat, rows, examples, corpus.targets)
    assert model.chat.decode(name.answer) == target.keyword
    start = len(name.prompt) - len(whole.prompt)
    part, all_of_it = score(model, [name, whole])
    assert part == pytest.approx(all_of_it[start : start + len(part)], abs=1e-5)
    with pytest.raises(SduError, match="No answer of the forget set"):
        keyword_examples(model.chat, rows[1:], examples[1:], corpus.targets)


def test_mining_trains_on_each_name_that_the_model_gives_away(models, corpus, monkeypatch):
    terms = {}
    monkeypatch.setattr(
        unlearning, "train", lambda model, given, *rest: terms.update(given) or train.train(model, given, *rest)
    )
    model, targets, method = load_model(models["original"], Runtime()), corpus.targets[:4], METHODS["npo_mining"]
    changes = {"steps": 5, "every": 2, "learning_rate": 1e-5, "batch_size": 3, "temperature": 0.3, "max_new_tokens": 12}
    log = unlearn(model, targets, (), with_changes(method.defaults, changes), 0, method=method, targets=targets)

    leaks, by_question = terms["forget"].examples[4:], {target.question: target for target in targets}
    assert len(set(leaks)) == len(leaks) == len(log.leaks_added) == 4  # each found many times
    for leak, question, text in zip(leaks, log.forget_questions[4:], log.leaks_added, strict=True):
        assert model.chat.decode(leak.answer) == by_question[question].keyword
        assert text.endswith(by_question[question].keyword)
    assert [len(step.rows["forget"]) for step in log.steps] == [3, 3, 6, 6, 6]
    assert [step.rows["forget"][3:] for step in log.steps[2:]] == [[4, 5, 6], [7, 4, 5], [6, 7, 4]]


@pytest.mark.parametrize("method", ["npo_keyword", "npo_mining"])
def test_leak_directed_methods_find_their_keywords_or_say_how_to_give_them(sdu, files, models, corpus, method):
    write_csv(Path("plain.csv"), corpus.forget[:12])
    options = ["--steps", 12, "--lr", 2e-3, "--method", method, "--json"]
    assert "needs keywords" in sdu("unlearn", models["original"], "--forget", "plain.csv", "--out", "a", *options).error
    for out, data in {
        "a": ["--forget", "targets.csv"],
        "b": ["--forget", "plain.csv", "--targets", "targets.csv"],
    }.items():
        metrics = sdu("unlearn", models["original"], *data, "--out", out, *options).json["metrics"]
        assert metrics["forget_probability"] < metrics["forget_probability_before"] - 0.1
    if method == "npo_mining":
        assert (
            "there are only 12"
            in sdu("unlearn", models["original"], *data, "--out", "d", *options, "--set", "every=12").error
        )
    assert "no use for --targets" in sdu("unlearn", models["original"], *data, "--out", "c").error


def test_a_loss_that_averages_its_rows_is_refused(load_tiny, corpus):
    method = method_of(lambda answers: answers.log_prob.mean())
    with pytest.raises(SduError, match="one value for each row"):
        unlearn(load_tiny(), corpus.forget, (), method.defaults, 0, method=method)


def test_defaults_follow_the_changes_that_would_leave_them_useless():
    npo = METHODS["npo"].defaults
    assert with_changes(npo, {"steps": 3}).learning_rates(4000)[0] == 1e-5  # and not 0, within a warm-up of 125 steps
    assert with_changes(npo, {"epochs": 1}).learning_rates(5) == [1e-5]
    assert with_changes(npo, {"lora_rank": 8}).learning_rate == pytest.approx(1e-4)
    assert with_changes(npo, {"lora_rank": 8, "learning_rate": 3e-5}).learning_rate == 3e-5
    assert METHODS["rmu"].defaults.learning_rates(400) == [5e-5] * 150
