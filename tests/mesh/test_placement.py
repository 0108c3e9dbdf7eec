"""Experts that are loaded while a group serves: adoption, its obstacles, copies and moves."""

import random
import shutil
from collections import Counter

import pytest

from headway import RequestError
from headway.engine.buffers import Buffers
from headway.engine.settings import Compute
from headway.models.loading.source import ModelConfig
from tests.support import tiny
from tests.support.cluster import bits, wait_until
from tests.support.group import LONG, Group
from tests.support.workload import alone, together

pytestmark = pytest.mark.chaos

LAYERS, EXPERTS = tiny.CONFIG["num_hidden_layers"], tiny.CONFIG["num_local_experts"]


@pytest.fixture(scope="module")
def expected(reference):
    return bits(reference.client.complete("hello", **LONG))


def test_with_spare_copies_a_loss_waits_for_no_loading(
    cluster, tiny_model, expected, workload, tmp_path
):
    gate = tmp_path / "gate"
    gate.touch()
    env = {"LOADER_GATE": str(gate)}
    group = Group(cluster, tiny_model, 3, "--redundant-experts", EXPERTS, env=env)
    wait_until(lambda: group.total("experts_held") == 2 * LAYERS * EXPERTS)
    requests, results = workload
    assert together([group.front.client], requests) == results
    assert min(group.served_by()) > sum(group.served_by()) / 4
    gate.unlink()
    with group.streaming(expected, replays=1):
        group.workers[1].kill()
    gate.touch()
    wait_until(lambda: group.total("experts_held", [0, 2]) == 2 * LAYERS * EXPERTS)


def test_a_second_loss_during_adoption(cluster, tiny_model, expected, tmp_path):
    gate = tmp_path / "gate"
    group = Group(cluster, tiny_model, 3, env={"LOADER_GATE": str(gate)})
    with group.streaming(expected, replays=2):
        group.workers[0].kill()
        wait_until(lambda: "are loading the missing experts" in group.front.get("/ready")[1])
        group.wait_size(0)
        group.workers[2].kill()
        gate.touch()
    group.wait_size(1)


def test_a_request_that_kills_workers_spares_the_last_of_a_group(cluster, tiny_model):
    group = Group(cluster, tiny_model, 3)
    front = cluster.router(tiny_model, group.schedulers, "--hold-seconds", 3).wait_ready(3)
    with pytest.raises(RequestError, match=r"UNAVAILABLE: .* more than half of its ranks"):
        front.client.complete("poison")
    assert Counter(worker.process.poll() for worker in group.workers) == {70: 2, None: 1}
    assert front.client.complete("hello", max_tokens=1).finish_reason


def test_a_load_that_hangs_does_not_hold_requests_for_ever(cluster, tiny_model, tmp_path):
    env = {"LOADER_GATE": str(tmp_path / "gate")}
    group = Group(cluster, tiny_model, 2, "--stall-seconds", 2, env=env)
    group.workers[1].kill()
    wait_until(lambda: "one expert has taken over 2 s" in group.front.get("/ready")[1])


def test_without_the_memory_the_survivor_waits_and_says_why(cluster, tiny_model, expected):
    spec = ModelConfig(tiny_model).spec
    needs = Buffers(spec, 2, Compute(threads=1)).total() + spec.weight_bytes(16)
    mib = (needs >> 20) + 2
    blocks = ((mib << 20) - needs) * 9 // 10 // (16 * spec.kv_bytes_per_token("bfloat16"))
    memory = ("--memory-mib", mib, "--kv-blocks", blocks)
    group = Group(cluster, tiny_model, 2, *memory)
    assert "outlives the loss of 0 of its 2 ranks" in group.workers[0].output
    with group.streaming(expected, replays=2):
        group.workers[1].kill()
        cause = "ranks [0] have memory for only 16 of the 32 experts of a layer"
        wait_until(lambda: cause in group.front.get("/ready")[1])
        assert "the worker of rank 1" in group.front.get("/ready")[1]
        assert cause in group.workers[0].output
        group.front.wait_for("rank_requests_running", [0, 0])
        group.workers[1].start()

    group.wait_whole()
    with group.streaming(expected, replays=0):  # It cannot hand its experts over, so all drain.
        group.workers[0].process.terminate()
        group.front.wait_for("rank_ready", [0, 0])
    assert group.workers[0].exit_status() == 0


@pytest.mark.parametrize(
    ("damage", "cause"), [("changed", "has changed since"), ("gone", "cannot read")]
)
def test_a_checkpoint_that_is_not_the_one_it_started_with_is_refused(
    cluster, tiny_model, expected, tmp_path, damage, cause
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    group = Group(cluster, model, 2)
    front = cluster.router(model, group.schedulers, "--hold-seconds", 1).wait_ready(2)
    weights = model / "model.safetensors"
    if damage == "gone":
        weights.unlink()
    else:
        tiny.save(weights, tiny.tensors(seed=1), "BF16")
    group.workers[1].kill()
    wait_until(lambda: cause in front.get("/ready")[1])
    with pytest.raises(RequestError, match=f"rank 0 cannot load them: .*{cause}"):
        front.client.complete("hello")
    shutil.copy(tiny_model / weights.name, weights)
    assert bits(group.front.client.complete("hello", **LONG)) == expected


def test_rebalancing_evens_out_skewed_routing_and_changes_no_bit(cluster, tmp_path):
    """The balancer also counts each step's reads. Tokens outweigh those only in large steps, and
    the default budget's steps depend on the machine's speed."""
    model = tiny.write(tmp_path / "skewed", weights=tiny.skewed_tensors())
    rng = random.Random(0)
    options = {"max_tokens": 2, "seed": 1, "logprobs": 2, "prompt_logprobs": 0}
    requests = [([rng.randrange(256) for _ in range(2000)], options) for _ in range(6)]
    fixed = Group(cluster, model, 3, "--rebalance-seconds", 0)
    large_steps = ("--max-step-tokens", 4096)
    moving = Group(cluster, model, 3, "--rebalance-seconds", 0.2, scheduler_flags=large_steps)
    results = alone(fixed.front.client, requests)
    assert imbalance(fixed.served_by()) > 1.5

    def is_even():
        before = moving.served_by()
        assert together([moving.front.client], requests) == results
        return imbalance([a - b for a, b in zip(moving.served_by(), before, strict=True)]) < 1.1

    wait_until(is_even)
    wait_until(lambda: 1 < moving.total("experts_imbalance", [0]) < 1.1)
    assert moving.total("expert_loads_total") > 0 == fixed.total("expert_loads_total")


def imbalance(counts):
    return max(counts) * len(counts) / sum(counts)


def test_ranks_that_disagree_on_spare_copies_say_so(cluster, tiny_model):
    peers = f"{cluster.address()},{cluster.address()}"
    cluster.worker(tiny_model, 0, peers, "--redundant-experts", 4)
    second = cluster.worker(tiny_model, 1, peers)
    assert second.exit_status() == 1
    assert "rank 0 and rank 1 differ: --redundant-experts 4 against 0" in second.output
