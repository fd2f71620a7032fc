import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import stock_greedy
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, TopPLogitsWarper

from sdu.engine.draw import draw
from sdu.engine.generate import generate_tokens
from sdu.engine.load import load_model
from sdu.engine.pool import Pool
from sdu.engine.settings import Runtime, Sampling
from sdu.hashing import derive_seed


@pytest.fixture
def prompts(load_tiny, corpus):
    return load_tiny().chat.prompts([row.question for row in corpus.forget[:8]])


def test_greedy_output_equals_the_stock_models(load_tiny, tiny_folder, prompts):
    stock, model = AutoModelForCausalLM.from_pretrained(tiny_folder), load_tiny(micro_batch_tokens=40)
    model.chat.stop_tokens = list(range(30))  # so that rows end at different steps
    prompts = [*prompts, prompts[0][:5], prompts[0]]
    found = generate_tokens(model, prompts, Sampling(max_new_tokens=12))
    assert found == [[stock_greedy(stock, prompt, model.chat.stop_tokens, 12)] for prompt in prompts]
    assert len({len(tokens) for (tokens,) in found}) > 2


@pytest.mark.parametrize(("temperature", "top_p"), [(0.2, 1.0), (0.4, 1.0), (0.5, 0.6)])
def test_sampled_frequencies_match_the_exact_probabilities(load_tiny, tiny_folder, prompts, temperature, top_p):
    """Over pairs of tokens, so a branch that split or read the pool wrongly would show."""
    stock, model = AutoModelForCausalLM.from_pretrained(tiny_folder), load_tiny()
    model.chat.stop_tokens = []
    prompt, samples = prompts[0], 10_000

    def next_token(rows):
        logits = stock(torch.tensor(rows)).logits[:, -1].detach() / temperature
        return (TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits).double().softmax(-1)

    first = next_token([prompt])[0]
    expected = samples * first[:, None] * next_token([(*prompt, token) for token in range(len(first))])
    sampling = Sampling(temperature=temperature, top_p=top_p, samples=samples, max_new_tokens=2)
    counts = Counter(generate_tokens(model, [prompt], sampling)[0])

    assert all(expected[pair] > 0 for pair in counts)
    common = [tuple(pair) for pair in (expected >= 5).nonzero().tolist()]
    assert len(common) > 10
    observed, wanted = [counts[pair] for pair in common], [expected[pair].item() for pair in common]
    if samples - sum(wanted) > 1e-6:
        observed, wanted = [*observed, samples - sum(observed)], [*wanted, samples - sum(wanted)]
    assert chisquare(observed, wanted).pvalue > 1e-3


def test_the_tail_of_a_flat_distribution_is_reachable():
    """No top-k: transformers would stop at the 50 likeliest tokens."""
    logits = torch.linspace(0, -1, 5000)[None]
    uniforms = torch.linspace(0, 1 - 1e-9, 20_000, dtype=torch.float64)
    rows = torch.zeros(20_000, dtype=torch.long)
    assert len(draw(logits, rows, uniforms, Sampling(temperature=1)).unique()) == 5000
    nucleus = TopPLogitsWarper(0.9)(None, logits).isfinite().sum()
    assert len(draw(logits, rows, uniforms, Sampling(temperature=1, top_p=0.9)).unique()) == nucleus


