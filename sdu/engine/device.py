"""The machine that does the arithmetic."""

import ctypes
import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch

from sdu.engine.settings import Device

_SMALLEST_WORTH_COLLECTING = 10**7  # parameters. Collecting takes longer than a tiny model's whole stage.
# mallopt's options, and the values that glibc settles on once it has seen large blocks.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_AS_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
_KEEP_ALL = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
_is_reusing = ContextVar("is_reusing", default=False)


def describe(device: Device) -> str:
    """Everything about the machine that can change how a sum is rounded."""
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"CPU, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"


def release_freed_memory(parameters: float = math.inf) -> None:
    """glibc keeps the gigabytes that training freed, and the next stage's peak would come on top of them."""
    if parameters > _SMALLEST_WORTH_COLLECTING:
        gc.collect()  # a model with checkpointing or an adapter refers to itself
    torch.cuda.empty_cache()
    trim_heap()


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """glibc would hand back each pass's activations, and a tenth of the next pass would go to page faults."""
    is_outermost = not _is_reusing.get()
    before = _is_reusing.set(True)
    _tune_heap(_KEEP_ALL)
    try:
        yield
    finally:
        _is_reusing.reset(before)
        if is_outermost:
            _tune_heap(_AS_USUAL)
            trim_heap()


def trim_heap() -> None:
    with suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)


def _tune_heap(options: dict[int, int]) -> None:
    if os.environ.keys() & {"GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_"}:
        return  # the user's own choice, which could not be read back to be restored
    with suppress(AttributeError):
        for option in options.items():
            ctypes.CDLL(None).mallopt(*option)


@contextmanager
def deterministic() -> Iterator[None]:
    """Resuming depends on this: weights that were dropped must come back bit for bit."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    options: Any = torch.utils.deterministic
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        options.fill_uninitialized_memory,
        torch.backends.cuda.cudnn_sdp_enabled(),
    )

    def switch(on: bool, warn_only: bool, fill: bool, cudnn: bool) -> None:
        torch.use_deterministic_algorithms(on, warn_only=warn_only)
        options.fill_uninitialized_memory = fill  # it would touch the whole of a pool, most of which is never used
        torch.backends.cuda.enable_cudnn_sdp(cudnn)  # it plans afresh for each shape, and no two trees have one shape

    switch(True, False, False, False)
    try:
        with torch.enable_grad():  # a caller may be in the midst of an evaluation of its own
            yield
    finally:
        switch(*before)
