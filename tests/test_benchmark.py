"""The benchmark's two sides must do the same work, and its check must be able to fail. Nothing is timed here."""

import runpy
from pathlib import Path

import pytest
import torch

from sdu.engine.load import load_model
from sdu.engine.optimizer import AdamW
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


def test_an_engine_whose_steps_change_nothing_does_not_agree(benchmark, shared, tiny_folder, tmp_path, monkeypatch):
    from stock import Stock

    operation = benchmark["OPERATIONS"]["relearn"](benchmark["Inputs"]("small", shared / "data/tofu", None, tmp_path))
    expected = operation.stock(Stock(tiny_folder, Runtime()))
    monkeypatch.setattr(AdamW, "step", lambda *_: None)
    assert not benchmark["agree"](operation.engine(load_model(tiny_folder, Runtime())), expected, "float32")


def test_the_baseline_steps_bfloat16_weights_as_the_engine_does(benchmark, device):
    from stock import step_in_float32

    start, *gradients = torch.randn(9, 32, 32, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    engine, stock = AdamW([ours], "pure-bfloat16", 0.01), torch.optim.AdamW([theirs], weight_decay=0.01, fused=True)
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        engine.step(0.01, torch.zeros((), device=device))
        step_in_float32(stock, 0.01)
    assert stock.state[theirs]["exp_avg_sq"].dtype == torch.float32
    assert torch.equal(ours, theirs)
    assert not torch.equal(theirs, start)


def test_the_documented_timings_are_those_of_the_result_file(benchmark):
    from figures import Figures

    page = (ROOT / "docs/speed.md").read_text()
    for figure in Figures.model_validate_json((ROOT / "docs/measured/speed.json").read_text()).figures:
        assert figure.is_same
        assert figure.line in page


@pytest.mark.parametrize(("file", "column"), [("speed.json", 3), ("speed-avx512.json", 4)])
def test_the_documented_ratios_are_those_of_each_machine(benchmark, file, column):
    from figures import Figures

    figures = Figures.model_validate_json((ROOT / "docs/measured" / file).read_text()).figures
    large = {figure.operation: figure for figure in figures if (figure.input, figure.through) == ("large", "engine")}
    rows = [line.strip("| ").split(" | ") for line in (ROOT / "docs/speed.md").read_text().splitlines()]
    for name in benchmark["OPERATIONS"]:
        row = next(row for row in rows if row[0] == f"`{name}`")
        assert large[name].is_same
        assert row[column].startswith(f"{large[name].ratio:.1f}×")
        assert ("missed" in row[column]) == (large[name].ratio < float(row[2].partition("×")[0]))
