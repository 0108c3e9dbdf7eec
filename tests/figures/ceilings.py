"""The fastest that this machine could run a model, from its arithmetic and memory rates."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from headway.engine.memory import weight_bytes
from headway.engine.settings import Compute
from headway.models.spec import ModelSpec
from headway.ops import cpu_modules

MEMORY_BYTES = 1 << 30  # Far more than any cache holds.


class Rates(NamedTuple):
    flops: float
    bytes: float

    def prefill(self, spec: ModelSpec, compute: Compute) -> float:
        """Tokens a second, if the layers' products ran at the full multiply-add rate."""
        return self.flops * _speed_up(compute) / (2 * spec.layer_weights(spec.top_k))

    def decode(self, spec: ModelSpec, compute: Compute) -> float:
        """Tokens a second for one stream, if its weights were read at the full rate."""
        return self.bytes / weight_bytes(replace(spec, tied_head=True), spec.top_k, compute)


class Machine:
    def __init__(self, threads: int) -> None:
        module = cpu_modules.load()
        self._kernels = module.Kernels(threads)
        self._memory = np.ones(MEMORY_BYTES // 4, np.float32)

    def measure(self) -> Rates:
        """Memory is read in several patterns, and the best counts."""
        kernels = self._kernels
        return Rates(
            _rate(lambda: kernels.burn_flops(50_000_000)),
            max(_rate(kernels.read_memory, self._memory, streams) for streams in (1, 2, 4, 8)),
        )


def _speed_up(compute: Compute) -> int:
    """Of the instruction for these activations over float32's, by the products in a lane."""
    module, activations = cpu_modules.load(), compute.precision.activations
    if activations == "int8":
        return 4 if module.has_integer_dots() else 2
    return 2 if activations and module.has_bfloat16_dots() else 1


def _rate(work: Callable[..., float], *arguments: object) -> float:
    started = time.perf_counter()
    amount = work(*arguments) + work(*arguments)
    return amount / (time.perf_counter() - started)
