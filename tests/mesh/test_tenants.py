"""Tenants and end users learn nothing of one another, and keys change with no failed call."""

import os
import re
import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import httpx
import pytest
from cryptography import x509
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from headway import Client, RequestError
from tests.support.certificates import issue
from tests.support.cluster import PATIENCE, wait_until

TENANTS = '[tenants.a]\nkeys = ["key-a", "key-a2"]\n[tenants.b]\nkeys = ["key-b"]\n'
BLOCK = 16


def secret(number):
    return f"Secret {number} is that " + "buses come in bunches, " * 8


def start(cluster, model, folder):
    (tenants := folder / "tenants.toml").write_text(TENANTS)
    flags = ("--tenants", tenants, "--groups", 2, "--ranks", 1, "--routing", "round-robin")
    flags += ("--prefix-fetch", "always", "--kv-cache-dir", folder / "store")
    return cluster.serve(model, *flags).wait_ready(2)


@pytest.fixture(scope="module")
def mesh(shared_cluster, tiny_model, tmp_path_factory):
    return start(shared_cluster, tiny_model, tmp_path_factory.mktemp("tenants"))


def cached(front, key, user, prompt, **options):
    with Client(front.address, api_key=key) as client:
        return client.complete(prompt, max_tokens=1, user=user, **options).usage.cached_tokens


STRANGERS = (("key-b", "ann"), ("key-b", ""), ("key-a", "bob"), ("key-a", ""))


def test_a_prefix_is_hit_from_memory_and_from_a_peer_only_by_its_own_user(mesh):
    for number, stranger in enumerate(STRANGERS):
        assert cached(mesh, "key-a", "ann", secret(number)) == 0
        fetched = mesh.total("prefix_fetched_tokens_total")
        assert cached(mesh, *stranger, secret(number)) == 0  # On the other rank.
        assert mesh.total("prefix_fetched_tokens_total") == fetched

        again = secret(number) + "again"  # The ranks take turns.
        assert cached(mesh, "key-a2", "ann", again) > 10 * BLOCK
        assert cached(mesh, "key-a2", "ann", again) > 10 * BLOCK
        wait_until(lambda before=fetched: mesh.total("prefix_fetched_tokens_total") > before)

        other = secret(number + 10)
        assert [cached(mesh, "key-a", "ann", other) > 0 for _ in range(2)] == [False, True]
        assert cached(mesh, *stranger, other) == 0  # Both ranks have it in memory.


@pytest.mark.slow
def test_a_prefix_is_hit_from_the_disk_only_by_its_own_user(cluster, tiny_model, tmp_path):
    front = start(cluster, tiny_model, tmp_path)
    cached(front, "key-a", "ann", secret(0))
    front.service.process.terminate()
    wait_until(lambda: front.service.process.poll() is not None)
    front = start(cluster, tiny_model, tmp_path)
    assert [cached(front, *stranger, secret(0)) for stranger in STRANGERS] == [0] * 4
    assert cached(front, "key-a", "ann", secret(0)) > 10 * BLOCK


@pytest.mark.parametrize(
    ("path", "naming"),
    [
        ("/v1/chat/completions", lambda user: {"user": user}),
        ("/v1/chat/completions", lambda user: {"safety_identifier": user}),
        ("/v1/responses", lambda user: {"user": user}),
        ("/v1/responses", lambda user: {"safety_identifier": user}),
        ("/v1/messages", lambda user: {"metadata": {"user_id": user}}),
    ],
)
def test_each_api_names_an_end_user(mesh, path, naming):
    def hits(key, user):
        messages = [{"role": "user", "content": secret(0)}]
        body = {"input": messages, "max_output_tokens": 1}
        body = body if path == "/v1/responses" else {"messages": messages, "max_tokens": 1}
        text = mesh.post(path, body | naming(user) | salt, headers={"x-api-key": key}).text
        return int(re.search(r'"(?:cached_tokens|cache_read_input_tokens)":(\d+)', text)[1]) > 0

    salt = {"cache_salt": f"{path} {naming('')}"}  # Apart from the other cases.
    callers = [("key-a", "ann"), ("key-a", "bob"), ("key-b", "ann"), ("key-a", "ann")]
    assert [hits(*caller) for caller in callers] == [False, False, False, True]


def test_the_parties_that_a_gateway_names_share_no_prefix(mesh):
    def hits(party):
        headers = {"x-api-key": "key-a", "X-LLM-D-Inference-Fairness-Id": party}
        reply = mesh.post(
            "/v1/completions", {"prompt": secret(99), "max_tokens": 1}, headers=headers
        )
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [hits(party) for party in ("red", "blue", "", "red")] == [False, False, False, True]


