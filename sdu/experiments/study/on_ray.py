"""Spreads a study's tasks over Ray's workers. Ray places them, orders them, and retries those whose worker dies."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from sdu.errors import SduError, first_line
from sdu.experiments.study.design import Design
from sdu.experiments.study.work import Brief, Done, Worker
from sdu.runs.manifest import Environment
from sdu.runs.stages import Silent

_RETRIES = 3
_SMALLEST_STORE_BYTES = 100 * 2**20  # weights travel through the run folder, so Ray's own store stays empty
# Ray reads these as it is imported, and its workers inherit them.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, on Linux too


def require_ray() -> None:
    if find_spec("ray") is None:
        raise SduError("Ray is not installed. Install sdu's ray extra, or leave out --ray.")


class Cluster:
    """Each task takes a GPU, or else `threads` cores and `memory_bytes`."""

    def __init__(self, brief: Brief, threads: int, memory_bytes: int) -> None:
        import ray

        wanted = (
            {"GPU": 1, "CPU": threads} if brief.study.device == "cuda" else {"CPU": threads, "memory": memory_bytes}
        )
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.places = sum(min(math.floor(node.get(kind, 0) / size) for kind, size in wanted.items()) for node in nodes)
        if not self.places:  # Ray would wait for ever
            needs = ", ".join(f"{kind} {size:,}" for kind, size in wanted.items())
            raise SduError(f"No node of this Ray has what one run takes: {needs}. Add one, or leave out --ray.")
        self._remote: Any = ray.remote(
            num_cpus=threads, num_gpus=wanted.get("GPU", 0), memory=wanted.get("memory", 0), max_retries=_RETRIES
        )
        self._brief, self._threads = ray.put(brief), threads

    def environment(self) -> Environment:
        """A worker's, since the driver may have no GPU."""
        import ray

        try:
            return _result(self._remote(_environment).remote(self._brief, self._threads))
        except ray.exceptions.RayError as error:
            raise SduError(f"Ray cannot start a worker: {first_line(error)}") from error

    def run(self, design: Design, environment: Environment) -> Iterator[tuple[str, Done]]:
        """Yields tasks as they end."""
        import ray

        do = self._remote(_do)
        promised: dict[str, Any] = {}
        for name, task in design.tasks.items():
            needed = map(promised.__getitem__, task.needs)
            seed = task.subject.seed if task.subject else None
            promised[name] = do.options(name=name).remote(self._brief, self._threads, environment, name, seed, *needed)
        pending = {promise: name for name, promise in promised.items()}
        while pending:
            (ready,), _ = ray.wait(list(pending))
            try:
                done = _result(ready)
            except ray.exceptions.RayError as error:
                done = Done(failure=f"its worker was lost: {first_line(getattr(error, 'cause', error))}")
            yield pending.pop(ready), done


@contextmanager
def connect(address: str) -> Iterator[None]:
    is_local = address == "local"
    os.environ.update(_QUIET | (_LOOPBACK_ONLY if is_local else {}))
    import ray

    own: dict[str, Any] = {"include_dashboard": False, "object_store_memory": _SMALLEST_STORE_BYTES} if is_local else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SduError(f"Cannot use Ray at {address}: {first_line(error)} Give local, auto or HOST:PORT.") from error
    try:
        yield
    finally:
        ray.shutdown()


def _result(promise: Any) -> Any:
    import ray

    try:
        return ray.get(promise)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, SduError | OSError):  # which the user can mend, and needs no worker's traceback for
            raise error.cause from None
        if not isinstance(error.cause, ray.exceptions.RayError):  # a run's own faults come back as its result
            cause = f"{type(error.cause).__name__}: {first_line(error.cause)}"
            raise SduError(f"A worker cannot start its run ({cause}). Install this same sdu on every node.") from error
        raise


def _environment(brief: Brief, threads: int) -> Environment:
    import torch

    torch.set_num_threads(threads)
    return brief.environment()


def _do(brief: Brief, threads: int, environment: Environment, name: str, seed: int | None, *needed: Done) -> Done:
    if (own := _environment(brief, threads)) != environment:
        raise SduError(
            f"All workers must have one kind of device and the same software, but {own} meets {environment}."
        )
    return Worker(brief.for_seed(seed), environment, Silent()).do(name, needed)
