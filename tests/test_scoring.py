import random

import numpy as np
import pytest
import torch
import transformers
from helpers import stock_log_probs
from transformers import AutoModelForCausalLM

from sdu.engine.chat import Example
from sdu.engine.model import Model, load_chat
from sdu.engine.score import micro_batches, score
from sdu.engine.settings import Runtime
from sdu.engine.tree import pack
from sdu.errors import SduError


def tangled_examples(seed, count=12):
    """From three tokens only, so that rows repeat, branch, and end inside one another."""
    generator = random.Random(seed)

    def tokens():
        return tuple(generator.choices([10, 11, 12], k=generator.randint(1, 5)))

    prompts = [tokens() for _ in range(count)]
    return [Example(prompt, tokens(), tuple(range(len(prompt)))) for prompt in prompts + prompts[:3]]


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
    model.head_chunk = 4
    examples = tangled_examples(seed)
    for example, found in zip(examples, score(model, examples), strict=True):
        np.testing.assert_allclose(found, stock_log_probs(stock, example.prompt, example.answer).detach(), atol=1e-4)


def test_hidden_turn_ends_equal_masking_them(load_tiny, tiny_folder, corpus):
    stock, model = AutoModelForCausalLM.from_pretrained(tiny_folder), load_tiny()
    rows = corpus.forget[:4]
    true, hidden = model.chat.examples(rows), model.chat.examples(rows, hide_turn_ends=True)
    for example, found, unmasked in zip(true, score(model, hidden), score(model, true), strict=True):
        masked = stock_log_probs(stock, example.prompt, example.answer, model.chat.turn_end)
        np.testing.assert_allclose(found, masked.detach(), atol=1e-4)
        assert np.abs(found - unmasked).max() > 0.01


def build(tiny_folder, architecture, **config):
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    settings = shape | {"vocab_size": 400, "num_hidden_layers": 2, "initializer_range": 0.1, "pad_token_id": None}
    return AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(architecture, **settings | config))


# At width 256 a CPU's matrix products go to oneDNN. Qwen2, the paraphraser's architecture, has biases.
@pytest.mark.parametrize(("architecture", "width"), [("llama", 32), ("llama", 256), ("qwen2", 256)])
def test_packed_gradients_equal_the_stock_models(tiny_folder, device, architecture, width):
    stock, network = (build(tiny_folder, architecture, hidden_size=width, tie_word_embeddings=True) for _ in "ab")
    model = Model(network.to(device), load_chat(tiny_folder), Runtime(device, micro_batch_tokens=20))
    examples = tangled_examples(1)
    sum(stock_log_probs(stock, example.prompt, example.answer).sum() for example in examples).backward()
    for batch in micro_batches(model, examples):
        batch.values.sum().backward()
    for expected, found in zip(stock.parameters(), network.parameters(), strict=True):
        assert (found.grad.cpu() - expected.grad).norm() <= 1e-4 * expected.grad.norm() + 1e-5


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("gemma2", {"head_dim": 8}),  # soft-caps
        ("granite", {"logits_scaling": 4.0}),  # rescales its logits
        ("mistral", {"sliding_window": 4}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),  # mixes positions by convolution
    ],
)
def test_a_model_that_the_tree_would_misread_is_refused_by_name(tiny_folder, architecture, config):
    network = build(tiny_folder, architecture, **config)
    with pytest.raises(SduError, match=f"cannot run {type(network).__name__} exactly"):
        Model(network, load_chat(tiny_folder), Runtime())


def test_a_sliding_window_is_exact_up_to_its_length_and_refused_beyond(tiny_folder):
    stock, network = (build(tiny_folder, "mistral", sliding_window=16) for _ in "ab")
    model = Model(network, load_chat(tiny_folder), Runtime())
    prompt = tuple(range(10, 22))
    (found,) = score(model, [Example(prompt, (5,) * 5, tuple(range(12)))])
    np.testing.assert_allclose(found, stock_log_probs(stock, prompt, (5,) * 5).detach(), atol=1e-4)
    with pytest.raises(SduError, match="17 tokens is longer than the 16"):
        score(model, [Example(prompt, (5,) * 6, tuple(range(12)))])