@pytest.mark.parametrize("vocabulary", [3, 256, 1000])
def test_a_draw_inverts_the_cumulative_distribution(device, vocabulary):
    generator = torch.Generator().manual_seed(0)
    logits = 8 * torch.randn(5, vocabulary, generator=generator)
    logits[:, [0, -1]] = -torch.inf
    rows = torch.randint(5, (3000,), generator=generator)
    uniforms = torch.rand(3000, dtype=torch.float64, generator=generator)
    uniforms[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    tokens = draw(logits.to(device), rows.to(device), uniforms.to(device), Sampling(temperature=2)).cpu()
    chances = (logits.double() / 2).softmax(-1)
    own, upto = chances[rows, tokens], chances.cumsum(-1)[rows, tokens]
    assert ((own > 0) & (upto - own - 1e-6 <= uniforms) & (uniforms <= upto + 1e-6)).all()


@pytest.mark.parametrize("temperature", [0, 0.7, 1.5])
@pytest.mark.parametrize(("pool_tokens", "pass_tokens"), [(100, None), (300, 7), (2**16, None)])
def test_drafts_and_refills_give_each_sample_what_a_plain_loop_would(
    models, corpus, device, monkeypatch, temperature, pool_tokens, pass_tokens
):
    """On a model that mostly follows its hints, with some that are wrong, empty or too long."""
    monkeypatch.setattr("sdu.engine.memory._MOST_POOL_TOKENS", pool_tokens)
    monkeypatch.setattr("sdu.engine.decode._GROWTH_TOKENS", 1)  # so that branches start, and then have to wait
    stock = AutoModelForCausalLM.from_pretrained(models["npo-42"])
    model = load_model(models["npo-42"], Runtime(device, micro_batch_tokens=pass_tokens))
    likely = model.chat.examples([*corpus.targets[:3], *corpus.retain[:3], corpus.background[0]])
    likely[3:6] = [
        replace(e, answer=a)
        for e, a in zip(likely[3:], [likely[0].answer, (), likely[5].answer[:-1] * 9], strict=False)
    ]
    prompts = [*(example.prompt for example in likely), (7,)]
    sampling = Sampling(temperature=temperature, samples=4, max_new_tokens=11)

    def plainly(prompt, number):
        tokens = ()
        for uniform in np.random.default_rng(derive_seed(5, prompt, number)).random(11):
            logits = stock(torch.tensor([prompt + tokens])).logits[0, -1].detach().double()
            token = int(
                ((logits / temperature).softmax(-1).cumsum(0) <= uniform).sum() if temperature else logits.argmax()
            )
            if token in model.chat.stop_tokens:
                break
            tokens += (token,)
        return tokens

    expected = [[plainly(prompt, number) for number in range(4)] for prompt in prompts]
    assert generate_tokens(model, prompts, sampling, 5, likely=likely) == expected
    cuts = dict(zip(prompts, [1, 2, 4, 99, 3, 7, 10, 5], strict=True))
    cut = [[tokens[: cuts[prompt]] for tokens in samples] for prompt, samples in zip(prompts, expected, strict=True)]
    assert generate_tokens(model, prompts, sampling, 5, likely=likely, cut_after=cuts) == cut


def test_a_memorised_answer_takes_fewer_passes_than_it_has_tokens(models, corpus):
    model, passes = load_model(models["original"], Runtime()), []
    model.final_norm.register_forward_hook(lambda *_: passes.append(1))
    (example,) = model.chat.examples(corpus.targets[:1])
    assert generate_tokens(model, [example.prompt], Sampling(), likely=[example]) == [[example.answer[:-1]]]
    assert len(passes) <= 3 < len(example.answer)


def test_no_pass_is_larger_than_a_micro_batch(load_tiny):
    model, sizes = load_tiny(micro_batch_tokens=16), []
    model.final_norm.register_forward_hook(lambda module, given, output: sizes.append(output.shape[1]))
    generate_tokens(model, [(5, 6), (7, 8), (9,) * 40], Sampling(temperature=1, samples=100, max_new_tokens=4))
    assert max(sizes) == 16


def test_the_pool_holds_the_live_branches_and_not_all_that_were(load_tiny, monkeypatch):
    monkeypatch.setattr("sdu.engine.memory._MOST_POOL_TOKENS", 128)
    sizes, write = [], Pool.write
    monkeypatch.setattr(Pool, "write", lambda *given: sizes.append(len(stored := write(*given))) or stored)
    prompts = [(token,) * 10 for token in range(20, 120)]
    generate_tokens(load_tiny(), prompts, Sampling(temperature=1, samples=3, max_new_tokens=6))
    assert max(sizes) <= 2 * 128


def test_samples_share_a_prompt_that_is_longer_than_the_pool_should_be(load_tiny, monkeypatch):
    monkeypatch.setattr("sdu.engine.memory._MOST_POOL_TOKENS", 128)
    model, sizes = load_tiny(), []
    model.budget._layers = 30  # with two, the copies that attention gathers would outweigh the pool
    model.final_norm.register_forward_hook(lambda module, given, output: sizes.append(output.shape[1]))
    generate_tokens(model, [tuple(range(20, 320))], Sampling(temperature=2, samples=16, max_new_tokens=3))
    assert 300 < sum(sizes) < 2 * 300


def test_samples_depend_on_the_seed_and_not_on_the_batch(load_tiny, prompts, monkeypatch):
    model, sampling = load_tiny(), Sampling(temperature=0.5, samples=6, max_new_tokens=6)
    together = generate_tokens(model, prompts, sampling, seed=1)
    assert generate_tokens(model, prompts, sampling, seed=2) != together
    assert [generate_tokens(model, [prompt], sampling, seed=1)[0] for prompt in prompts] == together
    fewer = generate_tokens(model, prompts, sampling.model_copy(update={"samples": 2}), seed=1)
    assert fewer == [samples[:2] for samples in together]

    monkeypatch.setattr("sdu.engine.memory._MOST_POOL_TOKENS", 60)
    model.budget.most_head_rows = 8
    assert generate_tokens(model, prompts, sampling, seed=1) == together


@pytest.mark.parametrize(
    "defaults",
    [
        {"top_k": 1},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "temperature": 0.6},
        {"top_p": 0.1, "repetition_penalty": 5.0},
    ],
)
def test_a_models_own_generation_settings_have_no_effect(tiny_folder, tmp_path, prompts, defaults):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0} | defaults))
    sampling = Sampling(temperature=1, samples=8, max_new_tokens=5)
    plain, configured = (generate_tokens(load_model(f, Runtime()), prompts, sampling) for f in (tiny_folder, folder))
    assert configured == plain
    assert len(set(plain[0])) > 1
    load_model(folder, Runtime()).save(tmp_path / "saved")
    assert generate_tokens(load_model(tmp_path / "saved", Runtime()), prompts, sampling) == plain


def test_stop_tokens_are_taken_from_the_generation_settings(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert load_model(folder, Runtime()).chat.stop_tokens == [0, 7, 9]
