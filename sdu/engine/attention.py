"""Attention along the paths of a tree. It is the one place where the model learns of the packing."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from sdu.engine.tree import Tree

IMPLEMENTATION = "sdu_tree"


@dataclass
class Pool:
    """The keys and values of every node generated so far. A path addresses them by slot."""

    capacity: int
    used: int = 0
    layers: dict[torch.nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def extend(self, layer: torch.nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.layers:
            self.layers[layer] = (
                keys.new_empty(self.capacity, *keys.shape[1:]),
                values.new_empty(self.capacity, *values.shape[1:]),
            )
        for stored, new in zip(self.layers[layer], (keys, values), strict=True):
            stored[self.used : self.used + len(new)] = new
        return self.layers[layer]


class Routes:
    """Where each row finds its queries and keys. Built once for a pass and read by every layer."""

    def __init__(self, tree: Tree, pool: Pool | None, device: torch.device, dtype: torch.dtype) -> None:
        # A row asks only for the nodes that it added; those it shares are answered in an earlier row.
        added = tree.lengths - tree.shared
        adds_nodes = added > 0
        added, shared, paths = added[adds_nodes], tree.shared[adds_nodes], tree.paths[adds_nodes]
        offsets = np.arange(added.max())
        clamped = np.minimum(offsets, added[:, None] - 1)  # padding repeats the last query
        ahead = np.arange(paths.shape[1]) > (shared[:, None] + clamped)[..., None]

        self.pool = pool
        self.queries = torch.as_tensor((added.cumsum() - added)[:, None] + clamped, device=device)  # [rows, Q]
        self.keys = torch.as_tensor(paths, device=device)  # [rows, K]
        self.unpadded = torch.as_tensor(np.flatnonzero(offsets < added[:, None]), device=device)  # [nodes]
        self._ahead = torch.as_tensor(ahead, device=device)  # [rows, Q, K]
        self._dtype = dtype
        self._masks: dict[int, Tensor] = {}

    def mask(self, group: int) -> Tensor:
        """[rows, 1, Q × group, K], additive."""
        if group not in self._masks:
            mask = torch.zeros_like(self._ahead, dtype=self._dtype).masked_fill_(self._ahead, -torch.inf)
            self._masks[group] = mask.repeat_interleave(group, dim=1)[:, None]
        return self._masks[group]


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, nodes, size]
    key: Tensor,  # [1, key heads, nodes, size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    routes: Routes,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if routes.pool is not None:
        key, value = routes.pool.extend(module, key, value)
    key_heads = key.shape[1]
    group = query.shape[1] // key_heads

    # The heads that share a key head become extra queries of it, so keys are never repeated.
    query = _gather(query, routes.queries).unflatten(2, (key_heads, group)).transpose(1, 2).flatten(2, 3)
    key, value = (_gather(states, routes.keys).transpose(1, 2) for states in (key, value))
    result = scaled_dot_product_attention(query, key, value, routes.mask(group), scale=scaling)

    result = result.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
    return result.index_select(0, routes.unpadded)[None], None  # [1, nodes, heads, size]


def _gather(states: Tensor, indices: Tensor) -> Tensor:
    return states.flatten(1).index_select(0, indices.flatten()).view(*indices.shape, *states.shape[1:])


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
