"""The default model on a group of three, each service started by hand with default flags."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from headway.common.model.model_files import DEFAULT_MODEL
from headway.common.responses import join_responses
from tests.support.cluster import bits, wait_until

pytestmark = [pytest.mark.model, pytest.mark.timeout(900)]

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Buses arrive in bunches because"]
OPTIONS = {"max_tokens": 48, "seed": 3, "logprobs": 2, "ignore_eos": True, "presence_penalty": 0.5}


def test_a_group_goes_down_to_its_last_rank_and_back_up(cluster):
    peers = [cluster.address() for _ in range(3)]
    workers = [
        cluster.start("worker", "--rank", rank, "--peers", ",".join(peers)) for rank in range(3)
    ]
    front = cluster.router(DEFAULT_MODEL, [cluster.scheduler(worker) for worker in workers])
    client = front.wait_ready(3).client
    expected = [bits(client.complete(prompt, **OPTIONS)) for prompt in PROMPTS]

    def stream_through(fault, ranks):
        """With one stream on each of these many ranks. Returns how many were replayed."""
        front.wait_ready(ranks).wait_idle()
        before = front.total("replays_total")
        streams = [client.generate(p, cache_salt=str(before), **OPTIONS) for p in PROMPTS[:ranks]]
        with ThreadPoolExecutor(ranks) as pool:
            firsts = list(pool.map(next, streams))
            wait_until(lambda: front.series("rank_requests_running").count(1) == ranks, patience=5)
            fault()
        for first, rest, reference in zip(firsts, streams, expected, strict=False):
            assert bits(join_responses([first, *rest])) == reference
        return front.total("replays_total") - before

    assert stream_through(workers[1].kill, 3) == 1
    assert front.series("group_ranks") == [2]
    assert stream_through(workers[0].kill, 2) == 1
    assert front.series("group_ranks") == [1]
    for ranks, worker in enumerate(workers[:2], 1):
        worker.start()
        while front.series("group_ranks") == [ranks]:
            assert bits(client.complete(PROMPTS[0], **OPTIONS)) == expected[0]
    assert stream_through(lambda: None, 3) == 0
    assert front.total("replays_total") == 2
