import os

import numpy as np
import pytest

from tests.cuda import INSTALLED, builds

if builds.BUILT not in os.environ:  # Only `python -m tests.cuda` builds what these tests load.
    collect_ignore_glob = ["*"]
else:
    collect_ignore = [] if INSTALLED else ["with_paddle"]
    collect_ignore += [] if builds.emulated() else ["emulator"]


@pytest.fixture
def cuda():
    from tests.cuda.memory import best_memory, cuda_driver

    return cuda_driver(best_memory())


@pytest.fixture
def rng():
    return np.random.default_rng(0)
