"""tests/ops, on extension modules that Clang builds with UBSan from the install's CMake file."""

import os
import sys
from pathlib import Path

import pytest

from headway.ops import cpu_modules
from tests.isa import builds
from tests.isa.modules import plugin

pytestmark = pytest.mark.emulated

CMAKE = Path(sys.executable).with_name("cmake")
MODULES = [f"_cpu_{isa}" for isa in ("reference", *cpu_modules.instruction_sets())]


def build_modules(folder):
    runtime = builds.run("clang++", "-print-runtime-dir").strip()
    nanobind = builds.run(sys.executable, "-m", "nanobind", "--cmake_dir").strip()
    # A loop has the same checks rolled, and unrolled tiles take ten times as long to compile.
    flags = [*builds.UBSAN, "-DHEADWAY_NO_UNROLL"]
    options = [
        "-DCMAKE_CXX_COMPILER=clang++",
        f"-DCMAKE_CXX_FLAGS={' '.join(flags)}",
        f"-DCMAKE_MODULE_LINKER_FLAGS=-shared-libsan -Wl,-rpath,{runtime}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dnanobind_DIR={nanobind}",
    ]
    builds.run(CMAKE, "-S", builds.HERE / "modules", "-B", folder, *options)
    jobs = str(len(os.sched_getaffinity(0)))
    builds.run(CMAKE, "--build", folder, "-j", jobs, "--target", *MODULES)


@pytest.mark.timeout(1200)
def test_the_kernels_tests_pass_under_clang_and_ubsan(tmp_path, monkeypatch):
    build_modules(tmp_path)
    monkeypatch.setenv(plugin.FOLDER, str(tmp_path))
    monkeypatch.chdir(builds.ROOT)
    # The sanitizer writes its report to the real standard error, which pytest must leave alone.
    arguments = ("-p", plugin.__name__, "--capture=sys", "--quiet", "tests/ops", "tests/doctor")
    report = builds.run(sys.executable, "-m", "pytest", *arguments)
    for module in MODULES:
        assert f"loaded {tmp_path / module}." in report
