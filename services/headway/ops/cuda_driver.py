"""Asks NVIDIA's driver about GPUs. It needs neither Paddle nor the CUDA extension."""

import ctypes
import functools


@functools.cache
def visible_gpus() -> int:
    """How many this process may use, with CUDA_VISIBLE_DEVICES respected. No driver means none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
