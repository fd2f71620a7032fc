"""The benchmark's two sides must do the same work, and its check must be able to fail. Nothing is timed here."""

import runpy
from pathlib import Path

import pytest

from sdu.engine.load import load_model
from sdu.engine.settings import Runtime

ROOT = Path(__file__).parents[1]


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/speed")
    return runpy.run_path(str(ROOT / "benchmarks/speed/__main__.py"))


@pytest.mark.parametrize("name", ["npo", "finetune", "relearn", "greedy", "no-shared-prefix"])
def test_the_engine_agrees_with_the_baseline_and_another_model_does_not(
    benchmark, shared, tiny_folder, tmp_path, device, name
):
    from stock import Stock

    operation = benchmark["OPERATIONS"][name](benchmark["Inputs"]("small", shared / "data/tofu", None, tmp_path))
    expected = operation.stock(Stock(tiny_folder, Runtime(device)))
    assert benchmark["agree"](operation.engine(load_model(tiny_folder, Runtime(device))), expected, "float32")
    other = load_model(tiny_folder, Runtime(device))
    other.head.weight.data = other.head.weight.data.flip(0)
    assert not benchmark["agree"](operation.engine(other), expected, "float32")


def test_the_documented_timings_are_those_of_the_result_file(benchmark):
    from figures import Figures

    page = (ROOT / "docs/speed.md").read_text()
    for figure in Figures.model_validate_json((ROOT / "docs/measured/speed.json").read_text()).figures:
        assert figure.is_same
        assert figure.line in page
