"""Where the extension and its emulated twin are built, and which of them runs here."""

import ctypes
import functools
import importlib.machinery
import importlib.util

from headway.ops.cuda_driver import gpu_memories
from tests.cuda import ROOT

EXTENSION, EMULATOR = "_cuda", "_cuda_emulated"
FOLDER = ROOT / "build/cuda"
KEPT = FOLDER / "kept"  # nvcc's intermediate files.
BUILT = "HEADWAY_CUDA_BUILT"  # Set in the environment once the builds are fresh.


def emulated():
    return not gpu_memories()


@functools.cache
def load(name):
    spec = importlib.machinery.PathFinder.find_spec(name, [str(FOLDER)])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def module():
    return load(EMULATOR if emulated() else EXTENSION)


def trace(work):
    """The launches, copies and waits that the emulator sees during `work()`."""
    take = ctypes.CDLL(load(EMULATOR).__file__).take_trace
    take.restype = ctypes.c_char_p
    take(True)
    work()
    return take(False).decode().splitlines()
