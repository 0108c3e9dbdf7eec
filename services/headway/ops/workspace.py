"""Memory for activations, kept from step to step."""

import math
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor


class Workspace:
    """Named tensors that grow as needed. Asking again for the same shape costs a look-up."""

    def __init__(self) -> None:
        self._storage: dict[str, Tensor] = {}
        self._views: dict[str, tuple[tuple[int, ...], Tensor]] = {}

    def get(self, name: str, *shape: int, dtype: str = "float32") -> Tensor:
        """Its content is undefined, and it shares memory with earlier tensors of this name."""
        last = self._views.get(name)
        if last is not None and last[0] == shape:
            return last[1]
        size = math.prod(shape)
        storage = self._storage.get(name)
        if storage is None or storage.shape[0] < size:
            storage = self._storage[name] = paddle.empty([1 << (size - 1).bit_length()], dtype)
        view = storage[:size].reshape(shape)
        self._views[name] = (shape, view)
        return view


class _HostMemory:
    """Shows NumPy a CPU tensor's memory as writable, which older Paddles' DLPack does not."""

    def __init__(self, tensor: Tensor) -> None:
        self._owner = tensor.detach()  # Keeps the memory alive, without a cycle.
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "typestr": _TYPES[tensor.dtype],
        }


_TYPES = {paddle.float32: "<f4", paddle.int32: "<i4", paddle.bfloat16: "<i2"}


def host_view(tensor: Tensor) -> NDArray[Any]:
    """A NumPy array over a contiguous CPU tensor's memory. It is made once for each tensor."""
    view: NDArray[Any] | None = tensor.__dict__.get("host_view")
    if view is None:
        view = tensor.__dict__["host_view"] = np.asarray(_HostMemory(tensor))
    return view
