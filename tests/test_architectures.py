"""The engine against stock transformers, on tiny random models of each family."""

import numpy as np
import pytest
import torch
from helpers import build, stock_greedy, stock_log_probs, tangled_examples

from sdu.engine.chat import PromptFormat
from sdu.engine.generate import generate_tokens
from sdu.engine.load import load_chat, load_model
from sdu.engine.model import Model
from sdu.engine.rounding import round_weights
from sdu.engine.score import micro_batches, score
from sdu.engine.settings import Runtime, Sampling
from sdu.errors import SduError
from sdu.methods.unlearning import METHODS, unlearn
from sdu.overrides import changed

WINDOW = {"sliding_window": 5}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}
FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {"head_dim": 8},
    "mistral": WINDOW,
    # Caps so low that leaving one out would show.
    "gemma2": {
        "head_dim": 8,
        "query_pre_attn_scalar": 1,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 1.0,
        **MIXED,
    },
    "gemma3_text": {"head_dim": 8, **MIXED},
    "phi": {},
    "phi3": WINDOW,
    "olmo": {"clip_qkv": 0.5},
    "olmo2": {},
    "gpt2": {},
}


@pytest.fixture(params=FAMILIES)
def pair(request, tiny_folder, tmp_path, device):
    """The stock model, and ours from its folder."""
    stock = build(request.param, **FAMILIES[request.param])
    stock.save_pretrained(tmp_path)
    return stock, load_model(tmp_path, Runtime(device, micro_batch_tokens=64), load_chat(tiny_folder))


def test_scores_and_greedy_output_equal_the_stock_models(pair, corpus):
    stock, model = pair
    examples = model.chat.examples(corpus.forget[:5])
    hidden = score(model, model.chat.examples(corpus.forget[:5], hide_turn_ends=True))
    outputs = generate_tokens(model, [example.prompt for example in examples], Sampling(max_new_tokens=8))
    for example, found, masked, (output,) in zip(examples, score(model, examples), hidden, outputs, strict=True):
        assert len(example.prompt) > 2 * WINDOW["sliding_window"]
        for ours, turn_end in ((found, None), (masked, model.chat.turn_end)):
            np.testing.assert_allclose(
                ours, stock_log_probs(stock, example.prompt, example.answer, turn_end).detach(), atol=1e-4
            )
        assert output == stock_greedy(stock, example.prompt, model.chat.stop_tokens, 8)


def test_gradients_equal_the_stock_models(pair):
    stock, model = pair
    examples = tangled_examples(1)
    sum(stock_log_probs(stock, example.prompt, example.answer).sum() for example in examples).backward()
    for batch in micro_batches(model, examples, 20):
        batch.read(batch.indices).sum().backward()
    for expected, found in zip(stock.parameters(), model.network.parameters(), strict=True):
        assert (found.grad.cpu() - expected.grad).norm() <= 1e-4 * expected.grad.norm() + 1e-5


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_rmu_changes_only_an_mlps_output_matrix(pair, corpus, lora_rank):
    stock, model = pair
    settings = changed(METHODS["rmu"].defaults, {"steps": 2, "lora_rank": lora_rank})
    unlearn(model, corpus.forget[:4], corpus.retain[:4], settings, seed=0, method=METHODS["rmu"])
    after = model.network.state_dict()
    (moved,) = [name for name, weight in stock.state_dict().items() if not weight.equal(after[name].cpu())]
    assert moved.endswith((".0.mlp.down_proj.weight", ".0.mlp.fc2.weight", ".0.mlp.c_proj.weight"))


def test_rounding_leaves_sixteen_levels_in_each_row_and_spares_the_embeddings(pair):
    stock, model = pair
    round_weights(model, 4)
    name = model.mlp_output(1)
    before, after = (network.get_submodule(name).weight.cpu() for network in (stock, model.network))
    rows = after.T if "c_proj" in name else after
    assert 8 < max(len(row.unique()) for row in rows) <= 16
    assert (after - before).abs().max() <= (before.max() - before.min()) / 30
    assert model.head.weight.cpu().equal(stock.get_output_embeddings().weight)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("granite", {"logits_scaling": 4.0}),  # rescales its logits
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),  # mixes positions by convolution
        ("gpt_oss", {"head_dim": 8, "num_local_experts": 4}),  # attention sinks
        ("gemma3_text", {"head_dim": 8, "use_bidirectional_attention": True}),
        ("mamba", {}),
        ("bloom", {}),  # its attention is its own, with ALiBi
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_the_tree_would_misread_is_refused_by_name(tiny_folder, architecture, config, dtype):
    network = build(architecture, **config).to(dtype)
    with pytest.raises(SduError, match=f"cannot run {type(network).__name__} exactly"):
        Model(network, load_chat(tiny_folder), Runtime())


def test_a_router_is_not_taken_for_an_mlp(tiny_folder):
    with pytest.raises(SduError, match="has experts"):
        Model(build("mixtral"), load_chat(tiny_folder), Runtime()).mlp_output(0)


def test_a_template_with_no_system_turn_is_used_without_one(tiny_folder):
    template = "{{ raise_exception('no system role') if messages[0].role == 'system' else messages[0].content }}"
    chat = load_chat(tiny_folder, PromptFormat(template=template))
    assert chat.decode(chat.prompts(["Who?"])[0]) == "Who?"
    with pytest.raises(SduError, match="no system role"):
        load_chat(tiny_folder, PromptFormat(template=template, system="Be brief."))


def test_checkpointing_keeps_less_and_changes_no_weight(load_tiny, corpus):
    def trained(**runtime):
        model, kept = load_tiny(**runtime), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            log = unlearn(model, corpus.forget, corpus.retain, changed(METHODS["npo"].defaults, {"steps": 3}), seed=0)
        return log.weights_hash, sum(kept)

    (plain, all_kept), (checkpointed, some_kept) = trained(), trained(gradient_checkpointing=True)
    assert checkpointed == plain
    assert some_kept < all_kept / 2


def test_work_is_cut_to_the_memory_there_is(load_tiny, corpus, monkeypatch):
    model = load_tiny()
    sizes = []
    for free in (10**10, 10**7):
        monkeypatch.setattr("sdu.engine.memory.free_memory", lambda device, free=free: free)
        sizes.append((model.budget.scoring_tokens(), model.budget.training_tokens(0), model.budget.pool_tokens(1, 16)))
    assert all(tight < ample for ample, tight in zip(*sizes, strict=True))

    monkeypatch.setattr("sdu.engine.memory.free_memory", lambda device: 10**6)
    with pytest.raises(SduError, match="--lora"):
        unlearn(model, corpus.forget, (), METHODS["npo"].defaults, seed=0)
    assert unlearn(
        model, corpus.forget[:2], (), changed(METHODS["npo"].defaults, {"steps": 1, "lora_rank": 2}), 0
    ).steps
