"""What nvcc made of the kernels, from the PTX that the extension's build kept."""

import re
import subprocess

import pytest

from tests.cuda import ROOT, builds

ARCHITECTURES = (80, 90)
REPORT = re.compile(
    r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) reg",
    re.DOTALL,
)


def ptx_of(name, architecture):
    return (builds.KEPT / f"{name}.compute_{architecture}.ptx").read_text()


def assemble(ptx, architecture, folder):
    """By kernel: its bytes of local memory, its bytes of spills and its registers."""
    (folder / "in.ptx").write_text(ptx)
    command = [
        "nvcc",
        "--cubin",
        f"-arch=sm_{architecture}",
        "--fmad=false",
        "-Xptxas=-v",
        "in.ptx",
    ]
    report = subprocess.check_output(  # With no sanitizer preloaded.
        ["env", "-u", "LD_PRELOAD", *command],
        cwd=folder,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=200,
    )
    return {name: tuple(map(int, figures)) for name, *figures in REPORT.findall(report)}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("source", "kernel", "count"), [("matmul", "gemm_kernel", 9), ("attention", "attend_kernel", 8)]
)
def test_tensor_core_kernels_keep_everything_in_registers(
    tmp_path, architecture, source, kernel, count
):
    ptx = ptx_of(source, architecture)
    assert "mma.sync.aligned.m16n8k16" in ptx and "cp.async.cg" in ptx
    found = [v for name, v in assemble(ptx, architecture, tmp_path).items() if kernel in name]
    print("registers:", [registers for _, _, registers in found])
    assert [(local, spills) for local, spills, _ in found] == [(0, 0)] * count


def test_the_check_sees_spills_when_registers_are_short(tmp_path):
    crowded = re.sub(r"\.minnctapersm \d+", ".minnctapersm 4", ptx_of("matmul", 80))
    assert any(spills for _, spills, _ in assemble(crowded, 80, tmp_path).values())


def test_atomics_add_only_integers():
    sources = [path.stem for path in (ROOT / "kernels/cuda").glob("*.cu")]
    ptx = "".join(ptx_of(source, 90) for source in sources)
    types = set(re.findall(r"\b(?:atom|red)\.\S*\.(\w+)\s", ptx))
    assert types and types <= {"u32", "u64", "s32"}


def test_the_extension_loads_and_refuses_a_gpu_that_is_not_there():
    extension = builds.load(builds.EXTENSION)
    assert not extension.EMULATED
    with pytest.raises(RuntimeError, match="choosing the GPU failed"):
        extension.describe(999)
