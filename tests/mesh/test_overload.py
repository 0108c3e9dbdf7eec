"""More than a mesh can take, all at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from headway.common.responses import join_responses
from headway.v1.inference_pb2 import GenerateRequest
from tests.support.cluster import PATIENCE, bits, wait_until
from tests.support.hogs import Hogs, at_once, status, with_file_limit

TEXT = "/v1/completions"
ORDINARY = {"max_tokens": 600, "seed": 5, "ignore_eos": True, "logprobs": 1}
ONE_TOKEN = GenerateRequest(prompt="x", max_tokens=1)


def peak_bytes(service):
    lines = Path(f"/proc/{service.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))


def test_the_queues_limit_holds_while_the_scheduler_reads_nothing(cluster, tiny_model):
    [worker] = cluster.workers(tiny_model, 1)
    scheduler = cluster.scheduler(worker, "--max-queue", 1024, "--liveness-seconds", PATIENCE)
    front = cluster.router(tiny_model, [scheduler], "--liveness-seconds", PATIENCE).wait_ready()
    with ThreadPoolExecutor(1) as pool, scheduler.frozen():
        sent = pool.submit(at_once, front, [ONE_TOKEN] * 3840)
        wait_until(lambda: front.total("requests_total") == 3840 - 1024, "the refusals", 30)
    full = "the queue of rank 0 of group 0 is full: 1024 requests are waiting (--max-queue)"
    assert sent.result() == {"OK": 1024, f"RESOURCE_EXHAUSTED: {full}": 3840 - 1024}


def test_a_short_request_is_served_while_a_crowd_of_choices_waits_for_blocks(cluster, tiny_model):
    [worker] = cluster.workers(tiny_model, 1)
    front = cluster.router(tiny_model, [cluster.scheduler(worker)]).wait_ready()
    with Hogs(front) as hogs:
        hogs.unread(TEXT, {"prompt": "x", "n": 128, "max_tokens": 4000, "ignore_eos": True})
        wait_until(lambda: front.total("preemptions_total") >= 64, "the pool to fill")
        assert at_once(front, [ONE_TOKEN] * 8) == {"OK": 8}
        assert front.total("steps_total") < 4000, "they waited for a choice to end"
    front.wait_idle()


@pytest.mark.slow
def test_under_every_load_the_router_stays_small_and_a_stream_keeps_its_bits(
    cluster, tiny_model, reference
):
    [worker] = cluster.workers(tiny_model, 1, "--kv-blocks", 8192)
    scheduler = cluster.scheduler(worker)
    front = cluster.router(tiny_model, [scheduler], prefix=with_file_limit(1024)).wait_ready()
    stop = threading.Event()

    def stay_urgent():
        while not stop.is_set():
            at_once(front, [GenerateRequest(prompt="x", max_tokens=8, priority=-1)] * 16)

    stream = front.client.generate("hello", timeout=2 * PATIENCE, **ORDINARY)
    with ThreadPoolExecutor(4) as pool, Hogs(front) as hogs:
        hogs.callback(stop.set)
        ordinary = pool.submit(join_responses, stream)
        pool.submit(stay_urgent)
        huge = {"prompt": "x", "n": 128, "max_tokens": 4000, "logprobs": 20}
        hogs.unread(TEXT, huge | {"logit_bias": {"256": -100}})
        scored = {"prompt": "x" * 2000, "max_tokens": 1, "echo": True, "logprobs": 20}
        for _ in range(8):
            hogs.unread(TEXT, scored | {"n": 8, "stream": True})
        hogs.unread_grpc(prompt="x" * 4000, max_tokens=90, prompt_logprobs=20)
        burst = pool.submit(at_once, front, [ONE_TOKEN] * 3840)
        uploads = [hogs.upload() for _ in range(500)]
        hogs.idle(hogs.http_port, 1100)

        assert front.get("/health")[0] == 200
        assert bits(ordinary.result()) == bits(reference.client.complete("hello", **ORDINARY))
        assert {outcome.partition(":")[0] for outcome in burst.result()} <= {
            "OK",
            "RESOURCE_EXHAUSTED",
        }
        # 384 MiB of them, once the router has read what was sent, and long before they time out.
        wait_until(lambda: list(map(status, uploads)).count(None) <= 96, "the refusals", 15)
        print(f"the router's peak: {peak_bytes(front.service) >> 20} MiB")
        assert peak_bytes(front.service) < 1 << 30
    front.wait_for("request_memory_bytes", [0])
    front.wait_idle()
