import math
from itertools import islice

import pytest
import torch
from helpers import build, stock_log_probs
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from sdu.engine import optimizer
from sdu.engine.generate import generate
from sdu.engine.load import load_chat
from sdu.engine.model import Model
from sdu.engine.optimizer import AdamW
from sdu.engine.score import score
from sdu.engine.settings import Runtime, Sampling, Training
from sdu.engine.terms import shuffled_batches
from sdu.engine.train import finetune
from sdu.errors import SduError
from sdu.methods.unlearning import METHODS, NpoSettings, unlearn
from sdu.metrics.leak import LeakSettings, measure_leakage
from sdu.metrics.utility import UtilitySettings, measure_utility

NPO = NpoSettings(learning_rate=1e-3, batch_size=6, steps=4, warmup_steps=1, alpha=0.7, gamma=1.3, weight_decay=0.5)


def test_schedules_have_the_protocols_lengths_and_shape():
    paper = Training(learning_rate=1, batch_size=16, epochs=10, warmup_epochs=1)
    assert [len(paper.learning_rates(rows)) for rows in (400, 453, 5)] == [250, 280, 10]
    assert [paper.learning_rates(400)[step] for step in (0, 5, 25, 249)] == pytest.approx([0, 0.2, 1, 1 / 225])
    assert Training(learning_rate=1, batch_size=16, steps=4).learning_rates(20) == [1, 0.75, 0.5, 0.25]


def test_batches_are_cut_from_one_stream_of_reshuffled_epochs():
    batches = list(islice(shuffled_batches(20, 16, seed=0), 5))
    stream = [row for batch in batches for row in batch]
    epochs = [stream[start : start + 20] for start in range(0, 80, 20)]
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert sorted(next(shuffled_batches(3, 16, seed=0))) == [0, 1, 2]


def test_npo_equals_a_plain_loop_on_the_stock_model(load_tiny, tiny_folder, corpus, monkeypatch):
    monkeypatch.setattr(optimizer, "_GROUP_ELEMENTS", 10_000)
    model = load_tiny()
    log = unlearn(model, corpus.forget, corpus.retain, NPO, seed=0)

    stock, reference = (AutoModelForCausalLM.from_pretrained(tiny_folder) for _ in "ab")
    groups = [
        {"params": [p for name, p in stock.named_parameters() if ("norm" in name) == is_norm], "weight_decay": decay}
        for is_norm, decay in ((False, NPO.weight_decay), (True, 0.0))
    ]
    adam = torch.optim.AdamW(groups)
    forget, retain = model.chat.examples(corpus.forget), model.chat.examples(corpus.retain)

    def scores(network, examples, rows):
        return [stock_log_probs(network, examples[row].prompt, examples[row].answer) for row in rows]

    for step in log.steps:
        now, before = (
            torch.stack([s.sum() for s in scores(network, forget, step.rows["forget"])])
            for network in (stock, reference)
        )
        loss = -NPO.gamma * 4 * torch.sigmoid(-0.5 * (now - before.detach())).log().mean()
        loss -= NPO.alpha * torch.cat(scores(stock, retain, step.rows["retain"])).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 1)
        assert (sum(step.losses.values()), step.gradient_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        for group in adam.param_groups:
            group["lr"] = step.learning_rate
        adam.step()
        adam.zero_grad()
    for found, expected, start in zip(*(n.parameters() for n in (model.network, stock, reference)), strict=True):
        assert (found.cpu() - expected).norm() < 1e-2 * (expected - start).norm()


@pytest.mark.parametrize("micro_batch_tokens", [1, 60])
def test_micro_batch_size_changes_nothing_in_float32(load_tiny, corpus, micro_batch_tokens):
    start, whole, split = load_tiny(), load_tiny(), load_tiny(micro_batch_tokens=micro_batch_tokens)
    expected, found = (unlearn(model, corpus.forget, corpus.retain, NPO, seed=0) for model in (whole, split))
    for ours, theirs in zip(found.steps, expected.steps, strict=True):
        assert ours.losses == pytest.approx(theirs.losses, rel=1e-4)
        assert ours.gradient_norm == pytest.approx(theirs.gradient_norm, rel=1e-4)
    for ours, theirs, first in zip(*(m.network.parameters() for m in (split, whole, start)), strict=True):
        assert (ours - theirs).norm() < 1e-2 * (theirs - first).norm()


def adam_steps(precision, device, start, gradients, rate):
    weight = torch.nn.Parameter(torch.tensor([start], dtype=torch.bfloat16, device=device))
    adam = AdamW([weight], precision, weight_decay=0.01)
    for gradient in gradients:
        weight.grad = torch.full_like(weight, gradient)
        adam.step(rate, adam.gradient_norm())
    return weight[0].tolist()


def test_pure_bfloat16_steps_equal_a_worked_example(device):
    """Under a steady gradient Adam moves by the rate, 2e-5, at each step. bfloat16's spacing just below

    2^-10 is 2^-18, so a step is 5.24 spaces and rounds to 5;
    2^-7 is 2^-15, so a step is 0.66 spaces and rounds to 1;
    2^-6 is 2^-14, so a step is 0.33 spaces and rounds to none.
    """
    start = [2**-10, 2**-7, 2**-6]
    assert adam_steps("pure-bfloat16", device, start, [0.25] * 10, 2e-5) == [
        2**-10 - 50 * 2**-18,
        2**-7 - 10 * 2**-15,
        2**-6,
    ]
    # Master weights add up all ten steps first: 52.4, 6.55 and 3.28 spaces.
    assert adam_steps("bfloat16", device, start, [0.25] * 10, 2e-5) == [
        2**-10 - 52 * 2**-18,
        2**-7 - 7 * 2**-15,
        2**-6 - 3 * 2**-14,
    ]


def test_pure_bfloat16_keeps_its_moments_in_float32(device):
    """In bfloat16 a variance times 0.999 rounds back to itself, and the weight would end elsewhere."""
    gradients = [0.5] + [2**-8] * 400
    weight = mean = variance = 0.0
    for step, gradient in enumerate(gradients, 1):
        mean, variance = 0.9 * mean + 0.1 * gradient, 0.999 * variance + 0.001 * gradient**2
        update = mean / (1 - 0.9**step) / (math.sqrt(variance / (1 - 0.999**step)) + 1e-8)
        weight = torch.tensor(weight * (1 - 1e-3 * 0.01) - 1e-3 * update).bfloat16().item()
    assert adam_steps("pure-bfloat16", device, [0.0], gradients, 1e-3) == [weight]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "pure-bfloat16"])
