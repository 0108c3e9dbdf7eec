"""The operations on the CUDA extension, over any library's tensors. Nothing here needs Paddle."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headway.ops.bfloat16 import Bits
from headway.ops.draws import Drawn, Draws, Floats, Ints

if TYPE_CHECKING:
    from paddle import Tensor

    from headway.ops.base import Copies, Sequences


class Memory(Protocol):
    """The library that owns a GPU's memory and streams. Its tensors take new attributes."""

    gpu: int

    def empty(self, shape: list[int], dtype: str) -> Tensor: ...

    def stream(self) -> int:
        """The cudaStream_t on which the library works, and reuses freed memory."""


def _buffer_of(module: ModuleType, tensor: Tensor) -> Any:
    """The tensor's native buffer. DLPack costs microseconds, so it is kept on the tensor."""
    kept = tensor.__dict__
    buffer = kept.get(module.__name__)
    if buffer is None:
        # -1 asks for no synchronisation: the kernels run on the tensor's own stream.
        capsule = tensor.__dlpack__(stream=None if module.EMULATED else -1)
        buffer = kept[module.__name__] = module.Buffer(capsule)
    return buffer


class CudaCopies:
    def __init__(self, module: ModuleType, copies: Any) -> None:
        self._module, self._copies = module, copies

    def _of(self, tensor: Tensor) -> Any:
        return _buffer_of(self._module, tensor)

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


class CudaKernels:
    """Products and attention round their inputs to bfloat16, and sum in float32."""

    def __init__(self, module: ModuleType, memory: Memory) -> None:
        self._module, self._memory, self._buffer = module, memory, module.Buffer
        self._kernels = module.Kernels(
            memory.gpu, lambda size: _buffer_of(module, memory.empty([size], "uint8"))
        )
        self.copies: Copies = CudaCopies(module, self._kernels.copies())
        self.follow_stream()
        # Tensor cores round differently from one architecture to the next.
        capability = module.describe(memory.gpu).capability
        self.identity = f"cuda/sm_{capability}/{module.RUNTIME_VERSION}/{module.SOURCE_DIGEST}"

    def follow_stream(self) -> None:
        """Moves to the library's current stream. Asking at each call would cost a launch's time."""
        self._kernels.use_stream(self._memory.stream())

    def _of(self, tensor: Tensor) -> Any:
        return _buffer_of(self._module, tensor)

    def pack(self, stack: Bits, *, gated: bool = False, precise: bool = False) -> Tensor:
        count, rows, depth = stack.shape
        plain = self._memory.empty([count, rows, depth], "bfloat16")
        self.copies.write(plain, stack)
        shape = self._module.packed_shape(count, rows // 2 if gated else rows, depth, gated)
        packed = self._memory.empty(shape, "bfloat16")
        self._kernels.pack(self._of(plain), gated, self._of(packed))
        return packed

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: str
    ) -> Tensor:
        return self._memory.empty([blocks, 2, kv_heads, block_size, head_size], dtype)

    def layout(self, sequences: Sequences) -> Any:
        return self._kernels.layout(*map(self._buffer, sequences[:-1]), sequences.block_size)

    def embed(self, table: Tensor, vocab_size: int, ids: Ints, scale: float, out: Tensor) -> None:
        self._kernels.embed(self._of(table), vocab_size, self._buffer(ids), scale, self._of(out))

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        self._kernels.rms_norm(self._of(x), self._of(weight), epsilon, self._of(out))

    def norm_qk(
        self,
        qkv: Tensor,
        weight: Tensor,
        query_width: int,
        key_width: int,
        group: int,
        epsilon: float,
    ) -> None:
        of = self._of
        self._kernels.norm_qk(of(qkv), of(weight), query_width, key_width, group, epsilon)

    def linear(
        self, x: Tensor, weight: Tensor, out: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        self._kernels.linear(self._of(x), self._of(weight), False, scale, accumulate, self._of(out))

    def swiglu(self, x: Tensor, gate_up: Tensor, out: Tensor) -> None:
        self._kernels.linear(self._of(x), self._of(gate_up), True, 1.0, False, self._of(out))

    def attention(
        self, qkv: Tensor, rotation: Tensor, layout: Any, cache: Tensor, scale: float, out: Tensor
    ) -> None:
        of = self._of
        self._kernels.attention(of(qkv), of(rotation), layout, of(cache), scale, of(out))

    def route(
        self,
        scores: Tensor,
        ids: Tensor,
        shares: Tensor,
        *,
        normalise: bool = True,
        bias: Tensor | None = None,
    ) -> None:
        of = self._of
        steer = None if bias is None else of(bias)
        self._kernels.route(of(scores), steer, normalise, of(ids), of(shares))

    def experts(
        self, x: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor, first: int, out: Tensor
    ) -> None:
        of = self._of
        self._kernels.experts(of(x), of(ids), of(gate_up), of(down), first, of(out))

    def combine(self, outputs: Tensor, shares: Tensor, scale: float, hidden: Tensor) -> None:
        self._kernels.combine(self._of(outputs), self._of(shares), scale, self._of(hidden))

    def sample(self, logits: Tensor, draws: Draws) -> Drawn:
        drawn = Drawn.blank(draws)
        buffer = self._buffer
        self._kernels.sample(self._of(logits), [*map(buffer, draws)], [*map(buffer, drawn)])
        return drawn
