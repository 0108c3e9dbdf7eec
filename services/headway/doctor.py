"""`headway doctor`: checks the install, and runs each kernel on the device against the oracle."""

import platform
from collections import defaultdict

import numpy as np

from headway.common.errors import HeadwayError, first_line
from headway.common.resources import cpu_quota, format_bytes
from headway.worker import devices, runtime
from headway.worker.settings import Compute


def run(gpu: int | None = None) -> None:
    """Checks this GPU, or else the device that a worker would choose. Raises on any problem."""
    _show("Python", f"{platform.python_version()} on {platform.machine()}")
    for package in ("headway", "paddlepaddle", "paddlepaddle-gpu"):
        _show(package, devices.installed_version(package) or "not installed")
    _show("CUDA extension", "installed" if devices.has_extension() else "not installed")
    compute = Compute(gpu=gpu)
    card = devices.open_gpu(compute, rank=0)
    if card:
        _show("device", f"GPU {card.number}, {card.name}, {format_bytes(card.free_bytes)} free")
    else:
        _show("device", f"{cpu_quota()} CPUs")
    problems = _check_kernels(compute, card.number if card else None)
    if mismatch := devices.mismatch():
        problems.append(mismatch)
    if problems:
        raise HeadwayError("; ".join(problems))
    print("All is well.")


def _check_kernels(compute: Compute, gpu: int | None) -> list[str]:
    ops = runtime.start(compute, cpu_quota(), gpu)
    import paddle

    from headway.ops.cuda_cases import CASES, Driver, difference
    from headway.ops.oracle import PaddleOps

    _show("kernels", ops.identity)
    ours = Driver(ops, paddle.to_tensor, np.array)
    oracle = Driver(PaddleOps(), paddle.to_tensor, np.array)
    device = paddle.get_device()
    paddle.set_device("cpu")  # On a GPU, the oracle's products could round to TF32.
    results = [case.run(oracle) for case in CASES]
    paddle.set_device(device)
    problems, errors = [], defaultdict[str, list[float]](list)
    for case, expected in zip(CASES, results, strict=True):
        try:
            error = difference(case.run(ours), expected)
        except RuntimeError as failure:  # After a CUDA error, no later result can be trusted.
            raise HeadwayError(f"{case.name}: {first_line(failure)}") from None
        errors[case.name.split()[0]].append(error)
        if not error < case.tolerance:
            problems.append(f"{case.name} is {error:.1e} from the oracle (limit {case.tolerance})")
    for operation, found in errors.items():
        _show(operation, f"at most {np.max(found):.1e} from the oracle")
    return problems


def _show(name: str, value: str) -> None:
    print(f"{name:<20}{value}", flush=True)
