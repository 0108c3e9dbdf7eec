"""Seeded random weights in a model's shapes, for `--load-format dummy`."""

import functools
import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.ops import bfloat16
from headway.ops.draws import Floats
from headway.ops.weights import MXFP4_BLOCK
from headway.weights.codecs import fp8, mxfp4
from headway.weights.tensors import Shape

PERIOD = 1_048_573  # A prime, so that the rows of a matrix all start at different numbers.
BIAS_DEVIATION = 0.01
# Attention averages over tokens. At full strength it would make them alike, and so send them all to
# the same few experts.
ATTENTION_GAIN = 1 / 16
FP4_DEVIATION = 2.93  # Of the 16 values that four bits stand for.


class DummyTensors:
    """Each tensor is a run of one cycle of random numbers, from a start that its name gives. So a
    value depends only on the name and the index, and a read costs no more than a copy."""

    def __init__(self, shapes: dict[str, Shape], *, zero_centred_norms: bool = False) -> None:
        self._shapes = shapes
        self._norm_mean = 0.0 if zero_centred_norms else 1.0

    def matrix(self, name: str, rows: range | None = None) -> bfloat16.Bits:
        if name.endswith("linear_attn.norm.weight"):  # It is never zero-centred.
            cycle = _normal(1.0, 0.1)
        elif name.endswith("norm.weight"):
            cycle = _normal(self._norm_mean, 0.1)
        elif name.endswith("bias"):
            cycle = _normal(0.0, BIAS_DEVIATION)
        else:
            matrix = name.removesuffix(fp8.SCALES)
            gain = ATTENTION_GAIN if matrix.endswith("o_proj.weight") else 1
            deviation = gain / math.sqrt(self._shapes[matrix][-1])
            cycle = (
                _normal(0.0, deviation) if name == matrix else _normal(deviation, deviation / 10)
            )
        return self._cut(cycle, name, rows)

    def floats(self, name: str, rows: range | None = None) -> Floats:
        return bfloat16.widen(self.matrix(name, rows))

    def octets(self, name: str, rows: range | None = None) -> NDArray[np.uint8]:
        if name + fp8.SCALES in self._shapes:
            return self._cut(_fp8_values(), name, rows)
        if name.endswith(mxfp4.BLOCKS):
            return self._cut(_octets(), name, rows)
        depth = self._shapes[name][-1] * MXFP4_BLOCK
        exponent = -round(math.log2(FP4_DEVIATION * math.sqrt(depth)))
        return self._cut(np.full(PERIOD, 127 + exponent, np.uint8), name, rows)

    def pin(self) -> str:
        """The config gives the shapes. NumPy may change its random numbers between versions."""
        return f"dummy (NumPy {np.__version__})"

    def verify(self) -> None:
        """There are no files that could change."""

    def _cut(self, cycle: NDArray[Any], name: str, rows: range | None) -> NDArray[Any]:
        shape = self._shapes[name]
        rows = range(shape[0]) if rows is None else rows
        values = np.empty((len(rows), *shape[1:]), cycle.dtype)
        flat = values.reshape(-1)
        start = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
        start += rows.start * math.prod(shape[1:])
        done = 0
        while done < flat.size:
            run = cycle[(start + done) % PERIOD :][: flat.size - done]
            flat[done : done + run.size] = run
            done += run.size
        return values


@functools.cache
def _octets() -> NDArray[np.uint8]:
    return np.random.default_rng(0).integers(0, 256, PERIOD, np.uint8)


@functools.cache
def _fp8_values() -> NDArray[np.uint8]:
    """From 1/4 up to 2, with either sign, which makes a deviation of about 1."""
    sizes = np.arange(0x28, 0x40, dtype=np.uint8)
    return np.random.default_rng(0).choice(np.concatenate([sizes, sizes | 0x80]), PERIOD)


@functools.lru_cache(32)
def _normal(mean: float, deviation: float) -> bfloat16.Bits:
    drawn = np.random.default_rng(0).standard_normal(PERIOD, np.float32)
    return bfloat16.narrow(mean + deviation * drawn)
