"""Starts Paddle and chooses a back end."""

import os
import warnings
from typing import TYPE_CHECKING

from headway.worker.settings import Compute

if TYPE_CHECKING:
    from headway.ops.base import Ops


def start(compute: Compute, threads: int) -> "Ops":
    """Call this before anything imports Paddle, which reads the environment as it loads."""
    # With native kernels, Paddle's own thread pools would only compete with ours.
    paddle_threads = threads if compute.kernels == "paddle" else 1
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(paddle_threads)
    os.environ["OMP_WAIT_POLICY"] = "passive"
    if compute.exchange == "collective":
        os.environ.setdefault("GLOG_minloglevel", "1")  # Paddle would log each connection.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No ccache found")
        import paddle

    from headway.ops.cpu import CpuOps
    from headway.ops.oracle import PaddleOps

    paddle.disable_signal_handler()  # It prints a C++ stack on a plain SIGTERM.
    paddle.set_device("cpu")
    paddle.set_grad_enabled(False)
    return PaddleOps() if compute.kernels == "paddle" else CpuOps(threads, compute.cpu_isa)
