"""Attention along the paths of a tree. It is the one place where the model learns of the packing."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from sdu.engine.memory import Budget
from sdu.engine.pool import Pool
from sdu.engine.tree import Indices, Tree, spread
from sdu.errors import SduError

IMPLEMENTATION = "sdu_tree"

# A long row is asked in pieces, so that its early queries never meet its late keys. Each piece copies its keys.
_PIECE_QUERIES, _MOST_PIECES = 256, 8
_GATHER_COST = 8  # of one key, in queries that read it
_MOST_PADDING = 1.25

Upload = Callable[[Any], Tensor]


@dataclass
class _Rectangle:
    """Rows of about one size, padded to the largest."""

    depths: Indices  # [rows, Q] of each query along its path
    positions: Indices  # [rows, K] of each key
    masks: dict[tuple[int, int | None], Tensor] = field(default_factory=dict)  # by group and window


class Routes:
    """Where each row finds its queries and keys. Built once for a pass and read by every layer."""

    def __init__(self, tree: Tree, pool: Pool | None, upload: Upload, budget: Budget) -> None:
        # A row asks only for the nodes that it added; those it shares are answered in an earlier row.
        added = tree.lengths - tree.shared
        size = max(_PIECE_QUERIES, math.ceil(added.max() / _MOST_PIECES))
        rows, pieces = spread(-(-added // size))
        starts = tree.shared[rows] + pieces * size
        counts = np.minimum(tree.lengths[rows] - starts, size)
        first_nodes = counts.cumsum() - counts

        self.pool, self._upload = pool, upload
        self.uses = 0  # by layers
        self.windows: set[int | None] = set()  # that they asked for
        self.rectangles: list[_Rectangle] = []
        queries, keys = [], []
        for alike in _group_alike(counts, starts + counts, budget):
            # Padding repeats a row's last. On CUDA, the gradients of one node's copies are added one after another.
            offsets, places = _padded_ranges(counts[alike]), _padded_ranges((starts + counts)[alike])
            paths = tree.paths[rows[alike, None], places]
            # Hidden turn ends leave gaps in positions. Generation, which uses the pool, has none.
            positions = tree.positions[paths] if pool is None else np.arange(paths.shape[1])[None]
            self.rectangles.append(_Rectangle(starts[alike, None] + offsets, positions))
            queries.append((first_nodes[alike, None] + offsets).ravel())
            keys.append(paths.ravel())
        self.query_counts, self._key_counts = list(map(len, queries)), list(map(len, keys))
        self._gathers_in_parts = math.isfinite(budget.gathered_keys())
        self.queries, self.keys = upload(np.concatenate(queries)), upload(np.concatenate(keys))
        self.unpadded = upload(np.unique(np.concatenate(queries), return_index=True)[1])  # [nodes]

    def gather(self, pairs: Tensor) -> Iterable[Tensor]:
        """A part copied just before it is read is still in a CPU's cache. One copy is one kernel, backward too."""
        if self._gathers_in_parts:
            return (pairs.index_select(0, part) for part in self.keys.split(self._key_counts))
        return pairs.index_select(0, self.keys).split(self._key_counts)

    def mask(self, of: _Rectangle, group: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """[rows, 1, Q × group, K], additive."""
        if (group, window) not in of.masks:
            self.windows.add(window)
            unseen = np.arange(of.positions.shape[1]) > of.depths[..., None]
            if window is not None:
                own = np.take_along_axis(of.positions, of.depths, axis=1)
                unseen |= own[..., None] - of.positions[:, None] >= window
            hidden = self._upload(unseen)
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            of.masks[group, window] = mask.repeat_interleave(group, dim=1)[:, None]
        return of.masks[group, window]


def _padded_ranges(lengths: Indices) -> Indices:
    return np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)


def _group_alike(queries: Indices, keys: Indices, budget: Budget) -> Iterator[Indices]:
    widths, most_keys = queries + _GATHER_COST, budget.gathered_keys()
    left = np.argsort(-widths * keys, kind="stable")
    while len(left):
        gathered = np.arange(1, len(left) + 1) * np.maximum.accumulate(keys[left])
        padded, needed = gathered * np.maximum.accumulate(widths[left]), (widths * keys)[left].cumsum()
        fits = (padded <= _MOST_PADDING * needed + budget.attention_overhead) & (gathered <= most_keys)
        size = np.flatnonzero(fits).max(initial=0) + 1
        yield left[:size]
        left = left[size:]


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, nodes, size]
    key: Tensor,  # [1, key heads, nodes, size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    routes: Routes,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if s_aux is not None:
        raise SduError("it has attention sinks.")
    routes.uses += 1
    heads, key_heads, size = query.shape[1], key.shape[1], query.shape[-1]
    group = heads // key_heads
    # Keys and values travel side by side: [nodes, key heads, both sizes].
    pairs = torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], -1)
    if routes.pool is not None:
        pairs = routes.pool.write(module, pairs)
    all_queries = query[0].transpose(0, 1).flatten(1).index_select(0, routes.queries).split(routes.query_counts)
    all_pairs = routes.gather(pairs.flatten(1))

    results = []
    for rectangle, query, pairs in zip(routes.rectangles, all_queries, all_pairs, strict=True):
        rows, mask = len(rectangle.depths), routes.mask(rectangle, group, sliding_window, query.dtype)
        # The heads that share a key head become extra queries of it, so keys are never repeated.
        query = query.view(rows, -1, key_heads, group, size).transpose(1, 2).flatten(2, 3)
        key, value = pairs.view(rows, mask.shape[-1], key_heads, -1).transpose(1, 2).split([size, value.shape[-1]], -1)
        if softcap is None:
            result = scaled_dot_product_attention(query, key, value, mask, scale=scaling)
        else:  # which no fused kernel can do
            scores = soft_cap(query @ key.mT * (scaling or size**-0.5), softcap)
            result = (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value
        results.append(result.unflatten(2, (-1, group)).transpose(1, 2).reshape(-1, heads * value.shape[-1]))
    padded = results[0] if len(results) == 1 else torch.cat(results)
    return padded.index_select(0, routes.unpadded).view(1, -1, heads, value.shape[-1]), None


def soft_cap(values: Tensor, cap: float) -> Tensor:
    return (values / cap).tanh() * cap


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
