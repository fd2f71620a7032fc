"""Picks next tokens from logits, given uniform random numbers."""

import torch
from torch import Tensor

from sdu.engine.settings import MIN_TEMPERATURE, Sampling

# Probabilities are summed as integers of this many parts. Such a running sum is exact, so it is the
# same on every device, and CUDA's float version is not deterministic.
_PARTS = 2**44
_FIRST_NUCLEUS_GUESS = 128


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """One token for each of `uniforms` [branches, draws], from its branch's distribution."""
    if sampling.temperature < MIN_TEMPERATURE:
        return logits.argmax(-1, keepdim=True).expand_as(uniforms)
    shares = (logits / sampling.temperature).softmax(-1).mul_(_PARTS).long()
    if sampling.top_p < 1:
        shares *= shares >= _least_in_nucleus(shares, sampling.top_p)
    cumulative = shares.cumsum_(-1)
    return torch.searchsorted(cumulative, (uniforms * cumulative[:, -1:]).long(), right=True)


def _least_in_nucleus(shares: Tensor, top_p: float) -> Tensor:
    """The share of the last token needed to reach `top_p`. Sorting a whole vocabulary is seldom necessary."""
    needed = (shares.sum(-1, keepdim=True).double() * top_p).long()
    size = _FIRST_NUCLEUS_GUESS
    while True:
        largest = shares.topk(min(size, shares.shape[-1])).values
        cumulative = largest.cumsum(-1)
        if (cumulative[:, -1:] >= needed).all():
            return largest.gather(-1, torch.searchsorted(cumulative, needed))
        size *= 8
