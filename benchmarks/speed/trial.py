"""One timing, in a process of its own so that its peak memory is its own."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from on_vllm import Vllm
from operations import OPERATIONS, Answer, Inputs
from stock import Stock
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import sdu
from sdu.engine.device import deterministic
from sdu.engine.load import load_model, weight_dtype
from sdu.engine.settings import Runtime

Interface = Literal["baseline", "engine", "api", "cli", "vllm"]


@dataclass(frozen=True)
class Timing:
    seconds: float
    answer: Answer
    peak_bytes: int | None  # of the process, or on CUDA of its tensors
    loading_seconds: float = 0  # of the model, which a command pays for too
    arithmetic: float | None = None  # in the model's linear layers, in floating-point operations


def apart(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments, **keywords).result()


def trial(name: str, interface: Interface, inputs: Inputs, model: Path, runtime: Runtime) -> Timing:
    torch.manual_seed(0)
    with TemporaryDirectory(dir=inputs.scratch) as scratch:
        operation = OPERATIONS[name](replace(inputs, scratch=Path(scratch)))
        if interface == "baseline":
            loading, stock = _timed(lambda: Stock(model, runtime))
            seconds, answer = _timed(lambda: operation.stock(stock))
            peak = _peak_bytes(runtime, resource.RUSAGE_SELF)
            return Timing(seconds, answer | operation.untimed(stock), peak, loading)
        if interface == "vllm":
            with closing(Vllm(model, runtime)) as server:
                return Timing(*_timed(lambda: operation.stock(server)), None)
        if interface == "engine":
            with deterministic():
                arithmetic = _count_arithmetic((loaded := load_model(model, runtime)).network)
                seconds, answer = _timed(lambda: operation.engine(loaded))
            return Timing(seconds, answer, _peak_bytes(runtime, resource.RUSAGE_SELF), arithmetic=sum(arithmetic))

        command = operation.command
        if interface == "api":
            setup = sdu.Setup(device=runtime.device, precision=runtime.precision, **command.setup)
            seconds, result = _timed(lambda: getattr(sdu, command.function)(model, setup=setup, **command.keywords))
            printed = {"metrics": result.metrics, **result.details}
            return Timing(seconds, command.answer(printed), _peak_bytes(runtime, resource.RUSAGE_SELF))
        verb, *rest = command.words
        words = [verb, model, *rest, "--device", runtime.device, "--precision", runtime.precision, "--json"]
        seconds, output = _timed(lambda: subprocess.check_output([sys.executable, "-m", "sdu", *map(str, words)]))
        peak = _peak_bytes(runtime, resource.RUSAGE_CHILDREN) if runtime.device == "cpu" else None
        return Timing(seconds, command.answer(json.loads(output)), peak)


def stock_start_seconds() -> float:
    imports = "from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM"
    return _timed(lambda: subprocess.run([sys.executable, "-c", imports], check=True))[0]


def matrix_rate(runtime: Runtime) -> float:
    """The best of many large products, by either of the libraries that a CPU has. A shared machine has slow spells."""
    size = 8192 if runtime.device == "cuda" else 2048
    matrix = torch.randn(size, size, dtype=weight_dtype(runtime), device=runtime.device)
    products = [lambda: matrix @ matrix.T]
    if runtime.device == "cpu" and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""))
    return 2 * size**3 / min(_timed(product)[0] for product in products * 16)


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def _count_arithmetic(network: nn.Module) -> list[int]:
    counts: list[int] = []

    def count(module: Any, given: tuple[Tensor], output: Tensor) -> None:
        if torch._C._current_graph_task_id() == -1:  # what a backward pass makes again is no useful work
            counts.append(2 * output.numel() * given[0].shape[-1] * (3 if output.requires_grad else 1))

    for module in network.modules():
        if isinstance(module, nn.Linear | Conv1D):
            module.register_forward_hook(count)
    return counts


def _peak_bytes(runtime: Runtime, whose: int) -> int:
    if runtime.device == "cuda":
        return torch.cuda.max_memory_allocated()  # what the allocator reserves depends on how large the card is
    return 1024 * resource.getrusage(whose).ru_maxrss
