"""The `cpu` back end: Paddle owns the memory, and the vector kernels in kernels/cpu compute."""

import platform
from types import ModuleType

import paddle
from paddle import Tensor

from headway.ops import cpu_modules
from headway.ops.native import Device, NativeOps, buffer_getter
from headway.ops.precision import UNROUNDED, Precision
from headway.ops.weights import Packed
from headway.ops.workspace import HOST_COPIES


class CpuOps(NativeOps):
    def __init__(
        self, threads: int, isa: str | None = None, precision: Precision = UNROUNDED
    ) -> None:
        self.isa = cpu_modules.resolve(isa)
        cpu_modules.check_precision(precision)
        self._threads = threads
        module = cpu_modules.load(self.isa)
        arithmetic = "fused" if module.FUSED else "unfused"
        identity = f"cpu/{platform.machine()}/{arithmetic}/{precision}"
        super().__init__(_device(module, threads, identity, precision))

    def release(self, packed: Packed, index: int) -> None:
        self.device.module.release_matrix(stack=self._of(packed.tensor), index=index)

    def beside(self) -> "CpuOps":
        """A pool of threads runs one loop at a time, so it has its own."""
        return CpuOps(self._threads, self.isa, self.precision)


class ReferenceOps(CpuOps):
    """The bits that `ops` must give, from the reference build. Only the newest one may be used."""

    def __init__(self, ops: CpuOps) -> None:
        self.isa = "reference"
        module = cpu_modules.load_reference(fused=ops.device.module.FUSED)
        NativeOps.__init__(self, _device(module, 1, ops.identity, ops.precision))


def _device(module: ModuleType, threads: int, identity: str, precision: Precision) -> Device:
    # A buffer of the tensor itself would be a cycle that no collector can see.
    buffer_of = buffer_getter(module, lambda tensor: tensor.detach())

    def allocate(shape: list[int], dtype: str) -> Tensor:
        tensor = paddle.empty(shape, dtype)
        module.ask_for_huge_pages(buffer_of(tensor))
        return tensor

    return Device(
        identity=identity,
        module=module,
        kernels=module.Kernels(threads),
        copies=HOST_COPIES,
        buffer_of=buffer_of,
        allocate=allocate,
        upload=module.Buffer,
        precision=precision,
    )