def test_each_tenant_has_its_own_usage(mesh):
    def counts():
        lines = mesh.get("/metrics")[1].splitlines()
        pairs = [line.rsplit(" ", 1) for line in lines if line.startswith("headway_")]
        counted = "(tenant_.*(_total|_count){|unauth)"
        return {name: float(value) for name, value in pairs if re.search(counted, name)}

    before = counts()
    body = {"prompt": "abc", "max_tokens": 5, "n": 2, "ignore_eos": True}
    for key, changes in (("key-b", {}), ("key-b", {"n": 0}), ("wrong", {})):
        mesh.post("/v1/completions", body | changes, headers={"x-api-key": key})
    with pytest.raises(RequestError, match="UNAUTHENTICATED"):
        cached(mesh, "wrong", "", "abc")
    gains = {name: value - before.get(name, 0) for name, value in counts().items()}
    assert {name: gain for name, gain in gains.items() if gain} == {
        'headway_requests_total{outcome="unauthenticated"}': 2,
        'headway_tenant_requests_total{outcome="length",tenant="b"}': 2,
        'headway_tenant_requests_total{outcome="invalid_argument",tenant="b"}': 1,
        'headway_tenant_time_to_first_token_seconds_count{tenant="b"}': 2,
        'headway_tenant_tokens_total{kind="prompt",tenant="b"}': 3,
        'headway_tenant_tokens_total{kind="completion",tenant="b"}': 10,
    }


def test_a_tenant_cannot_abort_anothers_request(mesh):
    def finish_reason(aborting_key):
        sampling = {"max_tokens": 400, "ignore_eos": True}
        request = vllm.GenerateRequest(
            request_id="mine", text="x", stream=True, sampling_params=sampling
        )
        stream = engine.Generate(request, metadata=[("authorization", "Bearer key-a")])
        next(stream)
        abort = vllm.AbortRequest(request_ids=["mine"])
        engine.Abort(abort, metadata=[("authorization", f"Bearer {aborting_key}")])
        return list(stream)[-1].complete.finish_reason

    with grpc.insecure_channel(mesh.address) as channel:
        engine = VllmEngineStub(channel)
        assert (finish_reason("key-b"), finish_reason("key-a2")) == ("length", "abort")


def replace(path, data):
    Path(f"{path}.new").write_bytes(data)
    os.rename(f"{path}.new", path)  # noqa: PTH104


def test_a_key_and_a_certificate_are_replaced_under_load(cluster, tiny_model, tmp_path):
    old, new = issue(tmp_path / "old", "127.0.0.1"), issue(tmp_path / "new", "127.0.0.1")
    (both := tmp_path / "both.pem").write_text(Path(old.ca).read_text() + Path(new.ca).read_text())
    (keys := tmp_path / "keys").write_text("first\n")
    front = cluster.serve(tiny_model, "--api-key-file", keys, *old.public)
    wait_until(lambda: "Headway is ready" in front.service.output or front.service.process.poll())
    url = front.url.replace("http", "https")

    def over_http(key, ca):
        trust, body = ssl.create_default_context(cafile=ca), {"prompt": "x", "max_tokens": 8}
        with httpx.Client(verify=trust, trust_env=False, timeout=PATIENCE) as http:
            response = http.post(url + "/v1/completions", json=body, headers={"x-api-key": key})
            response.raise_for_status()
            return http.get(url + "/metrics?name[]=headway_certificate_expiry_time_seconds").text

    def over_grpc(key, ca):
        with Client(front.address, api_key=key, ca_file=str(ca)) as client:
            client.complete("x", max_tokens=8)

    load = SimpleNamespace(key="first", calls={over_http: 0, over_grpc: 0}, end=threading.Event())

    def keep_calling(call):
        while not load.end.is_set():
            call(load.key, both)  # Each on a new connection.
            load.calls[call] += 1

    def let_calls_pass():
        goals = {call: count + 3 for call, count in load.calls.items()}
        wait_until(lambda: [*filter(lambda one: one.done(), loads)] or reached(goals))

    def reached(goals):
        return all(load.calls[call] >= goal for call, goal in goals.items())

    client = Client(front.address, api_key="first", ca_file=old.ca)
    with client, ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(keep_calling, call) for call in load.calls]
        try:
            stream = client.generate("x", max_tokens=3000, ignore_eos=True)
            tokens = len(next(stream).token_ids)
            for change in (
                lambda: replace(keys, b"first\nsecond\n"),
                lambda: setattr(load, "key", "second"),
                lambda: replace(keys, b"second\n"),
                lambda: replace(keys, b""),
                lambda: replace(old.cert, Path(new.cert).read_bytes()),  # It fits no key yet.
                lambda: front.service.process.send_signal(signal.SIGHUP),
                lambda: replace(old.key, Path(new.key).read_bytes()),
            ):
                change()
                let_calls_pass()
        finally:
            load.end.set()
        assert [one.result() for one in loads] == [None, None]
        assert tokens + sum(len(response.token_ids) for response in stream) == 3000

    over_grpc("second", new.ca)
    expiry = x509.load_pem_x509_certificate(Path(new.cert).read_bytes()).not_valid_after_utc
    [shown] = re.findall(r'{certificate="public"} (\S+)', over_http("second", new.ca))
    assert float(shown) == expiry.timestamp()
    for call, key, ca, refusal in (
        (over_http, "first", new.ca, "401"),
        (over_grpc, "first", new.ca, "UNAUTHENTICATED"),
        (over_http, "second", old.ca, "CERTIFICATE_VERIFY_FAILED"),
        (over_grpc, "second", old.ca, "UNAVAILABLE"),
    ):
        with pytest.raises((httpx.HTTPError, RequestError), match=refusal):
            call(key, ca)
    # Each bad file was logged when it was first seen, and again for the signal.
    for cause in ("must hold one word", "not a PEM certificate and its key"):
        assert front.service.output.count(cause) == 2
    assert "starting it again" not in front.service.output
