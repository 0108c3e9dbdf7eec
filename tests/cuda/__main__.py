"""Builds the CUDA kernels and tests them: on a GPU if there is one, else on the emulator.

`python3 -m tests.cuda` needs nvcc, CMake, nanobind, NumPy and pytest, and on a GPU also PyTorch or
CuPy. With --without-paddle it needs no installed Headway and no network. Unknown arguments go to
pytest.
"""

import argparse
import importlib.util
import os
import subprocess
import sys

from tests.cuda import INSTALLED, ROOT, builds


def main():
    parser = argparse.ArgumentParser(prog="python3 -m tests.cuda", description=__doc__)
    parser.add_argument("--no-benchmark", action="store_true", help="stop after the tests")
    parser.add_argument(
        "--without-paddle", action="store_true", help="leave out the tests that need an install"
    )
    options, pytest_arguments = parser.parse_known_args()
    if options.without_paddle:
        pytest_arguments.append("--ignore=tests/cuda/with_paddle")
    elif not INSTALLED:
        sys.exit("Headway is not installed: run `make test-cuda`, or pass --without-paddle")
    missing = builds.missing_tools()
    missing += [n for n in ("nanobind", "numpy", "pytest") if not importlib.util.find_spec(n)]
    if missing:
        sys.exit(f"The CUDA tests need {', '.join(missing)}; see docs/gpu.md")

    emulated = builds.emulated()
    if INSTALLED and not emulated:
        from headway.engine.hardware import devices

        if cause := devices.obstacle():
            sys.exit(cause)
    print("Building the extension", "and the emulator: no GPU" * emulated, flush=True)
    builds.build([builds.EXTENSION, *[builds.EMULATOR] * emulated])

    # The sanitizer writes its report to the real standard error, which pytest must leave alone.
    tests = ["pytest", "tests/cuda", "--confcutdir=tests/cuda", "--capture=sys", *pytest_arguments]
    environment = os.environ | {builds.BUILT: "1"}
    environment |= builds.sanitizer_environment() if emulated else {}
    status = subprocess.call([sys.executable, "-m", *tests], cwd=ROOT, env=environment)
    if options.without_paddle:
        print("NOT RUN: whole models, workers and the doctor (tests/cuda/with_paddle)")
    if status == 0 and not (emulated or options.no_benchmark):
        status = subprocess.call([sys.executable, "-m", "tests.cuda.benchmark"], cwd=ROOT)
    sys.exit(status)


if __name__ == "__main__":
    main()
