import numpy as np
import pytest

from headway.ops import native
from headway.ops.cpu import CpuOps


@pytest.fixture(params=native.instruction_sets())
def ops(request):
    return CpuOps(threads=2, isa=request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
