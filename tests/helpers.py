import os
import subprocess
import sys

import torch

# The smoke profile, cut down until it learns nothing and takes two seconds.
QUICK = [
    "seeds=[1]",
    "finetune.steps=3",
    "unlearn.steps=8",
    "relearn.steps=2",
    "paraphrase.samples=2",
    *(f"{stage}.max_new_tokens=3" for stage in ("paraphrase", "leak", "relearn", "utility")),
]

no_network = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(99))
"""


def sdu_process(*arguments, prelude="", environment=None):
    command = [sys.executable, "-c", f"{prelude}\nfrom sdu.cli import main; main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (environment or {}))


def stock_log_probs(network, prompt, answer, hidden_token=None):
    """The answer's token log-probabilities from transformers' own forward pass, on one row."""
    tokens = torch.tensor([prompt + answer], device=network.device)
    mask = None if hidden_token is None else tokens != hidden_token
    logits = network(tokens, attention_mask=mask).logits[0, len(prompt) - 1 : -1].float()
    return logits.log_softmax(-1).gather(-1, tokens[0, len(prompt) :, None])[:, 0]


def stock_greedy(network, prompt, stop_tokens, max_new_tokens):
    tokens = torch.tensor([prompt], device=network.device)
    output = network.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        max_new_tokens=max_new_tokens,
        eos_token_id=stop_tokens,
        pad_token_id=0,
    )
    return tuple(token for token in output[0, len(prompt) :].tolist() if token not in stop_tokens)
