"""Prints the tables of docs/sizing.md from the memory plan, or those for other hardware."""

import argparse
import tempfile
from bisect import bisect_left
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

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
CPU = Compute(device="cpu", threads=32, kv_dtype="float16")
GPU = Compute(kv_dtype="bfloat16")
NONE_FITS = "None"

parser = argparse.ArgumentParser(prog="python -m tests.docs.sizes", description=__doc__)
parser.add_argument("--tokens", type=int, default=32_768, help="of each rank's KV pool")
parser.add_argument("--cpu-gib", type=int, default=60, help="that are free for each rank on CPUs")
parser.add_argument("--gpu-gib", type=int, default=78, help="that are free on each card")


def pool_tokens(spec, ranks, compute, gpu_free_bytes=None):
    """Of each rank's default KV pool, or 0 if the plan refuses the model."""
    try:
        return plan_memory(spec, ranks, compute, gpu_free_bytes).kv_blocks * compute.block_size
    except HeadwayError:
        return 0


def fewest_ranks(spec, pool, tokens):
    sizes = range(1, max(1, spec.experts) + 1)
    return next((ranks for ranks in sizes if pool(ranks) >= tokens), NONE_FITS)


def cpu_row(spec, asked):
    def pool(ranks, gib=asked.cpu_gib, quantize=None):
        return pool_tokens(spec, ranks, replace(CPU, memory_mib=gib << 10, quantize=quantize))

    def least_gib(quantize):
        sizes = range(1, 1 << 14)
        index = bisect_left(sizes, asked.tokens, key=lambda gib: pool(1, gib, quantize))
        return sizes[index] if index < len(sizes) else NONE_FITS

    return [
        "FP8" if spec.fp8 else (spec.expert_format or "BF16").upper(),
        round(weight_bytes(spec, spec.experts, CPU) / GIB),
        *map(least_gib, (None, "int8", "int4")),
        fewest_ranks(spec, pool, asked.tokens),
    ]


def gpu_row(spec, asked):
    def pool(ranks, exchange="auto"):
        return pool_tokens(spec, ranks, replace(GPU, exchange=exchange), asked.gpu_gib * GIB)

    ranks = fewest_ranks(spec, pool, asked.tokens)
    sizes = (0, 0) if ranks == NONE_FITS else (ranks, 2 * ranks)
    return [
        round(spec.kv_bytes_per_token(GPU.kv_dtype) / 1024),
        ranks,
        *(size and pool(size) // 1000 * 1000 for size in sizes),
        fewest_ranks(spec, lambda ranks: pool(ranks, "collective"), asked.tokens),
    ]


def markdown(*cells):
    return f"| {' | '.join(f'{cell:,}' if isinstance(cell, int) else cell for cell in cells)} |"


def tables(asked):
    """That for CPUs, and that for GPUs."""
    with tempfile.TemporaryDirectory() as folder:
        specs = {name: ModelConfig(write_full_size(Path(folder), name)).spec for name in MODELS}
    on_cpus = ["Published as", "Weights, GiB", "One rank, GiB", "With `--quantize int8`"]
    on_cpus += ["With `int4`", f"Ranks with {asked.cpu_gib} GiB free"]
    on_gpus = ["KV, KiB a token", "Fewest ranks", "Tokens in each pool"]
    on_gpus += ["Tokens with twice the ranks", "Fewest ranks with `collective`"]
    for titles, row in (on_cpus, cpu_row), (on_gpus, gpu_row):
        lines = [markdown("Model", *titles), markdown("---", *["---"] * len(titles))]
        with patch("headway.engine.buffers.cpu_quota", return_value=CPU.threads):
            lines += [markdown(name, *row(spec, asked)) for name, spec in specs.items()]
        yield "\n".join(lines)


if __name__ == "__main__":
    print(*tables(parser.parse_args()), sep="\n\n")
