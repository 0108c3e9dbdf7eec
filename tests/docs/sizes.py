"""Prints the tables of docs/sizing.md from the memory plan: `python -m tests.docs.sizes`."""

import tempfile
from bisect import bisect_left
from dataclasses import replace
from pathlib import Path

from headway.common.errors import HeadwayError
from headway.engine.memory import plan_memory, weight_bytes
from headway.engine.settings import Compute
from headway.models.loading.source import ModelConfig
from tests.support.families import write_full_size

MODELS = [
    "OLMoE-1B-7B",
    "Llama-3.1-8B",
    "gpt-oss-20b",
    "ERNIE-4.5-21B-A3B-PT",
    "Qwen3-30B-A3B",
    "Qwen3.5-35B-A3B",
    "Mixtral-8x7B",
    "Qwen2-57B-A14B",
    "GLM-4.5-Air",
    "gpt-oss-120b",
    "DeepSeek-V3",
    "Kimi-K2-Instruct",
]
GIB = 1 << 30
POOL_TOKENS = 32_768
HOST_GIB = 64
GPU_FREE_GIB = 78
CPU = Compute(device="cpu", threads=32, kv_dtype="float16")
GPU = Compute(kv_dtype="bfloat16")


def pool_tokens(spec, ranks, compute, gpu_free_bytes=None):
    """Of each rank's default KV pool, or 0 if the plan refuses the model."""
    try:
        return plan_memory(spec, ranks, compute, gpu_free_bytes).kv_blocks * compute.block_size
    except HeadwayError:
        return 0


def on_cpu(spec, ranks, gib, quantize=None):
    return pool_tokens(spec, ranks, replace(CPU, memory_mib=gib << 10, quantize=quantize))


def least_gib(spec, quantize):
    sizes = range(1, 4096)
    return sizes[bisect_left(sizes, POOL_TOKENS, key=lambda gib: on_cpu(spec, 1, gib, quantize))]


def fewest_ranks(spec, pool):
    return next(n for n in range(1, max(1, spec.experts) + 1) if pool(n) >= POOL_TOKENS)


def cpu_row(name, spec):
    memory = [least_gib(spec, quantize) for quantize in (None, "int8", "int4")]
    ranks = fewest_ranks(spec, lambda ranks: on_cpu(spec, ranks, HOST_GIB))
    format = "FP8" if spec.fp8 else (spec.expert_format or "BF16").upper()
    weights = round(weight_bytes(spec, spec.experts, CPU) / GIB)
    return [name, format, weights, *memory, ranks]


def gpu_row(name, spec):
    def pool(ranks, exchange="auto"):
        return pool_tokens(spec, ranks, replace(GPU, exchange=exchange), GPU_FREE_GIB * GIB)

    ranks = fewest_ranks(spec, pool)
    pools = [pool(size) // 1000 * 1000 for size in (ranks, 2 * ranks)]
    collective = fewest_ranks(spec, lambda ranks: pool(ranks, "collective"))
    return [name, round(spec.kv_bytes_per_token(GPU.kv_dtype) / 1024), ranks, *pools, collective]


def tables():
    """The rows of the table for CPUs, and those of the table for GPUs, as Markdown."""
    with tempfile.TemporaryDirectory() as folder:
        specs = {name: ModelConfig(write_full_size(Path(folder), name)).spec for name in MODELS}
    return ["".join(_line(row(*model)) for model in specs.items()) for row in (cpu_row, gpu_row)]


def _line(row):
    cells = (f"{cell:,}" if isinstance(cell, int) else cell for cell in row)
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    print(*tables(), sep="\n", end="")
