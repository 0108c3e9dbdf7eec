"""Who is blamed when a link is cut or a scheduler dies, and what a full queue refuses."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from headway.router.requests.quarantine import MAX_STRIKES
from headway.v1.inference_pb2 import GenerateRequest
from tests.support.cluster import wait_until
from tests.support.hogs import at_once
from tests.support.relay import Relay

POISONED = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "support/poisoned")}


@pytest.fixture(scope="module")
def worker(shared_cluster, tiny_model):
    brake = shared_cluster.folder / "brake"
    env = POISONED | {"BRAKE": str(brake)}
    [service] = shared_cluster.workers(tiny_model, 1, "--kv-blocks", 2048, env=env)

    @contextmanager
    def slowed():
        brake.touch()
        try:
            yield
        finally:
            brake.unlink()

    return SimpleNamespace(service=service, address=service.flag("--peers"), slowed=slowed)


def wait_for(front, running, waiting):
    gauges = ("rank_ready", "rank_requests_running", "requests_waiting")
    wanted = [1, running, waiting]
    wait_until(lambda: [*map(front.total, gauges)] == wanted, f"{running=}, {waiting=}", 30)


@pytest.mark.parametrize(
    "lost",
    [
        "router's link",
        *(pytest.param(one, marks=pytest.mark.slow) for one in ("worker's link", "scheduler")),
    ],
)
def test_a_loss_that_the_worker_outlives_earns_no_ban(cluster, tiny_model, worker, lost):
    """One request is in every step, and the other only waits."""
    with ThreadPoolExecutor(2) as pool, ExitStack() as relays:
        below = relays.enter_context(Relay(worker.address))
        flags = ("--max-running", 1, "--max-step-tokens", 4)
        scheduler = cluster.scheduler_for(0, below.address, *flags)
        above = relays.enter_context(Relay(f":{scheduler.flag('--grpc-port')}"))
        front = cluster.router(tiny_model, [int(above.address.rpartition(":")[2])]).wait_ready()

        def restart():
            scheduler.kill()
            scheduler.start()

        faults = {"router's link": above.cut, "worker's link": below.cut, "scheduler": restart}
        with worker.slowed():
            calls = [pool.submit(front.client.complete, [id] * 1000, max_tokens=1) for id in (1, 2)]
            for losses in range(MAX_STRIKES):
                wait_until(lambda: front.total("replays_total") == 2 * losses)  # noqa: B023
                wait_for(front, running=1, waiting=1)
                faults[lost]()
        assert [len(call.result().token_ids) for call in calls] == [1, 1]


def test_a_queue_that_outlives_two_schedulers_still_runs_in_batches(cluster, tiny_model, worker):
    scheduler = cluster.scheduler(worker.service, "--max-step-tokens", 1)
    front = cluster.router(tiny_model, [scheduler]).wait_ready()
    requests = [GenerateRequest(prompt=f"{index:<60}", max_tokens=1) for index in range(300)]
    with ThreadPoolExecutor(1) as pool, worker.slowed():
        sent = pool.submit(at_once, front, requests)
        for budget in ("1", "4096"):
            wait_until(lambda: front.total("rank_requests_waiting") >= 290, "the queue", 30)
            scheduler.kill()
            front.wait_for("rank_ready", [0])
            assert front.total("requests_waiting") == 300 - front.total("requests_total")
            scheduler.arguments[-1] = budget
            scheduler.start()
        assert sent.result() == {"OK": 300}
    assert front.total("steps_total") < 30


def outcome(reply):
    """The status, and for a stream the choices that it finished."""
    if reply.status_code != 200:
        return reply.status_code, 0
    events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
    choices = [choice for event in events for choice in event.get("choices", ())]
    return 200, sum(bool(choice["finish_reason"]) for choice in choices)


def test_calls_through_two_routers_are_served_whole_or_refused(cluster, tiny_model, worker):
    scheduler = cluster.scheduler(worker.service, "--max-queue", 40)
    fronts = [cluster.router(tiny_model, [scheduler]) for _ in range(2)]
    for front in fronts:
        front.wait_ready()
    shapes = [{"prompt": "x" * 80, "n": 16}, {"prompt": ["y" * 80, "z"], "n": 8}]

    def call(index):
        body = shapes[index // 2 % 2] | {"max_tokens": 1, "stream": True, "cache_salt": str(index)}
        return outcome(fronts[index % 2].post("/v1/completions", body))

    def waiting():
        return max(front.total("requests_waiting") for front in fronts)

    with ThreadPoolExecutor(12) as pool:
        with worker.service.frozen():
            calls = [pool.submit(call, index) for index in range(12)]
            wait_until(lambda: sum(one.done() for one in calls) >= 8, "the refusals", 8)
            wait_until(lambda: waiting() + fronts[0].total("requests_running") >= 32, "two calls")
            assert waiting() <= 2 * 40
        assert {one.result() for one in calls} == {(200, 16), (429, 0)}

    never = fronts[0].post("/v1/completions", {"prompt": "x", "n": 41})
    assert never.status_code == 400
    assert "only 40 places in all (--max-queue)" in never.json()["error"]["message"]
    for front in fronts:
        front.wait_idle()
