"""Whole groups inside the test's process: the bits of one rank, through losses and returns."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from headway.common.responses import join_responses
from tests.support import families, tiny
from tests.support.cluster import bits
from tests.support.in_process import PATIENCE, Ranks, wait_until
from tests.support.workload import alone, random_requests, together

LAYERS, EXPERTS = tiny.CONFIG["num_hidden_layers"], tiny.CONFIG["num_local_experts"]
LONG = {"max_tokens": 40, "seed": 7, "logprobs": 1, "frequency_penalty": 0.3, "ignore_eos": True}
PLAIN = {"no_prefix_cache": True, "max_step_tokens": 8192, "speculate": "off"}


@pytest.fixture(scope="module")
def expected(tiny_model):
    with Ranks(tiny_model, 1, **PLAIN) as one:
        return bits(one.client.complete("hello", **LONG))


@pytest.fixture
def ranks(tiny_model):
    with Ranks(tiny_model, 3, rebalance_seconds=0) as ranks:
        yield ranks


@contextmanager
def streaming(ranks, expected, *, replays):
    """Starts a stream on each ready rank, slowed during the block. All must end as expected, and
    give their blocks back."""
    ready, before = ranks.series("rank_ready"), ranks.total("replays_total")
    ranks.brake.set()
    with ThreadPoolExecutor(len(ready)) as pool:
        rests = []
        try:
            for _ in range(int(sum(ready))):
                salt = secrets.token_hex()
                stream = ranks.client.generate("hello", cache_salt=salt, timeout=PATIENCE, **LONG)
                first = next(stream)
                rests.append(pool.submit(lambda f=first, s=stream: join_responses([f, *s])))
            ranks.wait_for("rank_requests_running", ready)
            yield
        finally:
            ranks.brake.clear()
        assert [bits(rest.result()) for rest in rests] == [expected] * len(rests)
    assert ranks.total("replays_total") - before == replays
    ranks.wait_idle()


def served_by(ranks, rank):
    """How many expert choices of the others' tokens it has served."""
    samples = ranks.worker_samples("routed_tokens_total")
    return sum(s.value for s in samples if s.labels["owner"] == str(rank) != s.labels["rank"])


@pytest.mark.parametrize("family", ["olmoe", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text"])
def test_three_ranks_give_the_bits_of_one(tmp_path, family):
    """Plain attention, windows, latents and recurrent states."""
    model = families.write(tmp_path, family)
    drawn = random_requests(6, longest=40, most_tokens=9)
    requests = [(prompt, options | {"regex": None}) for prompt, options in drawn]
    with Ranks(model, 1, **PLAIN) as one:
        results = alone(one.client, requests)
    with Ranks(model, 3, max_step_tokens=11, block_size=4) as three:
        assert together([three.client], requests * 2, spread=0) == results * 2
        assert all(three.series("prefill_tokens_total"))
        three.wait_idle()


@pytest.mark.parametrize("exchange", ["shm", "grpc"])
def test_a_rank_is_lost_in_the_middle_of_streams_and_comes_back(tiny_model, expected, exchange):
    with Ranks(tiny_model, 3, exchange=exchange, rebalance_seconds=0) as ranks:
        lost = ranks.workers[1].shared.member.holdings.held
        with streaming(ranks, expected, replays=1):
            ranks.kill_worker(1)
        ranks.wait_ready(2)
        assert ranks.worker_total("expert_loads_total") >= lost
        assert ranks.worker_total("experts_held") >= LAYERS * EXPERTS

        with streaming(ranks, expected, replays=0):
            ranks.start_worker(1)
        ranks.wait_ready(3)
        wait_until(lambda: ranks.worker_total("experts_pending") == 0)
        with streaming(ranks, expected, replays=0):
            before = served_by(ranks, 1)
        assert served_by(ranks, 1) > before, "it serves experts again"


def test_survivors_keep_their_prefix_caches(ranks):
    client, prompts = ranks.client, [[token] * 40 for token in range(3)]
    for prompt in prompts:  # Idle ranks take turns.
        client.complete(prompt, max_tokens=1)
    ranks.kill_worker(1)
    ranks.wait_ready(2)
    cached = [client.complete(prompt, max_tokens=1).usage.cached_tokens for prompt in prompts]
    assert sorted(cached) == [0, 32, 32]


def test_a_lost_scheduler_costs_the_group_no_expert(ranks, expected):
    with streaming(ranks, expected, replays=1):
        ranks.kill_scheduler(1)
        before = served_by(ranks, 1)
    assert ranks.series("group_ranks") == [3]
    assert ranks.worker_total("expert_loads_total") == 0
    assert served_by(ranks, 1) - before > 100


def test_a_rank_that_leaves_ends_its_stream_and_hands_its_experts_over(ranks, expected):
    leaver = ranks.workers[2]
    with ThreadPoolExecutor(1) as pool, streaming(ranks, expected, replays=0):
        left = pool.submit(leaver.leave, PATIENCE)
        ranks.wait_for("rank_ready", [1, 1, 0])
    left.result()
    assert leaver.shared.member.may_exit
    assert leaver.shared.member.plan.placement.members == (0, 1)
    ranks.kill_worker(2)
    with streaming(ranks, expected, replays=0):
        ranks.wait_ready(2)
