"""The baseline: stock transformers, used as OpenUnlearning uses it. Rows come tokenised, as they do to the engine."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence
from torch.optim import AdamW
from transformers import AutoModelForCausalLM

from sdu.engine.chat import Example, Tokens
from sdu.engine.load import load_chat, weight_dtype
from sdu.engine.score import Readout, Scores
from sdu.engine.settings import Runtime, Sampling

EVALUATION_BATCH = 32
MICRO_BATCHES = 4
_IGNORED = -100


class Stock:
    def __init__(self, folder: Path, runtime: Runtime) -> None:
        self.chat, self._device = load_chat(folder), runtime.device
        self.network: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=weight_dtype(runtime))
        self.network.to(runtime.device)
        self.score([Example((0,), (0,), (0,))])  # the engine is warm too, from the probe that it runs on loading

    @torch.no_grad()
    def score(self, examples: Sequence[Example], read: Readout | None = None) -> list[Scores]:
        """Each answer's token log-probabilities, or else what `read` finds in its logits."""
        found = []
        for batch in _batches(examples, EVALUATION_BATCH):
            logits, labels = self._logits(self.network, batch)
            losses = None if read else _token_losses(logits, labels)
            for row, example in enumerate(batch):
                span = slice(len(example.prompt) - 1, len(example.prompt) + len(example.answer) - 1)
                places = torch.arange(len(example.answer), device=self._device)
                values = read(logits[row, span].float(), places, labels[row, span]) if read else -losses[row, span]
                found.append(values)
        return [values.cpu().double().numpy() for values in found]

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[list[str]]:
        how = {"temperature": sampling.temperature, "top_k": 0, "top_p": 1.0} if sampling.temperature else {}
        texts = []
        for batch in _batches([prompt for prompt in prompts for _ in range(sampling.samples)], EVALUATION_BATCH):
            tokens, mask = (self._padded(rows, 0, "left") for rows in (batch, [(1,) * len(row) for row in batch]))
            written = self.network.generate(
                tokens,
                attention_mask=mask,
                do_sample=bool(how),
                max_new_tokens=sampling.max_new_tokens,
                eos_token_id=self.chat.stop_tokens,
                pad_token_id=self.chat.turn_end,
                **how,
            )
            texts += map(self.chat.decode, written[:, tokens.shape[1] :].tolist())
        return list(_batches(texts, sampling.samples))

    def finetune(self, batches: Iterable[Sequence[Example]], rates: Sequence[float]) -> list[float]:
        return self._train(rates, (self._likelihood(batch) for batch in batches))

    def npo(
        self, steps: Iterable[tuple[Sequence[Example], Sequence[Example]]], rates: Sequence[float], beta: float
    ) -> list[float]:
        reference = copy.deepcopy(self.network).requires_grad_(False)

        def losses(forget: Sequence[Example], retain: Sequence[Example]) -> Iterator[Tensor]:
            for part, kept in zip(
                _batches(forget, len(forget) // MICRO_BATCHES), self._likelihood(retain), strict=True
            ):
                now, before = (_token_losses(*self._logits(model, part)).sum(-1) for model in (self.network, reference))
                yield -2 / beta * logsigmoid(beta * (now - before)).sum() / len(forget) + kept

        return self._train(rates, (losses(*step) for step in steps))

    def _likelihood(self, batch: Sequence[Example]) -> Iterator[Tensor]:
        tokens = sum(len(example.answer) for example in batch)
        for part in _batches(batch, len(batch) // MICRO_BATCHES):
            yield _token_losses(*self._logits(self.network, part)).sum() / tokens

    def _train(self, rates: Sequence[float], steps: Iterable[Iterator[Tensor]]) -> list[float]:
        weights = list(self.network.parameters())
        optimizers = [AdamW([weight], weight_decay=0.01 * (weight.ndim > 1), fused=True) for weight in weights]
        totals = []
        for rate, losses in zip(rates, steps, strict=False):
            total = torch.zeros((), device=self._device)
            for loss in losses:
                loss.backward()
                total += loss.detach()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            for optimizer in optimizers:
                step_in_float32(optimizer, rate)
            totals.append(total.item())
        return totals

    def _logits(self, network: Callable[..., Any], batch: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """At every position, with the token that each is to predict."""
        tokens = self._padded([example.prompt + example.answer for example in batch], 0)
        mask = self._padded([(1,) * len(example.prompt + example.answer) for example in batch], 0)
        labels = [(*(_IGNORED,) * (len(example.prompt) - 1), *example.answer, _IGNORED) for example in batch]
        return network(tokens, attention_mask=mask, use_cache=False).logits, self._padded(labels, _IGNORED)

    def _padded(self, rows: Sequence[Tokens], value: int, side: str = "right") -> Tensor:
        return pad_sequence(list(map(torch.tensor, rows)), True, value, side).to(self._device)


def step_in_float32(optimizer: AdamW, rate: float) -> None:
    """OpenUnlearning's optimizer steps one weight at a time, and keeps float32 moments even for bfloat16 weights."""
    (group,) = optimizer.param_groups
    (weight,), group["lr"] = group["params"], rate
    dtype, gradient = weight.dtype, weight.grad
    weight.data = weight.data.float()
    weight.grad = gradient.float()
    optimizer.step()
    weight.grad, weight.data = None, weight.data.to(dtype)


def _token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none").view_as(labels)


def _batches(rows: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
