"""Greedy and sampled outputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sdu.engine.chat import Example, Tokens
from sdu.engine.decode import Decoder, Sample, decode
from sdu.engine.draw import draw
from sdu.engine.model import Model
from sdu.engine.settings import MIN_TEMPERATURE, Sampling
from sdu.hashing import derive_seed

Sampler = Callable[[Sequence[Tokens], Sampling, int], list[list[str]]]  # `generate`, on some engine


def generate(
    model: Model, prompts: Sequence[Tokens], sampling: Sampling, seed: int = 0, *, likely: Sequence[Example] = ()
) -> list[list[str]]:
    """For each prompt, the new text of each of its samples."""
    return as_text(model, generate_tokens(model, prompts, sampling, seed, likely=likely))


def generate_tokens(
    model: Model,
    prompts: Sequence[Tokens],
    sampling: Sampling,
    seed: int = 0,
    *,
    likely: Sequence[Example] = (),
    cut_after: Mapping[Tokens, int] | None = None,
) -> list[list[Tokens]]:
    """A sample's random numbers depend on the seed, its prompt and its number, never on the batch.

    `likely` has answers that the model may well give. The samples that follow them come sooner.
    `cut_after` gives some prompts fewer new tokens than the rest.
    """

    def uniforms(sample: Sample) -> NDArray[np.float64]:
        if sampling.temperature < MIN_TEMPERATURE:
            return np.zeros(sampling.max_new_tokens)
        return np.random.default_rng(derive_seed(seed, *sample)).random(sampling.max_new_tokens)

    def pick(logits: Sequence[Tensor], nodes: Tensor, numbers: Tensor) -> Tensor:
        return draw(logits[0], nodes, numbers, sampling)

    decoder = Decoder(sampling.samples, sampling.max_new_tokens, uniforms, pick, cut_after or {})
    return decode([model], prompts, decoder, {example.prompt: example.answer for example in likely})


def as_text(model: Model, samples: Sequence[Sequence[Tokens]]) -> list[list[str]]:
    text = cache(model.chat.decode)  # many samples are alike
    return [list(map(text, of_prompt)) for of_prompt in samples]
