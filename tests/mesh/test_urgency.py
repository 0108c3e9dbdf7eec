"""Who goes first after a loss, and who gives way when blocks run out. Devices are emulated."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import pytest

from headway.v1.inference_pb2 import GenerateRequest
from tests.support.cluster import wait_until
from tests.support.hogs import at_once

EMULATED = ("--device", "emulated", "--token-us", 1)
NO_DRAFTS = ("--speculate", "off")


@pytest.mark.slow
def test_a_replayed_stream_goes_before_a_thousand_requests_that_have_not_begun(cluster, tiny_model):
    flags = (*EMULATED, "--step-ms", 20)
    workers = [cluster.workers(tiny_model, 1, "--group", name, *flags)[0] for name in "ab"]
    schedulers = [
        cluster.scheduler(one, "--group", one.flag("--group"), "--max-running", 4, *NO_DRAFTS)
        for one in workers
    ]
    front = cluster.router(tiny_model, schedulers).wait_ready(2)
    short = [GenerateRequest(prompt=f"{index:<8}", max_tokens=3) for index in range(1000)]
    stream = front.client.generate([1] * 200, max_tokens=3000, ignore_eos=True, timeout=120)
    with ThreadPoolExecutor(1) as pool:
        with closing(stream):
            drawn = len(next(stream).token_ids)
            lost = front.series("rank_requests_running").index(1)
            flood = pool.submit(at_once, front, short)
            wait_until(lambda: front.total("requests_waiting") + finished(front) >= 990, "a flood")
            workers[lost].kill()
            wait_until(lambda: front.total("replays_total"), "a replay")
            before, steps = finished(front), front.series("steps_total")[lost]
            while drawn < steps + 10:  # Its old rank has drawn one token in each step.
                drawn += len(next(stream).token_ids)
            assert before < 600 and finished(front) - before < 100
        assert flood.result() == {"OK": 1000}


def finished(front):
    return front.total("requests_total")


@pytest.mark.slow
def test_the_least_urgent_is_preempted_however_much_was_computed_in_between(cluster, tiny_model):
    """The pool has room for 4,096 tokens. The one that is preempted has to outwait the other."""
    flags = (*EMULATED, "--step-ms", 2, "--kv-blocks", 256, "--no-prefix-cache", *NO_DRAFTS)
    front = cluster.serve(tiny_model, "--ranks", 1, *flags).wait_ready()

    def complete(length, max_tokens, **options):
        return front.client.complete(
            [1] * length, max_tokens=max_tokens, ignore_eos=True, timeout=120, **options
        )

    with ThreadPoolExecutor(2) as pool:
        older = pool.submit(complete, 8, 3500)
        front.wait_for("requests_running", [1])
        for _ in range(66):
            complete(1000, 1)
        assert not front.total("preemptions_total")
        urgent = pool.submit(complete, 1500, 2000, priority=-1)
        assert [*as_completed([older, urgent])] == [urgent, older]
    assert front.total("preemptions_total") == 1


@pytest.mark.slow
def test_an_idle_rank_does_not_wait_for_a_prefix_behind_a_peers_urgent_prompt(cluster, tiny_model):
    """The prefix takes 3 s to compute, and the urgent prompt 30 s."""
    flags = ("--device", "emulated", "--step-ms", 5, "--token-us", 5000)
    workers = [cluster.workers(tiny_model, 1, "--group", name, *flags)[0] for name in "ab"]
    schedulers = [
        cluster.scheduler(one, "--group", one.flag("--group"), "--max-step-tokens", 32)
        for one in workers
    ]
    front = cluster.router(tiny_model, schedulers, "--routing", "round-robin").wait_ready(2)
    with ThreadPoolExecutor(3) as pool:

        def send(prompt, **options):
            return pool.submit(front.client.complete, prompt, max_tokens=1, timeout=120, **options)

        send([1] * 600 + [2])
        front.wait_for("requests_running", [1])
        follower = send([1] * 600 + [3])
        front.wait_for("requests_waiting", [1])
        urgent = send([4] * 6000, priority=-1)
        assert follower.result().usage.cached_tokens < 592 and not urgent.done()
        front.service.kill()
