import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from headway.engine.hardware import compatibility
from headway.engine.hardware.compatibility import Cuda, Machine, MismatchError, choose_wheel


def choose(driver, cards, nvcc, wanted=""):
    return choose_wheel(Machine(driver and Cuda(*driver), cards), nvcc and Cuda(*nvcc), wanted)


@pytest.mark.parametrize(
    ("driver", "cards", "nvcc", "wheel"),
    [
        ((13, 0), [90], (13, 0), "cu130"),
        ((13, 1), [80, 86], (12, 4), "cu130"),
        ((12, 9), [90], (12, 9), "cu129"),
        ((12, 8), [90], (12, 8), "cu126"),
        ((12, 2), [89], (12, 6), "cu126"),
        ((12, 8), [100], (12, 8), "cu129"),
        (None, [], (12, 9), "cu129"),  # An image's build.
    ],
)
def test_the_wheel_fits_the_machine(driver, cards, nvcc, wheel):
    assert choose(driver, cards, nvcc) == wheel


@pytest.mark.parametrize(
    ("driver", "cards", "nvcc", "wanted", "advice"),
    [
        ((11, 8), [80], (12, 0), "", "install driver 525 or newer"),
        ((12, 6), [90, 75], (12, 6), "", "GPU 1 is sm_75.*CUDA_VISIBLE_DEVICES"),
        ((12, 6), [90], None, "", "nvcc is not on the PATH"),
        ((12, 6), [90], (11, 8), "", "toolkit of 12.0 or newer"),
        ((12, 8), [90], (13, 0), "", "install driver 580 or newer, or put the nvcc of CUDA 12"),
        ((12, 8), [120], (12, 6), "", "cannot compile for sm_120"),
        ((12, 8), [90], (12, 8), "cu130", "needs driver 580.*PADDLE_CUDA=cu126"),
        ((12, 9), [100], (12, 9), "cu126", "no code for sm_100.*PADDLE_CUDA=cu129"),
        ((13, 0), [110], (13, 0), "", "no published wheel fits"),
        (None, [], (13, 0), "cu126", "the kernels would still need driver 580"),
        ((13, 0), [90], (13, 0), "13.0", "it must look like cu130"),
    ],
)
def test_a_mismatch_says_what_to_change(driver, cards, nvcc, wanted, advice):
    with pytest.raises(MismatchError, match=advice):
        choose(driver, cards, nvcc, wanted)


@pytest.mark.parametrize(
    ("failing", "cards", "memories"),
    [("", [90, 91], [80 << 30, 81 << 30]), ("cuInit", [], []), ("cuDeviceTotalMem_v2", [], [])],
)
def test_it_asks_the_driver_about_each_card(monkeypatch, failing, cards, memories):
    def answer(pointer, value):
        pointer._obj.value = value
        return 0

    calls = {
        "cuDriverGetVersion": lambda out: answer(out, 12060),
        "cuInit": lambda flags: 0,
        "cuDeviceGetCount": lambda out: answer(out, 2),
        "cuDeviceGet": answer,
        "cuDeviceGetAttribute": lambda out, name, card: answer(out, {75: 9, 76: card.value}[name]),
        "cuDeviceTotalMem_v2": lambda out, card: answer(out, (80 + card.value) << 30),
        failing: lambda *arguments: 1,
    }
    monkeypatch.setattr(compatibility.ctypes, "CDLL", lambda name: SimpleNamespace(**calls))
    machine = compatibility.this_machine()
    assert (machine.driver, machine.cards, [*machine.memories]) == ((12, 6), cards, memories)


@pytest.mark.processes
def test_it_runs_before_anything_is_installed_and_reads_nvcc(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'\n")
    nvcc.chmod(0o755)
    command = [sys.executable, "-I", "-S", compatibility.__file__]
    env = os.environ | {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "nvcc is 11.8: install a CUDA toolkit of 12.0 or newer\n"
