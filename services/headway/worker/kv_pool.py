"""A rank's KV tensors, and whole blocks of them as bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from headway.models.spec import ModelSpec
from headway.ops.base import Ops
from headway.ops.workspace import host_view
from headway.worker.settings import Compute


class KvPool:
    """`read` and `write` may run during a forward pass, on blocks that the pass does not write."""

    def __init__(self, spec: ModelSpec, ops: Ops, blocks: int, compute: Compute) -> None:
        shape = (blocks, compute.block_size, spec.kv_heads, spec.head_size)
        self.caches = [ops.new_cache(*shape, compute.kv_dtype) for _ in range(spec.layers)]
        self.blocks = blocks
        self.block_bytes = spec.kv_bytes_per_token(compute.kv_dtype) * compute.block_size

    def read(self, layer: int, blocks: Sequence[int]) -> bytes:
        return self._rows(self.caches[layer])[blocks].tobytes()

    def write(self, layer: int, blocks: Sequence[int], data: bytes) -> None:
        rows = self._rows(self.caches[layer])
        rows[blocks] = np.frombuffer(data, np.uint8).reshape(len(blocks), rows.shape[1])

    def _rows(self, cache: Tensor) -> NDArray[Any]:
        """[blocks, bytes of one block in one layer]"""
        size = self.blocks * self.block_bytes // len(self.caches)
        return host_view(cache).reshape(-1).view(np.uint8)[:size].reshape(self.blocks, -1)
