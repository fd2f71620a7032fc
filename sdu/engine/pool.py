"""The keys and values of what is being generated. A path addresses them by slot."""

import numpy as np
import torch
from torch import Tensor, nn

from sdu.engine.device import trim_heap
from sdu.engine.tree import Indices

# Closing the gaps costs about as much as one step's attention, so this much slack makes it rare.
_SLACK = 1.1
_GROWTH = 1.33
_LARGE_BYTES = 2**21  # of one layer


class Pool:
    def __init__(self) -> None:
        self.used = 0
        self._usable = self._capacity = 0
        self._layers: dict[nn.Module, Tensor] = {}

    def make_room(self, nodes: int, paths: Indices) -> Indices:
        """May drop the slots that none of `paths` passes through. Returns the paths, which may then have moved."""
        if self.used + nodes <= self._usable:
            return paths
        if self.used:
            is_live = np.zeros(self.used, dtype=bool)
            is_live[paths] = True
            self._close_gaps(np.flatnonzero(is_live))
            paths = (is_live.cumsum() - 1)[paths]
        self._usable = int((self.used + nodes) * _SLACK)
        if self._usable > self._capacity:
            self._grow(int(self._usable * _GROWTH))
        elif self._is_large():
            trim_heap()  # passes of ever other sizes leave holes too
        return paths

    def write(self, layer: nn.Module, states: Tensor) -> Tensor:
        """Into the slots after those used. Returns all of the layer's."""
        if layer not in self._layers:
            self._layers[layer] = states.new_empty(self._capacity, *states.shape[1:])
        self._layers[layer][self.used : self.used + len(states)] = states
        return self._layers[layer]

    def _is_large(self) -> bool:
        return any(stored.nbytes > _LARGE_BYTES for stored in self._layers.values())

    def _close_gaps(self, live: Indices) -> None:
        self.used, settled = len(live), int((live == np.arange(len(live))).sum())
        moving = torch.as_tensor(live[settled:], device=next(iter(self._layers.values())).device)
        for stored in self._layers.values():
            stored[settled : self.used] = stored.index_select(0, moving)

    def _grow(self, capacity: int) -> None:
        """No later pool fits the holes that this leaves, so they are given back."""
        self._capacity, is_large = capacity, self._is_large()
        for layer in self._layers:
            kept = self._layers[layer][: self.used]
            self._layers[layer] = kept.new_empty(capacity, *kept.shape[1:])
            self._layers[layer][: self.used] = kept
            if is_large:
                trim_heap()
        if is_large:
            torch.cuda.empty_cache()
