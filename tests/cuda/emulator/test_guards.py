"""The checks that the other tests lean on are really there."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from tests.cuda import ROOT

OVERRUN = """
import numpy as np
from tests.cuda.memory import Array, NumpyMemory, cuda_driver

driver = cuda_driver(NumpyMemory())
short = np.lib.stride_tricks.as_strided(np.zeros(4095, np.float32), (1, 4096), (16384, 4))
driver.ops.rms_norm(Array(short, short.dtype), driver.blank(4096), 0.01, driver.blank(1, 4096))
"""


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )


def test_the_sanitizer_stops_a_kernel_that_reads_one_element_too_far():
    report = python("-c", OVERRUN).stderr
    assert "AddressSanitizer: heap-buffer-overflow" in report
    assert "norm_kernel" in report


def test_the_tests_run_with_only_numpy_and_pytest_installed(tmp_path):
    for name in (
        "numpy",
        "pytest",
        "_pytest",
        "py",
        "pluggy",
        "iniconfig",
        "packaging",
        "pygments",
    ):
        origin = Path(importlib.util.find_spec(name).origin)
        path = origin.parent if origin.stem == "__init__" else origin
        (tmp_path / path.name).symlink_to(path)
    tests = ["tests/cuda", "--confcutdir=tests/cuda", "-q", "-k", "embed or benchmark"]
    tests.append("--ignore=tests/cuda/with_paddle")  # As --without-paddle does.
    done = python("-S", "-m", "pytest", *tests, "-pno:cacheprovider", PYTHONPATH=str(tmp_path))
    assert "5 passed" in done.stdout, done.stdout + done.stderr
