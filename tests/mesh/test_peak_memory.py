"""A CPU worker's peak resident memory, in bursts of prompts, against its --memory-mib."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from headway.models.loading.source import ModelSource
from tests.support import families, tiny
from tests.support.cluster import HTTP, wait_until

WIDE = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 1}
MIXTURE = WIDE | {"num_local_experts": 16, "num_experts_per_tok": 8, "intermediate_size": 16}
SHAPES = {
    "mixture": ("granitemoe", MIXTURE),
    "wide experts": ("granitemoe", {"num_experts_per_tok": 4, "intermediate_size": 8192}),
    "wide mlp": ("llama", {"intermediate_size": 32_768}),
    "vocabulary": ("llama", {"vocab_size": 262_144}),
    "latents": ("deepseek_v3", {"num_attention_heads": 512, "num_key_value_heads": 512}),
}
slow = pytest.mark.slow


def write(folder, shape):
    family, changes = SHAPES[shape]
    folder = families.write(folder / "model", family, max_position_embeddings=2048, **changes)
    if size := changes.get("vocab_size"):  # A tokenizer of that size takes memory too.
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        words = [*tiny.SPECIAL, *(f"{number * 7919:x}." for number in range(tiny.VOCAB, size))]
        tokenizer["model"]["vocab"] |= {word: 256 + at for at, word in enumerate(words)}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) >> 10


def burst(front, prompts, tokens, **options):
    def complete(seed):
        prompt = [*random.Random(seed).randbytes(tokens)]
        return front.client.complete(prompt, max_tokens=2, ignore_eos=True, **options)

    with ThreadPoolExecutor(prompts) as pool:
        assert all(response.finish_reason for response in pool.map(complete, range(prompts)))


def largest_batch_is_at_most(front, tokens):
    [found] = HTTP.get(front.url + "/metrics/targets").json()
    text = "".join(HTTP.get(f"http://{target}/metrics").text for target in found["targets"])
    within, every = (
        re.findall(rf'scheduler_batch_tokens_bucket{{.*le="{limit}".*}} (.*)', text)
        for limit in (float(tokens), r"\+Inf")
    )
    assert every
    return within == every


@pytest.mark.parametrize(
    ("shape", "ranks", "exchange", "mib", "prompts"),
    [
        ("mixture", 2, "auto", 640, 8),
        pytest.param("mixture", 1, "auto", 640, 24, marks=slow),
        pytest.param("mixture", 2, "auto", 640, 24, marks=slow),
        pytest.param("mixture", 3, "grpc", 1000, 12, marks=slow),
        pytest.param("mixture", 3, "collective", 1000, 6, marks=slow),
        pytest.param("wide experts", 2, "grpc", 600, 16, marks=slow),
        pytest.param("wide mlp", 1, "auto", 700, 8, marks=slow),
        pytest.param("vocabulary", 1, "auto", 1000, 1, marks=slow),
        pytest.param("latents", 1, "auto", 560, 8, marks=slow),
    ],
)
def test_it_stays_within_the_plan(cluster, tmp_path, shape, ranks, exchange, mib, prompts):
    """A pool of just the burst's size leaves the most to the steps, so all of the plan is used."""
    flags = ("--ranks", ranks, "--exchange", exchange, "--memory-mib", mib, "--threads", 1)
    flags += ("--kv-blocks", 64 * prompts, "--max-step-tokens", 16_384, "--load-format", "dummy")
    front = cluster.serve(write(tmp_path, shape), *flags).wait_ready(ranks)
    burst(front, prompts, 1000, **({"prompt_logprobs": 5} if shape == "vocabulary" else {}))
    peaks = [*map(peak_mib, front.service.children("headway worker"))]
    print(f"peaks of {peaks} MiB, in {front.total('steps_total') / ranks:g} steps")
    assert len(peaks) == ranks and max(peaks) <= mib


def test_a_rank_with_little_memory_bounds_its_peers_steps(cluster, tmp_path):
    model, peers = write(tmp_path, "mixture"), f"{cluster.address()},{cluster.address()}"
    flags = ("--load-format", "dummy", "--exchange", "grpc", "--memory-mib")
    roomy, small = (cluster.worker(model, r, peers, *flags, m) for r, m in enumerate([8000, 640]))
    front = cluster.router(model, [cluster.scheduler(roomy, "--max-step-tokens", 16_384)])
    burst(front.wait_ready(), 4, 1000)
    assert peak_mib(small.process) <= 640
    assert largest_batch_is_at_most(front, 1024) and not largest_batch_is_at_most(front, 64)


@slow
@pytest.mark.parametrize(
    "shape",
    [
        {"vocab_size": 65_536, "hidden_size": 1536},
        {"hidden_size": 1536, "intermediate_size": 16_384, "num_hidden_layers": 1},
    ],
)
def test_the_least_memory_that_it_accepts_is_enough_to_load(cluster, tmp_path, shape):
    """From a checkpoint in float32, which takes the most to read."""
    folder = families.write(tmp_path / "model", "llama", **shape)
    needs = ModelSource(folder, "dummy").layout.needs()
    zeros = {name: np.zeros(stored.shape, np.float32) for name, stored in needs.items()}
    tiny.save(folder / "model.safetensors", zeros, "F32")
    [refused] = cluster.workers(folder, 1, "--memory-mib", 1)
    assert refused.exit_status()
    mib = int(re.search(r"(\d+) MiB for each worker", refused.output)[1])
    [worker] = cluster.workers(folder, 1, "--memory-mib", mib)
    wait_until(lambda: "KV pool" in worker.output or worker.process.poll())
    print(f"peaks of {peak_mib(worker.process)} MiB, with {mib}")
    assert peak_mib(worker.process) <= mib
