"""Tenants share a rank's turns and room by weight, and their parties share those turns.

Requests are sent while the worker is frozen, and then run one to a step, so the step of each one's
first token is its place in the order.
"""

import os
from collections import Counter
from contextlib import contextmanager

import grpc
import pytest
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from headway import Client, RequestError
from headway.v1.inference_pb2 import GenerateRequest
from headway.v1.inference_pb2_grpc import InferenceStub
from tests.support.cluster import HTTP, PATIENCE, wait_until
from tests.support.hogs import Hogs, status

TENANTS = """
[tenants]
flood = { keys = ["flood"] }
quiet = { keys = ["quiet"] }
heavy = { keys = ["heavy"], weight = 3 }
capped = { keys = ["capped"], max_requests = 3 }
"""
MAX_QUEUE = 500
MIB = 1 << 20
FULL = "the queue of rank 0 of group 0 is full: "
REFUSED = FULL + "500 requests are waiting (--max-queue)"
DISPLACED = FULL + "this tenant had more than its share (--max-queue)"
HEADER = "x-llm-d-inference-fairness-id"


class Mesh:
    def __init__(self, cluster, model, tenants):
        patient = ("--liveness-seconds", PATIENCE)
        [self.worker] = cluster.workers(model, 1, "--device", "emulated", "--step-ms", 1, *patient)
        limits = ("--max-queue", MAX_QUEUE, "--max-running", 1, "--min-priority=-9")
        scheduler = cluster.scheduler(self.worker, *limits, "--overdue-seconds", PATIENCE, *patient)
        self.front = cluster.router(model, [scheduler], "--tenants", tenants, *patient).wait_ready()
        self.scheduler, self.tenants = scheduler, tenants
        self.channel = grpc.insecure_channel(self.front.address)

    @contextmanager
    def stalled(self):
        self.front.wait_idle()
        with self.worker.frozen():
            running = self.call("flood")
            self.front.wait_for("requests_running", [1])
            yield
        assert outcome(running) == "OK"

    def call(self, tenant, headers=(), **fields):
        request = GenerateRequest(**{"prompt": os.urandom(4).hex(), "max_tokens": 1} | fields)
        metadata = [("x-api-key", tenant), *headers]
        return InferenceStub(self.channel).Generate(request, timeout=PATIENCE, metadata=metadata)

    def send(self, tenant, count, headers=(), **fields):
        """Returns once each has been queued or refused, or has displaced another."""
        before = self._settled()
        calls = [self.call(tenant, headers, **fields) for _ in range(count)]
        wait_until(lambda: self._settled() == before + count, "the calls to arrive", pause=0.01)
        return calls

    def post(self, tenant, **body):
        body = {"prompt": "x", "max_tokens": 1} | body
        return self.front.post("/v1/completions", body, headers={"x-api-key": tenant})

    def _settled(self):
        return self.front.total("requests_total") + self.front.total("rank_requests_waiting")


@pytest.fixture(scope="module")
def mesh(shared_cluster, tiny_model, tmp_path_factory):
    (tenants := tmp_path_factory.mktemp("fairness") / "tenants.toml").write_text(TENANTS)
    mesh = Mesh(shared_cluster, tiny_model, tenants)
    with mesh.channel:
        yield mesh


def outcome(call):
    try:
        list(call)
    except grpc.RpcError:
        assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        return call.details()
    return "OK"


def order(**calls):
    """The name of each call that was served, in the order of their first tokens."""
    steps = []
    for name, named in calls.items():
        for call in named:
            try:
                steps.append((list(call)[-1].timings.first_step, name))
            except grpc.RpcError:
                assert call.details() == DISPLACED
    return [name for _, name in sorted(steps)]


def test_a_quiet_tenant_gets_a_place_and_a_turn_beside_a_flood_at_the_most_urgent_priority(mesh):
    with mesh.stalled():
        flood = mesh.send("flood", MAX_QUEUE, priority=-9)
        refusal = mesh.post("flood")
        quiet = mesh.send("quiet", 1, priority=9)
    assert (refusal.status_code, refusal.json()["error"]["message"]) == (429, REFUSED)
    served = order(flood=flood, quiet=quiet)
    assert len(served) == MAX_QUEUE and served.index("quiet") <= 1


def test_a_full_queue_is_divided_by_weight(mesh):
    with mesh.stalled():
        urgent = mesh.send("flood", 100, priority=-1)
        flood = mesh.send("flood", MAX_QUEUE - 100)
        heavy = mesh.send("heavy", 380)
        assert outcome(mesh.call("flood")) == REFUSED
    assert Counter(map(outcome, urgent)) == {"OK": 100}
    assert Counter(map(outcome, flood)) == {"OK": 25, DISPLACED: 375}
    assert Counter(map(outcome, heavy)) == {"OK": 375, REFUSED: 5}


def test_turns_go_by_weight_and_priority_counts_only_within_a_tenant(mesh):
    with mesh.stalled():
        calls = {
            "lazy": mesh.send("quiet", 20, priority=-1),
            "urgent": mesh.send("quiet", 10, priority=-9),
            "heavy": mesh.send("heavy", 60, priority=9),
        }
    served = order(**calls)
    assert [name for name in served if name != "heavy"] == ["urgent"] * 10 + ["lazy"] * 20
    assert 28 <= served[:40].count("heavy") <= 32


