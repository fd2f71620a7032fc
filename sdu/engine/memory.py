"""Sizes the pieces of work to the memory there is."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from sdu.engine.settings import OPTIMIZER_BYTES, WEIGHT_BYTES, Device, Runtime
from sdu.engine.tree import Indices
from sdu.errors import SduError
from sdu.text import shown_bytes

# Larger pieces than these are no faster.
_MOST_TOKENS = {"cpu": 1024, "cuda": 8192}
_FEWEST_TOKENS = 64
_MOST_POOL_TOKENS = 2**19
# A CPU's pool is no larger than the cache of a padded batch of 32, or else is small beside torch itself.
_ENOUGH_TEXTS = {"cpu": 30, "cuda": _MOST_POOL_TOKENS}
_NEGLIGIBLE_BYTES = 2**27
# With a given size of pass, batches then depend on the free memory only where it is short.
_POOL_TOKENS_PER_PASS_TOKEN = 64
# Up to this many tokens, much of a pass's time goes to reading the weights and to starting kernels.
_CHEAP_TOKENS = {"cpu": 96, "cuda": 1024}
_CHEAP_PICKS = 2**14
# The output head runs on this many logits at a time: 256 MB in float32.
_LOGITS_PER_CHUNK = 2**26
_LOGITS_IN_CPU_CACHE = 3 * 2**21
_KEY_BYTES_IN_CPU_CACHE = 2**20  # for each thread
_KERNEL_START_PRODUCTS = {"cpu": 2**22, "cuda": 2**31}  # about as long as attention's dozen kernels take to start
# The estimates below are rough, and an allocator wastes some.
_SHARE_OF_FREE = 0.5


def free_memory(device: Device) -> int:
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if the file is there and does not say "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


class Budget:
    """Sizes are powers of two, so that they seldom differ between runs: they change how sums are rounded."""

    def __init__(self, config: Any, head: torch.Tensor, runtime: Runtime) -> None:
        vocabulary, width = head.shape
        inner = getattr(config, "intermediate_size", None)
        heads = getattr(config, "num_attention_heads", 1)
        key_width = (getattr(config, "num_key_value_heads", None) or heads) * (
            getattr(config, "head_dim", None) or width // heads
        )
        self._runtime = runtime
        self._layers: int = config.num_hidden_layers
        self.cheap_tokens = min(_CHEAP_TOKENS[runtime.device], runtime.micro_batch_tokens or _MOST_POOL_TOKENS)
        self.cheap_picks = _CHEAP_PICKS
        self.most_head_rows = max(1, _LOGITS_PER_CHUNK // vocabulary)
        self._cached_head_rows = max(1, _LOGITS_IN_CPU_CACHE // vocabulary)
        # What one more call of attention costs, in pairs of a query and a key.
        self.attention_overhead = _KERNEL_START_PRODUCTS[runtime.device] // width
        # Bytes for one token.
        self._state = width * head.element_size()
        self._block = (4 * (inner if isinstance(inner, int) else 4 * width) + 24 * width) * head.element_size()
        self._logits = 3 * 4 * vocabulary
        self._cached = 2 * key_width * head.element_size()

    def head_rows(self) -> int:
        """Training makes all chunks but one twice, so its chunks are as large as may be."""
        return min(self.most_head_rows, self._cached_head_rows) if self._keeps_to_cache() else self.most_head_rows

    def gathered_keys(self) -> float:
        """For one call of attention. Training keeps them all for the backward pass, so no cache would hold them."""
        return torch.get_num_threads() * _KEY_BYTES_IN_CPU_CACHE // self._cached if self._keeps_to_cache() else math.inf

    def scoring_tokens(self) -> int:
        return self._runtime.micro_batch_tokens or self._fit(self._block, _MOST_TOKENS[self._runtime.device])

    def require_room_to_train(self, parameters: int, remedy: str = "Train a low-rank adapter with --lora 16.") -> None:
        precision = self._runtime.precision
        least, free = (
            parameters * (WEIGHT_BYTES[precision] + OPTIMIZER_BYTES[precision]),
            free_memory(self._runtime.device),
        )
        if least > free:
            raise SduError(
                f"Training this model takes at least {shown_bytes(least)} beyond its weights, and "
                f"{shown_bytes(free)} is free. {remedy}"
            )

    def training_tokens(self, gradient_bytes: int) -> int:
        kept = self._state if self._runtime.gradient_checkpointing else self._block
        each = self._layers * kept + self._block + self._logits
        return self._runtime.micro_batch_tokens or self._fit(each, _MOST_TOKENS[self._runtime.device], gradient_bytes)

    def pool_tokens(self, models: int, longest: int) -> int:
        each = models * self._layers * self._cached
        wanted = max(_ENOUGH_TEXTS[self._runtime.device] * longest, _NEGLIGIBLE_BYTES // each)
        most = _POOL_TOKENS_PER_PASS_TOKEN * (self._runtime.micro_batch_tokens or _MOST_POOL_TOKENS)
        fitting = self._fit(each * 3 // 2, min(_MOST_POOL_TOKENS, most))  # a pool allocates ahead
        return max(2 * longest, min(wanted, fitting))  # with less, each sample would read its prompt again

    def slots(self, lengths: Indices, shared: Indices) -> Indices:
        """What branches take of `pool_tokens`. Attention may copy every whole path, a layer at a time."""
        return lengths - shared + lengths // self._layers

    def _keeps_to_cache(self) -> bool:
        return self._runtime.device == "cpu" and not torch.is_grad_enabled()

    def _fit(self, bytes_per_token: int, most: int, reserved: int = 0) -> int:
        room = int((free_memory(self._runtime.device) - reserved) * _SHARE_OF_FREE / bytes_per_token)
        return min(most, 1 << max(room, _FEWEST_TOKENS).bit_length() - 1)
