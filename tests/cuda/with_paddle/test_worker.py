"""Real worker processes on the `cuda` back end, and `headway doctor`."""

import re
import subprocess
import sys

import pytest

from headway.common.errors import HeadwayError
from headway.engine import buffers, warm_up
from headway.engine.kv_cache import KvCache
from headway.engine.memory import plan_memory
from headway.engine.settings import Compute
from headway.models.decoder import Decoder, Share
from headway.models.loading.source import ModelConfig, ModelSource
from headway.ops.checks.cases import CASES
from headway.v1.batch_pb2 import Capacity
from tests.cuda import builds
from tests.support import families, tiny
from tests.support.cluster import Cluster
from tests.support.workload import alone, random_requests, together

SMALL = Capacity(kv_blocks=4, window_blocks=4, state_slots=3)


def test_two_ranks_give_the_bits_of_one(tmp_path, on_gpu, monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)  # Only the workers need the sanitizer.
    if builds.emulated():
        monkeypatch.setattr(buffers, "BUDGET_CEILING", builds.EMULATED_STEP_TOKENS)
    model = tiny.write(tmp_path / "model", num_local_experts=6, num_experts_per_tok=3)
    requests = random_requests(7, longest=40, most_tokens=6)

    def group(cluster, ranks, *flags):
        peers = ",".join(cluster.address() for _ in range(ranks))
        common = ("--peers", peers, "--device", "gpu", "--memory-mib", 1100)
        workers = [
            cluster.start("worker", model, "--rank", rank, *common, env=on_gpu)
            for rank in range(ranks)
        ]
        return workers, cluster.router(model, [cluster.scheduler(w, *flags) for w in workers])

    with Cluster(tmp_path) as cluster:
        _, one = group(cluster, 1, "--no-prefix-cache")
        workers, two = group(cluster, 2, "--max-step-tokens", 19)
        expected = alone(one.wait_ready().client, requests)
        assert together([two.wait_ready(2).client], requests) == expected
        assert all(two.series("prefill_tokens_total"))
        spec = ModelConfig(model).spec
        blocks = plan_memory(spec, 2, Compute(memory_mib=1100), 4 << 30).kv_blocks
        assert re.search(rf"GPU 0: .*; KV pool: {blocks} blocks", workers[0].output)
        if builds.emulated():
            assert "Paddle is set to gpu:1" in workers[1].output
        workers[1].kill()  # The other loads its experts into free slots on the GPU.
        two.wait_for("group_ranks", [1])
        assert together([two.client], requests) == expected


def test_the_doctor_runs_every_kernel_on_the_gpu(on_gpu):
    command = [sys.executable, "-m", "headway", "doctor", "--gpu", "0"]
    report = subprocess.check_output(command, env=on_gpu, text=True, timeout=200)
    assert re.search(r"device +GPU 0, .*\n(.*\n)?kernels +cuda/sm_", report)
    operations = re.findall(r"(\w.*?) +at most \S+ from the oracle", report)
    assert set(operations) == {case.kernel for case in CASES}
    assert report.endswith("All is well.\n")


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5_moe_text"])
def test_the_warm_up_finds_a_lack_of_memory_and_leaves_no_count(start_gpu, monkeypatch, family):
    ops, source = start_gpu(), ModelSource(families.DATA / family)
    model = Decoder(source, ops, Share(0, 3, range(1), 1), 64)
    kv = KvCache(model.spec, ops, SMALL, Compute(kv_dtype="bfloat16"))
    warm_up.warm_up(model, kv, tokens=8, ranks=3)
    assert not any(counts.any() for counts in model.expert_map.counts())

    def exhausted(*arguments):
        raise MemoryError("Out of memory error on GPU 0")

    monkeypatch.setattr("paddle.empty", exhausted)
    with pytest.raises(HeadwayError, match=r"step of 16 tokens does not fit .* lower --kv-blocks"):
        warm_up.warm_up(model, kv, tokens=16, ranks=1)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "llama"])
def test_steps_of_every_size_take_no_more_than_is_planned(start_gpu, monkeypatch, family):
    """Nothing is taken to be freed. The kernels' scratch comes from `paddle.empty` too."""
    import paddle

    taken, empty = [], paddle.empty

    def noting(*arguments):
        tensor = empty(*arguments)
        taken.append(tensor.size * tensor.element_size())
        return tensor

    monkeypatch.setattr(paddle, "empty", noting)  # Before the back end takes it.
    ops, source = start_gpu(), ModelSource(families.DATA / family)
    model = Decoder(source, ops, Share(0, 1, range(source.config.spec.experts), 64), 64)
    kv = KvCache(model.spec, ops, SMALL, Compute(kv_dtype="bfloat16"))
    warm_up.warm_up(model, kv, 1, ranks=1)  # A table of block ids has a fixed size of a few MiB.
    taken.clear()
    for tokens in (2, 4, 8, 16, 32, 64, 128):
        warm_up.warm_up(model, kv, tokens, ranks=1)
    planned = buffers.Buffers(model.spec, 1, Compute(), on_gpu=True)
    assert sum(taken) <= planned.total(128) - buffers.GPU_LIBRARY_BYTES < 3 * sum(taken)


def test_too_little_memory_for_nccl_is_found_at_start_up(start_gpu):
    warm_up.check_room_for_nccl(0, 1)
    with pytest.raises(HeadwayError, match="NCCL needs about"):
        warm_up.check_room_for_nccl(0, 1 << 50)


def test_start_up_refuses_a_wrong_kernel(start_gpu, monkeypatch):
    monkeypatch.setattr(builds.module().Kernels, "norm_qk", lambda *arguments: None)
    with pytest.raises(HeadwayError, match=r"^the sm_\d+ kernel norm_qk fails .* --device cpu"):
        start_gpu()
