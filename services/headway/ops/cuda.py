"""The `cuda` back end: a tensor library owns the memory and the stream, and kernels/cuda computes.

In a worker that library is Paddle. The tests also use others, on machines that have no Paddle.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headway.ops.draws import Floats, Ints
from headway.ops.native import Buffer, Device, NativeOps, buffer_getter
from headway.ops.weights import Packed

if TYPE_CHECKING:
    from paddle import Tensor


class Memory(Protocol):
    """The library that owns a GPU's memory and streams. Its tensors take new attributes."""

    gpu: int

    def empty(self, shape: list[int], dtype: str) -> Tensor: ...

    def stream(self) -> int:
        """The cudaStream_t on which the library works, and reuses freed memory."""


class CudaOps(NativeOps):
    """Products and attention round their inputs to bfloat16, and sum in float32."""

    def __init__(self, module: ModuleType, memory: Memory) -> None:
        stream = None if module.EMULATED else -1  # No synchronisation: we use the tensor's stream.
        buffer_of = buffer_getter(module, lambda tensor: tensor.__dlpack__(stream=stream))
        kernels = module.Kernels(memory.gpu, lambda size: buffer_of(memory.empty([size], "uint8")))
        copies = CudaCopies(module, kernels.copies(), buffer_of)

        def upload(stack: NDArray[Any]) -> Buffer:
            dtype = "bfloat16" if stack.itemsize == 2 else stack.dtype.name
            tensor = memory.empty(list(stack.shape), dtype)
            copies.write(tensor, stack)
            return buffer_of(tensor)

        # Tensor cores round differently from one architecture to the next.
        capability = module.describe(memory.gpu).capability
        device = Device(
            identity=f"cuda/sm_{capability}/{module.RUNTIME_VERSION}",
            module=module,
            kernels=kernels,
            copies=copies,
            buffer_of=buffer_of,
            allocate=memory.empty,
            upload=upload,
        )
        super().__init__(device)
        self._memory = memory
        self.follow_stream()

    def release(self, packed: Packed, index: int) -> None:
        """The memory stays with the stack."""

    def beside(self) -> CudaOps:
        """Packing needs no scratch. Its place in the stream orders it before any later step."""
        return self

    def follow_stream(self) -> None:
        """Moves to the library's current stream. Asking at each call would cost a launch's time."""
        self._kernels.use_stream(self._memory.stream())


class CudaCopies:
    on_host = False

    def __init__(
        self, module: ModuleType, copies: Any, buffer_of: Callable[[Tensor], Buffer]
    ) -> None:
        self._module = module
        self._copies = copies
        self._of = buffer_of

    def _host(self, values: Any, dtype: type | None = None) -> Any:
        return self._module.Buffer(np.require(values, dtype, ["C_CONTIGUOUS", "WRITEABLE"]))

    def wait(self) -> None:
        self._copies.wait()

    def read(self, tensor: Tensor, dtype: type) -> NDArray[Any]:
        values: NDArray[Any] = np.empty(tensor.shape, dtype)
        self._copies.read(self._of(tensor), self._host(values))
        return values

    def write(self, tensor: Tensor, values: NDArray[Any]) -> None:
        self._copies.write(self._of(tensor), self._host(values))

    def read_rows(self, tensor: Tensor, rows: NDArray[Any]) -> Floats:
        values = np.empty((len(rows), tensor.shape[-1]), np.float32)
        self._copies.read_rows(self._of(tensor), self._host(rows, np.int32), self._host(values))
        return values

    def write_rows(self, tensor: Tensor, rows: NDArray[Any], values: Floats) -> None:
        self._copies.write_rows(self._of(tensor), self._host(rows, np.int32), self._host(values))

    def read_blocks(self, cache: Tensor, blocks: Ints, block_bytes: int) -> NDArray[np.uint8]:
        data = np.empty((len(blocks), block_bytes), np.uint8)
        self._copies.read_blocks(self._of(cache), self._host(blocks), self._host(data))
        return data

    def write_blocks(self, cache: Tensor, blocks: Ints, data: NDArray[np.uint8]) -> None:
        self._copies.write_blocks(self._of(cache), self._host(blocks), self._host(data))
