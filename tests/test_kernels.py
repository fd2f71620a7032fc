"""What stands in for torch's own operations must give their values and gradients, whichever CPU this is."""

import copy

import pytest
import torch
from torch import nn

from sdu.engine.linear import speed_up_products
from sdu.engine.score import log_probs


@pytest.mark.parametrize(
    ("capability", "dtype"), [("AVX2", torch.float32), ("AVX2", torch.bfloat16), ("AVX512", torch.float32)]
)
@pytest.mark.parametrize("outputs", [520, 2100])
def test_a_faster_product_equals_torchs(monkeypatch, capability, dtype, outputs):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    torch.manual_seed(0)
    plain = nn.Linear(128, outputs).to(dtype).double()
    speed_up_products(fast := copy.deepcopy(plain).to(dtype), dtype)
    assert type(fast) is not nn.Linear
    for rows in (1, 3, 9, 16, 257):
        inputs, found = torch.randn(1, rows, 128).to(dtype), []
        for layer in (plain, fast):
            given = inputs.to(layer.weight.dtype).requires_grad_()
            output = layer(given)
            found.append([output, *torch.autograd.grad(output.square().sum(), [given, layer.weight])])
        for expected, own in zip(*found, strict=True):
            assert (own - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()


def test_log_probs_have_the_gradient_of_log_softmax(device):
    """With tokens that share a node, a pair that comes twice, and a node that predicts nothing."""
    logits = torch.randn(4, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(device)
    nodes, tokens = torch.tensor([[0, 0, 0, 1, 3], [2, 2, 5, 8, 0]], device=device)
    weights = torch.arange(-2, 3, device=device) + 0.5
    logits.requires_grad_()
    own, expected = log_probs(logits, nodes, tokens), logits.log_softmax(-1)[nodes, tokens]
    torch.testing.assert_close(own, expected)
    torch.testing.assert_close(*(torch.autograd.grad((found * weights).sum(), logits) for found in (own, expected)))
