"""The `cuda` back end: a tensor library owns the memory and the stream, and kernels/cuda computes.

In a worker that library is Paddle. The tests also use others, on machines that have no Paddle.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.ops.draws import Floats, Ints
from headway.ops.interface import Copies
from headway.ops.native import NativeOps, exportable
from headway.ops.tensor import Tensor


class CudaOps(NativeOps):
    """Products and attention round their inputs to bfloat16, and sum in float32."""

    def __init__(
        self, module: ModuleType, gpu: int, empty: Callable[[list[int], str], Tensor], stream: int
    ) -> None:
        """`empty` makes the library's tensors, which must take new attributes. `stream` is the
        cudaStream_t on which it works, and reuses freed memory."""
        kernels = module.Kernels(gpu, lambda size: empty([size], "uint8"))
        kernels.use_stream(stream)  # Asking at each call would cost a launch's time.
        super().__init__(module, kernels)
        self.copies: Copies = CudaCopies(kernels.copies())
        # Tensor cores round differently from one architecture to the next.
        capability = module.describe(gpu).capability
        self.identity = f"cuda/sm_{capability}/{module.RUNTIME_VERSION}"
        self._empty = empty

    def allocate(self, shape: list[int], dtype: str) -> Tensor:
        return self._empty(shape, dtype)

    def _upload(self, values: NDArray[Any]) -> Tensor:
        dtype = "bfloat16" if values.itemsize == 2 else values.dtype.name
        tensor = self.allocate(list(values.shape), dtype)
        self.copies.write(tensor, values)
        return tensor


class CudaCopies:
    on_host = False

    def __init__(self, copies: Any) -> None:
        self._copies = copies
        self.wait: Callable[[], None] = copies.wait

    def read(self, tensor: Tensor, dtype: type) -> NDArray[Any]:
        values: NDArray[Any] = np.empty(tensor.shape, dtype)
        self._copies.read(tensor, values)
        return values

    def write(self, tensor: Tensor, values: NDArray[Any]) -> None:
        self._copies.write(tensor, exportable(values))

    def read_rows(self, tensor: Tensor, rows: NDArray[Any]) -> Floats:
        values = np.empty((len(rows), tensor.shape[-1]), np.float32)
        self._copies.read_rows(tensor, exportable(rows, np.int32), values)
        return values

    def write_rows(self, tensor: Tensor, rows: NDArray[Any], values: Floats) -> None:
        self._copies.write_rows(tensor, exportable(rows, np.int32), exportable(values))

    def copy_rows(self, source: Tensor, first: int, target: Tensor, at: int, count: int) -> None:
        self._copies.copy_rows(source, first, target, at, count)

    def read_blocks(self, cache: Tensor, blocks: Ints, block_bytes: int) -> NDArray[np.uint8]:
        data = np.empty((len(blocks), block_bytes), np.uint8)
        self._copies.read_blocks(cache, exportable(blocks), data)
        return data

    def write_blocks(self, cache: Tensor, blocks: Ints, data: NDArray[np.uint8]) -> None:
        self._copies.write_blocks(cache, exportable(blocks), exportable(data))
