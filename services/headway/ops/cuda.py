"""The `cuda` back end: Paddle owns the memory and the stream, and kernels/cuda computes."""

from types import ModuleType

import paddle
from paddle import Tensor

from headway.ops.cuda_kernels import CudaKernels


class PaddleMemory:
    """Memory on Paddle's current device, which must be this GPU."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu

    def empty(self, shape: list[int], dtype: str) -> Tensor:
        return paddle.empty(shape, dtype)

    def stream(self) -> int:
        return int(paddle.device.current_stream().stream_base.cuda_stream)


class CudaOps(CudaKernels):
    def __init__(self, module: ModuleType, gpu: int) -> None:
        super().__init__(module, PaddleMemory(gpu))
