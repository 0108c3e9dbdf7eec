"""NumPy has no bfloat16, so weights on their way to a back end travel as their int16 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.int16]


def narrow(values: NDArray[np.floating[Any]]) -> Bits:
    """Rounds to nearest, ties to even."""
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16).view(np.int16)


def widen(bits: Bits) -> NDArray[np.float32]:
    return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
