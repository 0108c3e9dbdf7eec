"""What a source of weights provides: a checkpoint's files, or dummy weights."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from headway.ops.bfloat16 import Bits
from headway.ops.draws import Floats

Shape = tuple[int, ...]


class Stored(NamedTuple):
    """What a tensor must be in a source."""

    shape: Shape
    dtypes: tuple[str, ...] = ("BF16", "F16", "F32")
    rounded: bool = False  # Whether it is read as bfloat16.


class Tensors(Protocol):
    """Tensors by their names in the checkpoint. Each read gives a new array."""

    def matrix(self, name: str, rows: range | None = None) -> Bits:
        """The tensor, or these rows along its first axis, as bfloat16."""

    def floats(self, name: str, rows: range | None = None) -> Floats:
        """The same, as float32."""

    def octets(self, name: str, rows: range | None = None) -> NDArray[np.uint8]:
        """The same, of a tensor with one byte for each item."""

    def pin(self) -> str:
        """A digest of the weights. From now on, a read that would give others raises an error."""

    def verify(self) -> None:
        """Raises HeadwayError unless the pinned weights can still be read."""
