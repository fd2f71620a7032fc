"""Matrix products on a CPU, where torch's own choice of kernel is a slow one."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

Product = Callable[[Tensor, Tensor], Tensor]  # of one matrix and the transpose of another

# A smaller matrix repays none of this.
_SMALLEST_WEIGHT = 2**16
_ROWS_IN_CACHE = 2**11
_FEW_ROWS, _ROWS_IN_TILE = 256, 8
# Each shape of tree leaves its kernels in these two caches, which by default grow to gigabytes.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "48")
os.environ.setdefault("LRU_CACHE_CAPACITY", "48")


def _on_onednn(left: Tensor, right: Tensor) -> Tensor:
    """torch sends float32 to MKL, which leaves AVX-512 unused on AMD's CPUs."""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def _right_first(left: Tensor, right: Tensor) -> Tensor:
    """MKL copies its second matrix into tiles. With few rows on the left, that takes longer than the product."""
    if not 1 < (rows := len(left)) <= _FEW_ROWS:
        return left @ right.T
    columns = (pad(left, (0, 0, 0, -rows % _ROWS_IN_TILE)) if rows > _ROWS_IN_TILE else left).T
    if len(right) <= _ROWS_IN_CACHE:
        return (right @ columns).T[:rows]
    return torch.cat([(part @ columns).T[:rows] for part in right.split(_ROWS_IN_CACHE)], 1)


def _through_float32(left: Tensor, right: Tensor) -> Tensor:
    """Without AVX-512, torch multiplies bfloat16 in plain loops."""
    wide = left.float()
    return torch.cat([_right_first(wide, part.float()).to(left.dtype) for part in right.split(_ROWS_IN_CACHE)], 1)


_PRODUCTS: dict[tuple[str, torch.dtype], Product] = {
    ("AVX2", torch.float32): _right_first,
    ("AVX2", torch.bfloat16): _through_float32,
    **({("AVX512", torch.float32): _on_onednn} if torch.backends.mkldnn.is_available() else {}),
}


def speed_up_products(network: nn.Module, dtype: torch.dtype) -> None:
    product = _PRODUCTS.get((torch.backends.cpu.get_cpu_capability(), dtype))
    for module in network.modules():
        if product and type(module) is nn.Linear and module.weight.numel() >= _SMALLEST_WEIGHT:
            module.__class__ = _Linear
            vars(module)["product"] = product


class _Linear(nn.Linear):
    product: Product

    def forward(self, input: Tensor) -> Tensor:
        given = input.flatten(0, -2), self.weight
        output = _Differentiable.apply(*given, self.product) if torch.is_grad_enabled() else self.product(*given)
        # With a batch dimension, torch transposes on all its threads.
        output = output.view(*input.shape[:-1], self.out_features).contiguous()
        return output if self.bias is None else output + self.bias


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, product: Product) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.product = product
        return product(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, _ = context.needs_input_grad
        return (
            context.product(gradient, weight.T) if for_inputs else None,
            context.product(gradient.T, inputs.T) if for_weight else None,
            None,
        )
