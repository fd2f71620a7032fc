"""Times each operation beside stock transformers: python benchmarks/speed. It exits with 1 if their answers differ."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import get_args

import numpy as np
from figures import HEADER, Figure, save_figures, saved_figures
from models import memorise, randomise
from operations import OPERATIONS, Answer, Inputs, Size
from scipy.stats import mannwhitneyu
from trial import Interface, apart, matrix_rate, stock_start_seconds, trial

import sdu
from sdu.cli import ENVIRONMENT
from sdu.engine.device import describe
from sdu.engine.settings import Runtime
from sdu.engine.sources import find_model, find_tokenizer
from sdu.experiments.profile import load_profile

# How far values may differ, and the share of greedy outputs that must be the same. Near-ties fall either way.
_AGREEMENT = {"float32": (1e-3, 0.95), "pure-bfloat16": (5e-2, 0.5)}


def agree(ours: Answer, theirs: Answer, precision: str) -> bool:
    tolerance, share = _AGREEMENT[precision]

    def is_same(name: str) -> bool:
        if len(ours[name]) != len(theirs[name]):
            return False
        if name == "outputs":
            return fmean(a == b for a, b in zip(ours[name], theirs[name], strict=True)) >= share
        if name.startswith("sampled"):
            return sorted(ours[name]) == sorted(theirs[name]) or mannwhitneyu(ours[name], theirs[name]).pvalue > 1e-3
        if name == "losses":  # training moves them by less than the tolerance allows of their size
            moved, expected = (np.subtract(found[name], found[name][0]) for found in (ours, theirs))
            if not np.allclose(moved, expected, rtol=0.1, atol=tolerance):
                return False
        return np.allclose(ours[name], theirs[name], rtol=tolerance, atol=tolerance)

    return all(map(is_same, ours))


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=load_profile("small").model_names()["base"])
    parser.add_argument("--shape", type=Path, help="a config.json: time random weights, with --model's tokenizer")
    parser.add_argument("--memorised", type=Path, help="a model that knows the 20 targets. Default: one is trained.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda runs in bfloat16")
    parser.add_argument("--tofu", type=Path, help="a folder, in place of the Hub")
    parser.add_argument("--facts", type=Path, help="EDU-RELAT, in place of generated families")
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    parser.add_argument("--inputs", nargs="+", choices=get_args(Size), default=["small", "large"])
    installed = ["engine", "api", "cli", *(["vllm"] if find_spec("vllm") else [])]
    parser.add_argument("--through", nargs="+", choices=installed, default=installed)
    parser.add_argument("--save", type=Path, help="a JSON file. Operations that it has are not timed again.")
    return parser.parse_args()


class Bench:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.rate, self._starting = runtime, apart(matrix_rate, runtime), stock_start_seconds()

    def compare(self, name: str, inputs: Inputs, model: Path, interfaces: Sequence[Interface]) -> Iterator[Figure]:
        stock = apart(trial, name, "baseline", inputs, model, self._runtime)
        for interface in interfaces:
            ours = apart(trial, name, interface, inputs, model, self._runtime)
            start_up = {"api": stock.loading_seconds, "cli": stock.loading_seconds + self._starting}
            yield Figure(
                operation=name,
                input=inputs.size,
                through=interface,
                seconds=ours.seconds,
                baseline_seconds=stock.seconds + start_up.get(interface, 0),
                peak_bytes=ours.peak_bytes,
                baseline_peak_bytes=stock.peak_bytes,
                share_of_peak_rate=ours.arithmetic and ours.arithmetic / ours.seconds / self.rate,
                is_same=agree(ours.answer, stock.answer, self._runtime.precision),
                peak_gigaflops=round(self.rate / 1e9),
            )


def main() -> int:
    chosen = options()
    os.environ.update(ENVIRONMENT | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | os.environ)  # huge pages for both sides
    runtime = Runtime(chosen.device, "float32" if chosen.device == "cpu" else "pure-bfloat16")
    setup = sdu.Setup(device=runtime.device, tofu=chosen.tofu)
    base = find_tokenizer(chosen.model) if chosen.shape else find_model(chosen.model).folder
    subject = f"{chosen.shape or chosen.model}; {apart(describe, runtime.device)}; {runtime.precision}"
    figures, bench = saved_figures(chosen.save, subject), Bench(runtime)
    print(f"{subject}; matrix products at {bench.rate / 1e9:.0f} GFLOP/s\n")
    print(HEADER, *(figure.line for figure in figures), sep="\n", flush=True)
    with TemporaryDirectory() as scratch:
        if chosen.shape:
            apart(randomise, chosen.shape, base, Path(scratch, "random"), setup)
            base = Path(scratch, "random")
        memorised = chosen.memorised or Path(scratch, "memorised")
        for name, size in product(chosen.operations, chosen.inputs):
            operation = OPERATIONS[name](inputs := Inputs(size, chosen.tofu, chosen.facts, Path(scratch)))
            done = {figure.through for figure in figures if (figure.operation, figure.input) == (name, size)}
            offered = {"engine": True, "api": operation.command, "cli": operation.command, "vllm": operation.samples}
            if not (interfaces := [one for one in chosen.through if offered[one] and one not in done]):
                continue
            if operation.has_memorised and not memorised.exists():
                apart(memorise, base, memorised, setup)
            for figure in bench.compare(name, inputs, memorised if operation.has_memorised else base, interfaces):
                print(figure.line, flush=True)
                figures.append(figure)
                if chosen.save:
                    save_figures(chosen.save, subject, figures)
    return 0 if all(figure.is_same for figure in figures) else 1


if __name__ == "__main__":
    sys.exit(main())
