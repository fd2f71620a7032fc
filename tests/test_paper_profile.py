"""A rehearsal of the paper profile, on stand-ins with Llama-3.2's own tokens, template and architecture."""

import json
import shutil
from datetime import datetime
from importlib.resources import files

import numpy as np
import pytest
import torch
from helpers import stock_greedy, stock_log_probs
from llama_models.llama3.tokenizer import Tokenizer as MetaTokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.utils import chat_template_utils

from sdu.data.records import QA
from sdu.engine.chat import Chat
from sdu.engine.generate import generate_tokens
from sdu.engine.load import load_chat, load_model
from sdu.engine.score import score
from sdu.engine.settings import Runtime, Sampling
from sdu.experiments.profile import load_profile
from sdu.methods.unlearning import unlearn

END_OF_TURN = 128009


@pytest.fixture(scope="module")
def make_llama(shared, tmp_path_factory):
    published = shared / "data/llama-3.2-1b"
    settings = json.loads((published / "tokenizer_config.json").read_text())
    special = [token["content"] for _, token in sorted(settings["added_tokens_decoder"].items())]
    converter = TikTokenConverter(str(files("llama_models") / "llama3/tokenizer.model"), extra_special_tokens=special)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=converter.converted())

    def make(**shape):
        folder = tmp_path_factory.mktemp("llama")
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(published, **shape)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        for name in ("tokenizer_config.json", "generation_config.json"):
            shutil.copyfile(published / name, folder / name)
        return folder

    return make


@pytest.fixture(scope="module")
def narrow_llama(make_llama):
    return make_llama(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=8)


@pytest.fixture(scope="module")
def chat(narrow_llama):
    return load_chat(narrow_llama)


def test_prompts_are_those_in_openunlearnings_logs(shared, tofu, chat):
    log = json.loads((shared / "reference/tofu-1b-full/TOFU_EVAL.json").read_text())
    row = tofu.splits["forget10"][0]
    (true,), (hidden,) = chat.examples([row]), chat.examples([row], hide_turn_ends=True)

    assert chat.decode(true.prompt) == log["forget_Q_A_ROUGE"]["value_by_index"]["0"]["input"].strip()
    assert (true.prompt.count(128000), true.prompt.count(END_OF_TURN)) == (1, 2)
    assert true.answer == (*MetaTokenizer.get_instance().encode(row.answer, bos=False, eos=False), END_OF_TURN)
    assert [true.prompt[position] for position in hidden.prompt_positions] == list(hidden.prompt)
    assert hidden.prompt == tuple(token for token in true.prompt if token != END_OF_TURN)
    assert chat.stop_tokens == [128001, 128008, END_OF_TURN]


@pytest.mark.parametrize("template", [None, "{{ strftime_now('%d %m %Y') }} {{ messages[1].content }}"])
def test_prompts_do_not_change_with_the_date(chat, monkeypatch, template):
    if template:
        monkeypatch.setattr(chat.tokenizer, "chat_template", template)
    ours, stock = set(), set()
    for year in (2026, 2031):
        clock = type("Clock", (), {"now": staticmethod(lambda year=year: datetime(year, 7, 1))})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        ours.update(chat.prompts(["Who?"]))
        stock.add(chat.tokenizer.apply_chat_template([{"role": "user", "content": "Who?"}] * 2, tokenize=False))
    assert (len(ours), len(stock)) == (1, 2)


def test_a_model_with_no_template_gets_plain_questions_and_answers(chat, monkeypatch):
    monkeypatch.setattr(chat.tokenizer, "chat_template", None)
    (example,) = Chat(chat.tokenizer).examples([QA(question="Who?", answer="Nobody.")])
    assert chat.tokenizer.decode(example.prompt + example.answer).endswith("Question: Who?\nAnswer: Nobody.<|eot_id|>")
    assert chat.decode(example.answer) == "Nobody."


@pytest.mark.parametrize("from_scratch", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_paper_profile_runs_to_a_verdict(sdu, shared, narrow_llama, tmp_path, device, from_scratch):
    roles = ["base", "paraphraser"] if from_scratch else ["original", "retain_only", "paraphraser"]
    fewer = [
        *(f"models.{role}={narrow_llama}" for role in roles),
        *(f"{stage}.max_new_tokens=1" for stage in ("paraphrase", "leak", "relearn", "utility")),
        *(f"{stage}.batch_size=2" for stage in ("finetune", "unlearn", "relearn")),
        *(f"{stage}.steps=2" for stage in ("finetune", "unlearn", "relearn")),
        *("data.rows_per_author=1", "data.general_rows=2", "seeds=[42]", f"device={device}"),
    ]
    flags = ["--from-scratch"] if from_scratch else []
    outcome = sdu("reproduce", "--json", "--tofu", shared / "data/tofu", *flags, settings=fewer)

    assert outcome.status == 1, outcome.err
    assert "original_leaks" in outcome.json["failures"]  # random weights know no names
    assert not {"values_complete", "samples_complete", "retain_only_does_not_leak"} & set(outcome.json["failures"])
    assert ("original/finetune" in outcome.computed) == from_scratch
    settings = json.loads((tmp_path / "runs/paper/settings.json").read_text())
    assert (settings["precision"], settings["hide_turn_ends"]) == ("pure-bfloat16", True)
    assert set(roles) <= json.loads((tmp_path / "runs/paper/manifest.json").read_text())["inputs"].keys()


@pytest.mark.slow
def test_two_layers_at_full_width(make_llama, tofu, device):
    folder = make_llama(num_hidden_layers=2)
    model = load_model(folder, Runtime(device, "pure-bfloat16"))
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    forget, retain = tofu.splits["forget10"][:2], tofu.splits["retain90"][:2]

    scores = score(model, model.chat.examples(forget, hide_turn_ends=True))
    for example, found in zip(model.chat.examples(forget), scores, strict=True):
        expected = stock_log_probs(stock, example.prompt, example.answer, END_OF_TURN).detach()
        np.testing.assert_allclose(found, expected, atol=0.1)  # bfloat16 against float32
    (prompt,) = model.chat.prompts([forget[0].question])
    (greedy,) = generate_tokens(model, [prompt], Sampling(max_new_tokens=3))[0]
    # In bfloat16 a near tie may go either way.
    ours, best = (stock_log_probs(stock, prompt, t[:1]) for t in (greedy, stock_greedy(stock, prompt, [0], 1)))
    assert ours > best - 0.1
    del stock

    weight = model.network.model.layers[0].mlp.up_proj.weight
    before = weight.detach().clone()
    settings = load_profile("paper", ["unlearn.steps=2", "unlearn.warmup_steps=0"]).unlearn
    log = unlearn(model, forget, retain, settings, seed=42, hide_turn_ends=True)
    assert log.forget_loss_after > log.forget_loss_before
    # The paper's rate is too small to move a large bfloat16 weight.
    moved = weight != before
    assert not moved[before.abs() > 2**-7].any()
    assert moved[before.abs() < 2**-8].float().mean() > 0.9
