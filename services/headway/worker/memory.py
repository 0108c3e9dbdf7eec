"""Sizes the KV pool, and refuses a model that cannot fit."""

from headway.common.errors import HeadwayError
from headway.common.resources import available_memory, format_bytes
from headway.models.spec import ModelSpec
from headway.worker.settings import Compute

RUNTIME_BYTES = 512 << 20  # Python, Paddle and activations.
MAX_DEFAULT_BLOCKS = 1 << 17


def plan_kv_blocks(spec: ModelSpec, experts: int, compute: Compute) -> int:
    """The pool of a worker that holds this many experts of each layer."""
    memory = compute.memory_mib << 20 if compute.memory_mib else available_memory()
    weights = spec.weight_bytes(experts)
    block_bytes = spec.kv_bytes_per_token(compute.kv_dtype) * compute.block_size
    spare = memory - weights - RUNTIME_BYTES
    blocks = compute.kv_blocks or max(1, min(spare // 2 // block_bytes, MAX_DEFAULT_BLOCKS))
    if blocks * block_bytes > spare:
        raise HeadwayError(
            f"too little memory: a worker has {format_bytes(memory)}, and needs "
            f"{format_bytes(weights)} for weights, {format_bytes(RUNTIME_BYTES)} to run and "
            f"{format_bytes(blocks * block_bytes)} for {blocks} KV blocks"
        )
    return blocks
