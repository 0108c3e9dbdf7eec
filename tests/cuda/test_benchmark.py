"""The benchmark at a toy size. It checks its results against PyTorch's, where there is one."""

import importlib.util

from tests.cuda import benchmark, builds
from tests.cuda.memory import TorchMemory, best_memory


def test_the_benchmark_prints_a_row_for_each_size(capsys):
    has_torch = importlib.util.find_spec("torch") is not None
    memory = TorchMemory("cpu") if has_torch and builds.emulated() else best_memory()
    models = (benchmark.Model("toy", 64, 32, 6, 2),)
    benchmark.run(memory, benchmark.Plan(models, (1, 40), 2, 2, 1, 4096, 32))
    *_, name, headings, one, many = capsys.readouterr().out.splitlines()
    assert name == "toy"
    assert ("PyTorch us" in headings) == has_torch
    for tokens, row in (1, one), (40, many):
        figures = [float(word) for word in row.split()]
        assert len(figures) == (6 if has_torch else 4)
        assert figures[0] == tokens and figures[1] > 0