def test_each_precision_learns_and_repeats_bit_for_bit(load_tiny, corpus, precision):
    first, second = load_tiny(precision=precision), load_tiny(precision=precision)
    settings = Training(learning_rate=5e-3, batch_size=4, steps=20)
    for model in (first, second):
        steps = finetune(model, model.chat.examples(corpus.forget[:4]), settings, seed=0)
    assert steps[-1].losses["likelihood"] < steps[0].losses["likelihood"] / 4
    assert first.weights_hash() == second.weights_hash() != load_tiny(precision=precision).weights_hash()


def test_a_loss_that_is_not_finite_stops_training(load_tiny, corpus):
    model = load_tiny()
    with pytest.raises(SduError, match=r"not finite at step \d+ of 5"):
        finetune(model, model.chat.examples(corpus.forget), Training(learning_rate=1e30, batch_size=4, steps=5), 0)


class GpuRehearsal(TorchDispatchMode):
    """Objects to what a CPU forgives and a GPU does not."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__.rstrip("_")
        # These have no deterministic CUDA kernel.
        assert name not in {"put", "histc", "bincount", "kthvalue", "median", "nll_loss2d_forward"}
        assert not (name == "cumsum" and args[0].is_floating_point())
        result = operation(*args, **kwargs or {})
        assert not any(isinstance(x, torch.Tensor) and x.is_meta for x in tree_leaves((args, result))), name
        return result


@pytest.mark.parametrize("method", ["npo", "npo_kl"])
def test_training_keeps_the_logits_of_one_chunk_and_not_of_a_batch(load_tiny, corpus, method):
    model, kept = load_tiny(), []
    model.budget.most_head_rows, vocabulary = 8, len(model.head.weight)

    def note(tensor):
        if tensor.shape[-1:] == (vocabulary,) and len(tensor) != model.config.hidden_size:
            kept.append(len(tensor))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        unlearn(model, corpus.forget, corpus.retain, NPO.model_copy(update={"steps": 1}), 0, method=METHODS[method])
    assert 0 < sum(kept) <= 4 * 8  # of some 250 answer tokens


def test_the_host_waits_for_the_device_no_more_often_with_more_rows_or_weights(tiny_folder, corpus, device):
    def waits(rows, layers):
        network = build("llama", num_hidden_layers=layers).to(device)
        model, seen = Model(network, load_chat(tiny_folder), Runtime(device, micro_batch_tokens=4096)), []
        model.chat.stop_tokens, model.budget.cheap_tokens = [], 0
        examples = model.chat.examples(corpus.forget[:rows])

        class Counting(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function.__name__ in ("item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__"):
                    seen.append(function.__name__)
                return function(*args, **kwargs or {})

        with Counting():
            finetune(model, examples, Training(learning_rate=1e-3, batch_size=rows, steps=2), 0)
            score(model, examples)
            generate(model, [e.prompt for e in examples], Sampling(temperature=1, samples=rows, max_new_tokens=3))
        return len(seen)

    assert 0 < waits(2, 1) == waits(16, 3)


@pytest.mark.parametrize("precision", ["bfloat16", "pure-bfloat16"])
def test_no_tensor_is_made_on_the_default_device_and_every_kernel_is_deterministic(load_tiny, corpus, precision):
    model = load_tiny(precision=precision)
    with GpuRehearsal(), torch.device("meta"):  # the default device is now not the model's, as on a GPU
        with pytest.raises(AssertionError):
            torch.zeros(1)
        unlearn(model, corpus.forget, corpus.retain, NPO, seed=0, hide_turn_ends=True)
        measure_leakage(model, corpus.targets[:2], LeakSettings(max_new_tokens=3), seed=0)
        measure_utility(model, corpus.utility, UtilitySettings(max_new_tokens=3))
        generate(model, [(1, 2)], Sampling(temperature=0.9, top_p=0.95, samples=4, max_new_tokens=3))
    assert torch.are_deterministic_algorithms_enabled()