@pytest.mark.parametrize(
    "naming",
    [
        lambda party, number: {"user": party},
        lambda party, number: {"headers": [(HEADER, party)], "user": str(number)},
        lambda party, number: {"headers": [("x-gateway-inference-fairness-id", party)]},
    ],
)
def test_parties_share_their_own_tenants_turns_and_gain_it_none(mesh, naming):
    with mesh.stalled():
        ann = [one for n in range(4) for one in mesh.send("quiet", 4, **naming("ann", n))]
        bob = mesh.send("quiet", 16, **naming("bob", 9))
        other = mesh.send("flood", 32)
    first = Counter(order(ann=ann, bob=bob, other=other)[:32])
    assert 14 <= first["other"] <= 18
    assert abs(first["ann"] - first["bob"]) <= 2


def test_a_call_beyond_max_requests_is_refused_whole_on_every_port(mesh):
    limit = "this tenant may have 3 requests waiting or running (max_requests): it has "
    with mesh.stalled():
        waiting = mesh.send("capped", 2)
        refusal = mesh.post("capped", n=2)
        waiting += mesh.send("capped", 1)
        assert outcome(mesh.call("capped")) == limit + "3, and the call would add 1"
        request, key = vllm.GenerateRequest(text="x"), [("x-api-key", "capped")]
        assert limit in outcome(VllmEngineStub(mesh.channel).Generate(request, metadata=key))
        waiting += mesh.send("quiet", 4)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    assert refusal.json()["error"]["message"] == limit + "2, and the call would add 2"
    assert {*map(outcome, waiting)} == {"OK"}


def test_a_request_gives_its_place_back_however_it_ends(mesh):
    with mesh.stalled():
        for call in mesh.send("capped", 3):
            call.cancel()
        mesh.front.wait_for("requests_waiting", [0])
    assert mesh.post("capped", n=3, max_tokens=10**6).status_code == 400
    assert [mesh.post("capped", n=3).status_code for _ in range(3)] == [200] * 3
    assert "it has 0, and the call would add 4" in mesh.post("capped", n=4).text


def test_a_completion_that_has_ended_no_longer_counts_while_its_call_goes_on(mesh):
    body = {"prompt": [[1] * 4095, [2]], "max_tokens": None, "ignore_eos": True, "stream": True}
    url, key = mesh.front.url + "/v1/completions", {"x-api-key": "capped"}
    with HTTP.stream("POST", url, json=body, headers=key) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if '"finish_reason":"length"' in line)
        assert "it has 1," in mesh.post("capped", n=3).text


def test_a_flood_that_fills_the_routers_memory_gives_way_but_for_its_streams(
    mesh, cluster, tiny_model
):
    flags = ("--tenants", mesh.tenants, "--request-memory-mib", 16)
    front = cluster.router(tiny_model, [mesh.scheduler], *flags).wait_ready()

    def tokenize(tenant):
        body, key = b" " * (2 * MIB) + b'{"prompt": "x"}', {"x-api-key": tenant}
        return HTTP.post(front.url + "/tokenize", content=body, headers=key).status_code

    largest = {"prompt": "x" * 600_000, "truncate_prompt_tokens": 1, "stream": True}
    largest |= {"max_tokens": 500, "ignore_eos": True}
    head = f"POST /tokenize HTTP/1.1\r\nx-api-key: flood\r\ncontent-length: {MIB}\r\n\r\n"
    url, key = front.url + "/v1/completions", {"x-api-key": "flood"}
    with Hogs(front) as hogs, HTTP.stream("POST", url, json=largest, headers=key) as stream:
        with mesh.worker.frozen():
            uploads = [hogs.connect(hogs.http_port) for _ in range(20)]
            for link in uploads:
                link.sendall(head.encode() + b" " * (MIB // 2))
            wait_until(lambda: front.total("request_memory_bytes") > 10.8 * MIB, "the uploads")
            assert (tokenize("flood"), tokenize("quiet")) == (429, 200)
            assert Counter(map(status, uploads)) == {None: 18, 429: 2}
            for tenant, cause in (("flood", "--request-memory-mib"), ("quiet", "too long")):
                client = hogs.enter_context(Client(front.address, api_key=tenant))
                with pytest.raises(RequestError, match=cause):
                    client.complete([1] * 700_000)
        assert stream.read().endswith(b"[DONE]\n\n")


def test_a_new_limit_counts_the_requests_that_are_there_already(mesh):
    with mesh.stalled():
        waiting = mesh.send("quiet", 2)
        mesh.tenants.write_text(TENANTS.replace('["quiet"]', '["quiet"], max_requests = 1'))
        refusal = mesh.post("quiet")
        mesh.tenants.write_text(TENANTS)
        waiting += mesh.send("quiet", 1)
    assert "(max_requests): it has 2," in refusal.text
    assert {*map(outcome, waiting)} == {"OK"}
