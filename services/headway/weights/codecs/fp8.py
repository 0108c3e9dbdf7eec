"""8-bit floats, with a scale for each square block."""

import numpy as np
from numpy.typing import NDArray

from headway.ops.draws import Floats
from headway.ops.weights import FP8_BLOCK, Fp8, Stack
from headway.weights.recipes import Recipe, combine, floats, octets
from headway.weights.tensors import Shape

SCALES = "_scale_inv"  # After the name of the values, it names their scales.


def stack(name: str, shape: Shape, index: int | None = None) -> Recipe[Stack]:
    *count, rows, depth = shape
    blocks = -(-rows // FP8_BLOCK), -(-depth // FP8_BLOCK)

    def scale_each_row(values: NDArray[np.uint8], scales: Floats) -> Fp8:
        by_row = scales.reshape(1, *blocks).repeat(FP8_BLOCK, axis=1)[:, :rows]
        return Fp8(values.reshape(1, rows, depth), by_row)

    values = octets(name, shape, "F8_E4M3", index)
    return combine(scale_each_row, values, floats(name + SCALES, (*count, *blocks), index))
