"""The `cpu` back end: Paddle owns the memory, and the vector kernels in kernels/cpu compute."""

import platform
from dataclasses import replace
from typing import Self

import numpy as np
import paddle
from paddle import Tensor

from headway.ops import cpu_modules
from headway.ops.interface import Copies
from headway.ops.native import NativeOps
from headway.ops.precision import UNROUNDED, Precision
from headway.ops.weights import Packed
from headway.ops.workspace import HOST_COPIES, host_view

PANEL_COLUMNS = 32  # In every instruction set, a packed matrix can be cut at a multiple of these.


class CpuOps(NativeOps):
    copies: Copies = HOST_COPIES

    def __init__(
        self, threads: int, isa: str | None = None, precision: Precision = UNROUNDED
    ) -> None:
        self.isa = cpu_modules.resolve(isa)
        module = cpu_modules.load(self.isa)
        super().__init__(module, module.Kernels(threads))
        self.precision = precision
        self._threads = threads
        arithmetic = "fused" if module.FUSED else "unfused"
        self.identity = f"cpu/{platform.machine()}/{arithmetic}/{precision}"

    def allocate(self, shape: list[int], dtype: str) -> Tensor:
        tensor = paddle.empty(shape, dtype)
        self.module.advise_pages(tensor, True)
        return tensor

    def allocate_blocks(self, shape: list[int], dtype: str) -> Tensor:
        """In small pages: one new block would make a step wait for a huge page in every layer."""
        tensor = paddle.empty(shape, dtype)
        self.module.advise_pages(tensor, False)
        return tensor

    def release(self, packed: Packed, index: int) -> None:
        self.module.release_matrix(packed.tensor, index)

    def columns_of(self, packed: Packed, columns: range) -> Packed:
        """The matrix that gives only these columns of a product. Its weights are not copied."""

        def panels(count: int) -> int:
            shape = count, packed.depth, packed.gated, packed.format
            return count and self.module.packed_shape(1, *shape)[1]

        weights = host_view(packed.tensor)[:, panels(columns.start) : panels(columns.stop)]
        bias = packed.bias
        if bias is not None:
            bias = host_view(bias).reshape(-1, packed.columns)[:, columns.start : columns.stop]
            bias = np.ascontiguousarray(bias).reshape(1, -1)
        return replace(packed, tensor=weights, rows=len(columns) * (1 + packed.gated), bias=bias)

    def beside(self) -> Self:
        """A pool of threads runs one loop at a time, so it has its own."""
        return type(self)(self._threads, self.isa, self.precision)


class ReferenceOps(CpuOps):
    """The bits that `ops` must give, from the reference build. Only the newest one may be used."""

    def __init__(self, ops: CpuOps) -> None:
        module = cpu_modules.load_reference(fused=ops.module.FUSED)
        NativeOps.__init__(self, module, module.Kernels(1))
        self.isa, self.precision, self.identity = "reference", ops.precision, ops.identity
