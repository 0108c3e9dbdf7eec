"""A forward pass that takes long, or for ever."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from headway.router.requests.quarantine import MAX_STRIKES
from tests.support.cluster import PATIENCE, bits, wait_until
from tests.support.group import Group

POISONED = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "support/poisoned")}
SHORT = {"max_tokens": 8, "seed": 7, "logprobs": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompt", "cause"), [("hang", "ended no layer in 2 s"), ("seize", "Timeout (0:00:04)")]
)
def test_a_worker_whose_pass_hangs_exits_and_its_peer_stays(cluster, tiny_model, prompt, cause):
    stuck, peer = cluster.workers(tiny_model, 2, "--stall-seconds", 2, env=POISONED)
    schedulers = [cluster.scheduler(worker) for worker in (stuck, peer)]
    front = cluster.router(tiny_model, schedulers[:1], "--hold-seconds", 1).wait_ready()
    reply = front.post("/v1/completions", {"prompt": prompt})
    assert reply.status_code == 503
    assert stuck.exit_status() == 1
    assert cause in stuck.output
    assert "admit_with_faults" in stuck.output, "the stack dump shows where it hung"
    assert peer.process.poll() is None


@pytest.mark.slow
def test_drains_during_a_long_prefill_are_no_strikes(cluster, tiny_model, reference, tmp_path):
    gate = tmp_path / "gate"
    env = {"GATE": str(gate)}
    group = Group(cluster, tiny_model, 1, link_flags=("--drain-seconds", 0), env=env)
    front, [scheduler] = group.front, group.schedulers
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(front.client.complete, "slow", timeout=PATIENCE, **SHORT)
        try:
            for drains in range(MAX_STRIKES + 1):
                wait_until(lambda: result.done() or front.total("requests_running") == 1)
                scheduler.process.send_signal(signal.SIGTERM)
                assert scheduler.exit_status() == 0
                wait_until(lambda: result.done() or front.total("replays_total") > drains)  # noqa: B023
                gate.touch()  # The next session begins only after this pass.
                wait_until(lambda: group.total("step_seconds_count") > drains)  # noqa: B023
                gate.unlink()
                scheduler.start()
                front.wait_ready()
        finally:
            gate.touch()
        assert bits(result.result()) == bits(reference.client.complete("slow", **SHORT))
