"""The benchmark at a toy size. It checks its results against the oracle's, and any PyTorch's."""

import importlib.util

import pytest

from tests.cuda import benchmark, builds
from tests.cuda.memory import TorchMemory, best_memory
from tests.figures.layer import Model, Plan

TOY = Plan((Model("toy", 64, 32, 6, 2),), (1, 40), copies=2, calls=2, samples=1)


@pytest.fixture(autouse=True)
def small_ceilings(monkeypatch):
    monkeypatch.setattr(benchmark, "COPY_BYTES", 4096)
    monkeypatch.setattr(benchmark, "SQUARE", 32)


def test_the_benchmark_does_not_time_a_wrong_layer(monkeypatch):
    monkeypatch.setattr(builds.module().Kernels, "combine", lambda *arguments: None)
    with pytest.raises(AssertionError, match="from the oracle's"):
        benchmark.run(best_memory(), TOY)


def test_the_benchmark_prints_a_row_for_each_size(capsys):
    has_torch = importlib.util.find_spec("torch") is not None
    memory = TorchMemory("cpu") if has_torch and builds.emulated() else best_memory()
    benchmark.run(memory, TOY)
    lines = capsys.readouterr().out.splitlines()
    if has_torch:
        assert lines.pop().startswith("PyTorch leads at these tokens: ")
    *_, name, headings, one, many = lines
    assert name == "toy"
    assert ("PyTorch us" in headings) == has_torch
    for tokens, row in (1, one), (40, many):
        figures = [float(word) for word in row.split()]
        assert len(figures) == (6 if has_torch else 4)
        assert figures[0] == tokens and figures[1] > 0
