"""The models that the operations are timed on."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sdu
from sdu.engine.load import load_chat


def randomise(shape: Path, tokenizer: Path, out: Path, setup: sdu.Setup, *, trained: bool = True) -> None:
    """Random weights in the shape of a config.json, trained until their answers end. Nothing need be downloaded."""
    chat, config = load_chat(tokenizer), AutoConfig.from_pretrained(shape)
    config.eos_token_id = chat.turn_end
    torch.manual_seed(0)
    with torch.device(setup.device):
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if trained:
        network.cpu()  # a copy of it is trained, and a small card has no room for both
        sdu.finetune((network, chat.tokenizer), "tofu:retain90", out=out, setup=setup, steps=200, learning_rate=2e-4)
    else:
        network.save_pretrained(out)
        chat.save(out)


def memorise(base: Path, out: Path, setup: sdu.Setup) -> None:
    sdu.finetune(base, "tofu:targets", out=out, setup=setup, steps=30, learning_rate=4e-4)
