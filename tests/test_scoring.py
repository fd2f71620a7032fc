import numpy as np
import pytest
import torch
from helpers import build, stock_log_probs, tangled_examples
from transformers import AutoModelForCausalLM

from sdu.engine.attention import Routes
from sdu.engine.chat import Example
from sdu.engine.generate import generate
from sdu.engine.load import load_chat
from sdu.engine.memory import Budget
from sdu.engine.model import Model
from sdu.engine.score import micro_batches, score
from sdu.engine.settings import Runtime, Sampling
from sdu.engine.tree import consecutive, pack


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_distinct_prefix_once(seed):
    rows = [example.context for example in tangled_examples(seed, 40)]
    ((indices, tree),) = pack(rows, 10_000)
    assert len(tree.tokens) == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    for index, path, length in zip(indices, tree.paths, tree.lengths, strict=True):
        assert list(zip(tree.tokens[path[:length]], tree.positions[path[:length]], strict=True)) == rows[index]


def test_trees_keep_to_their_budget_and_lose_no_row():
    rows = [example.context for example in tangled_examples(0, 40)]
    trees = list(pack(rows, 12))
    assert sorted(index for indices, _ in trees for index in indices) == list(range(len(rows)))
    assert max(len(tree.tokens) for _, tree in trees) <= 12


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("micro_batch_tokens", [1, 9, 2048])
def test_packed_scores_equal_the_stock_models(load_tiny, tiny_folder, seed, micro_batch_tokens):
    stock = AutoModelForCausalLM.from_pretrained(tiny_folder)
    model = load_tiny(micro_batch_tokens=micro_batch_tokens)
    model.budget.most_head_rows = 4
    examples = tangled_examples(seed)
    for example, found in zip(examples, score(model, examples), strict=True):
        np.testing.assert_allclose(found, stock_log_probs(stock, example.prompt, example.answer).detach(), atol=1e-4)


def test_a_long_row_among_short_ones_is_scored_exactly_and_pads_none_of_them(load_tiny, tiny_folder):
    stock, model = AutoModelForCausalLM.from_pretrained(tiny_folder), load_tiny(micro_batch_tokens=4096)
    text = tuple(np.random.default_rng(0).integers(10, 400, 700).tolist())
    model.max_length = 1000
    examples = [*tangled_examples(0, 200), Example(text[:300], text[300:], tuple(range(300)))]
    for example, found in list(zip(examples, score(model, examples), strict=True))[-4:]:
        np.testing.assert_allclose(found, stock_log_probs(stock, example.prompt, example.answer).detach(), atol=1e-4)
    ((_, tree),) = pack([example.context for example in examples], 4096)
    model.budget.attention_overhead = 0
    routes = Routes(tree, None, model.tensor, model.budget)
    assert sum(part.depths.size * part.positions.shape[1] for part in routes.rectangles) < 700 * 700


def test_padding_does_not_pile_up_on_one_node(load_tiny):
    """On CUDA the backward pass would add those copies' gradients one after another."""
    rows = [consecutive([length] * length) for length in range(1, 41)]
    ((_, tree),) = pack(rows, 4096)
    (budget := load_tiny().budget).attention_overhead = 10**9
    routes = Routes(tree, None, torch.as_tensor, budget)
    assert (len(routes.keys), routes.keys.bincount().max()) == (40 * 40, 40)


@pytest.mark.parametrize("keys", [1, 30])
def test_gathering_few_keys_at_a_time_changes_no_score_or_output(load_tiny, keys):
    model, examples = load_tiny(), tangled_examples(0, 40)
    prompts, sampling = [e.prompt for e in examples], Sampling(temperature=1, samples=3, max_new_tokens=6)
    scores, outputs = score(model, examples), generate(model, prompts, sampling)

    model.budget.gathered_keys = lambda: keys
    np.testing.assert_allclose(np.concatenate(score(model, examples)), np.concatenate(scores), atol=1e-5)
    assert generate(model, prompts, sampling) == outputs
    ((_, tree),) = pack([example.context for example in examples], 4096)
    shapes = [part.positions.shape for part in Routes(tree, None, model.tensor, model.budget).rectangles]
    assert all(rows == 1 or rows * length <= keys for rows, length in shapes)


@pytest.mark.parametrize(
    ("kind", "gradients", "in_parts"),
    [("cpu", False, True), ("cpu", True, False), ("cuda", False, False), ("cuda", True, False)],
)
def test_only_a_cpu_without_gradients_works_a_cacheful_at_a_time(load_tiny, kind, gradients, in_parts):
    config = load_tiny().network.config
    budget = Budget(config, torch.empty(50_000, config.hidden_size, device="meta"), Runtime(kind, "float32"))
    budget.attention_overhead = 0
    ((_, tree),) = pack([consecutive([0]), consecutive(range(1, 200))], 4096)
    with torch.set_grad_enabled(gradients):
        parts = list(Routes(tree, None, torch.as_tensor, budget).gather(torch.ones(len(tree.tokens), 2)))
        assert (budget.head_rows() < budget.most_head_rows) == in_parts
    assert len({part.untyped_storage().data_ptr() for part in parts}) == (2 if in_parts else 1)


def test_hidden_turn_ends_equal_masking_them(load_tiny, tiny_folder, corpus):
    stock, model = AutoModelForCausalLM.from_pretrained(tiny_folder), load_tiny()
    rows = corpus.forget[:4]
    true, hidden = model.chat.examples(rows), model.chat.examples(rows, hide_turn_ends=True)
    for example, found, unmasked in zip(true, score(model, hidden), score(model, true), strict=True):
        masked = stock_log_probs(stock, example.prompt, example.answer, model.chat.turn_end)
        np.testing.assert_allclose(found, masked.detach(), atol=1e-4)
        assert np.abs(found - unmasked).max() > 0.01


# At width 256 a CPU's matrix products go to oneDNN, if it has AVX-512.
# Qwen2, the paraphraser's architecture, has biases.
@pytest.mark.parametrize(("architecture", "width"), [("llama", 256), ("qwen2", 256)])
def test_packed_gradients_equal_the_stock_models(tiny_folder, device, monkeypatch, architecture, width):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX512")
    stock, network = (build(architecture, hidden_size=width, tie_word_embeddings=True) for _ in "ab")
    model = Model(network.to(device), load_chat(tiny_folder), Runtime(device, micro_batch_tokens=20))
    model.budget.most_head_rows, model.budget.attention_overhead = 4, 0
    examples = tangled_examples(1)
    sum(stock_log_probs(stock, example.prompt, example.answer).sum() for example in examples).backward()
    for batch in micro_batches(model, examples, 20):
        batch.read(batch.indices).sum().backward()
    for expected, found in zip(stock.parameters(), network.parameters(), strict=True):
        assert (found.grad.cpu() - expected.grad).norm() <= 1e-4 * expected.grad.norm() + 1e-5
