"""Whole ranks in this process, with something that befalls a request in the middle of a chunk."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from headway.v1.inference_pb2 import GenerateRequest
from tests.support import tiny
from tests.support.cluster import bits
from tests.support.in_process import PATIENCE, Ranks, wait_until
from tests.support.poisoned import chunk_events

LAYERS, CHUNK = 6, 64
SLICED = {"slice_ms": 0.001, "max_step_tokens": CHUNK, "rebalance_seconds": 0, "speculate": "off"}
PROMPT = [at * 7 % 251 for at in range(150)]
OPTIONS = {"max_tokens": 8, "seed": 7, "logprobs": 1, "ignore_eos": True, "timeout": PATIENCE}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def expected(deep):
    with Ranks(deep, 1, slice_ms=0, max_step_tokens=8192) as one:
        result = bits(one.client.complete(PROMPT, **OPTIONS))
        assert one.worker_total("slices_total") == 0
        return result


class Watch:
    """Counts the events of all the ranks' chunks, and can hold a worker between two slices."""

    def __init__(self, ranks):
        self.events, self._ranks = Counter(), ranks
        self._holder, self._may_go_on = None, threading.Event()
        self._may_go_on.set()
        for rank, worker in ranks.workers.items():
            chunk_events.watch(worker.metrics.engine, lambda e, rank=rank: self._note(rank, e))

    def _note(self, rank, event):
        self.events[event] += 1
        if event == "slice":
            self._holder = rank
            self._may_go_on.wait(PATIENCE)

    @contextmanager
    def mid_chunk(self, start):
        """Gives what `start` gave, and the rank that waits to take a chunk through layer 1."""
        self._holder = None
        self._may_go_on.clear()
        try:
            started = start()
            wait_until(lambda: self._holder is not None, "a second slice")
            yield started, self._holder
        finally:
            self._may_go_on.set()


def sender(pool, ranks, prompt=PROMPT, **options):
    return lambda: pool.submit(ranks.client.complete, prompt, **OPTIONS | options)


def test_a_worker_counts_its_slices_and_a_chunks_slices_weigh_as_one_step(deep):
    with Ranks(deep, 2, **SLICED | {"rebalance_seconds": 3600}) as ranks:
        ranks.client.complete(PROMPT[:CHUNK], max_tokens=1)
        wait_until(lambda: ranks.worker_total("step_seconds_count") == 2 * LAYERS)
        wait_until(lambda: ranks.worker_total("slices_total") == LAYERS)
        assert [one.shared.member._load.steps for one in ranks.workers.values()] == [1, 1]


def test_a_request_is_cancelled(deep, expected):
    with Ranks(deep, 1, **SLICED) as ranks:
        watch = Watch(ranks)
        request = GenerateRequest(prompt_token_ids=PROMPT)
        with watch.mid_chunk(lambda: ranks.client._stub.Generate(request)) as (call, _):
            call.cancel()
            ranks.wait_for("requests_running", [0])
        response = ranks.client.complete(PROMPT, **OPTIONS)
        assert watch.events["left"] == 1
        assert response.usage.cached_tokens == 0, "half-filled blocks must not reach the cache"
        assert bits(response) == expected
        ranks.wait_idle()


@pytest.mark.parametrize("exchange", ["shm", "grpc"])
@pytest.mark.parametrize("lost", ["its own", "a peer"])
def test_a_rank_is_lost(deep, expected, lost, exchange):
    with Ranks(deep, 3, exchange=exchange, **SLICED) as ranks, ThreadPoolExecutor(1) as pool:
        watch = Watch(ranks)
        with watch.mid_chunk(sender(pool, ranks)) as (sent, rank):
            ranks.kill_worker(rank if lost == "its own" else (rank + 1) % 3)
        assert bits(sent.result()) == expected
        assert ranks.total("replays_total") == (lost == "its own")
        assert watch.events["regrouped"] == (lost == "a peer")
        ranks.wait_idle()


def test_a_request_is_preempted(deep, expected):
    """A more urgent stream grows, in a pool that the two have nearly filled."""
    with (
        Ranks(deep, 1, block_size=2, kv_blocks=79, **SLICED) as ranks,
        ThreadPoolExecutor(2) as pool,
    ):
        watch = Watch(ranks)
        with watch.mid_chunk(sender(pool, ranks)) as (sent, _):
            urgent = sender(pool, ranks, [1, 2, 3], max_tokens=30, priority=-1)()
            ranks.wait_for("requests_waiting", [1])
        assert len(urgent.result().token_ids) == 30
        assert bits(sent.result()) == expected
        assert watch.events["left"] == watch.events["returned"] == 1
        ranks.wait_idle()
