"""The matrix on the CPU. `make test` runs a few cells, and `make test-matrix` all of them."""

import pytest

from headway.engine.settings import Compute
from tests.matrix import cells, checkpoints
from tests.matrix.mesh import Mesh
from tests.matrix.suite import Suite
from tests.support.cluster import Cluster


def marked(cell):
    marks = [pytest.mark.xdist_group(str(cell))]  # Its tests share one mesh.
    if cell not in cells.quick_cells("cpu"):
        marks.append(pytest.mark.matrix)
    if cell not in cells.diagonal_cells("cpu"):
        marks.append(pytest.mark.exhaustive)
    return pytest.param(cell, id=str(cell), marks=marks)


@pytest.fixture(scope="module", params=[marked(cell) for cell in cells.every_cell("cpu")])
def mesh(request, tmp_path_factory):
    checkpoint = checkpoints.write(tmp_path_factory.mktemp("model"), request.param.family)
    with Cluster(tmp_path_factory.mktemp("logs")) as cluster:
        yield Mesh(cluster, checkpoint, request.param)


class TestCell(Suite):
    pass


class MagnifyingCell(cells.Cell):
    @property
    def tolerance(self):
        return 4 * super().tolerance


@pytest.mark.matrix
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_qwen3_5_stays_near_the_oracle_with_the_default_activations(cluster, tmp_path, family):
    """Its cells have float32 ones, for the sake of a tight tolerance."""
    cell = MagnifyingCell(family, Compute(device="cpu"))
    Mesh(cluster, checkpoints.write(tmp_path, family), cell).alone("log_probabilities")
