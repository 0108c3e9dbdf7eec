"""No client takes the router from the others, and each refusal or fault has its cause."""

import asyncio
import codecs
import json
import socket
import sys
import threading

import grpc
import pytest
from prometheus_client import CollectorRegistry
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto import vllm_engine_pb2_grpc

from headway import RequestError
from headway.common.errors import HeadwayError
from headway.common.network.rpc import READ_MESSAGE_BYTES
from headway.common.service.probes import MAX_CONNECTIONS, Probes
from headway.router.settings import Presenting
from headway.v1.inference_pb2 import GenerateRequest
from tests.support import faulty_router
from tests.support.cluster import HTTP, PATIENCE, bits, wait_until
from tests.support.hogs import GENERATE, Hogs, at_once, status, with_file_limit

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
PLAIN = {"max_tokens": 12, "seed": 5, "temperature": 2, "ignore_eos": True, "logprobs": 1}
LETTERS = {"logit_bias": {97: 100, 98: 100}}  # Never the faulty tokens.
SCORED = {"prompt": "x" * 1000, "max_tokens": 1, "echo": True, "logprobs": 20}
MIB = 1 << 20


@pytest.fixture(scope="module")
def mesh(shared_cluster, tiny_model, reference):
    """A router with few files and faults on purpose, and otherwise the defaults."""
    flags = ("--log-requests", "--log-format", "json", "--served-model-name", "a,")
    program = (sys.executable, faulty_router.__file__)
    return shared_cluster.router(
        tiny_model, reference.schedulers, *flags, prefix=with_file_limit(1024), program=program
    ).wait_ready()


@pytest.fixture(scope="module")
def tight(shared_cluster, tiny_model, reference):
    flags = ("--request-memory-mib", 16, "--unread-seconds", 2, "--log-requests")
    return shared_cluster.router(tiny_model, reference.schedulers, *flags).wait_ready()


def assert_serves(front, reference):
    expected = reference.client.complete("hello", **PLAIN | LETTERS)
    assert bits(front.client.complete("hello", **PLAIN | LETTERS)) == bits(expected)
    body = PLAIN | LETTERS | {"prompt": "hello", "logprobs": None}
    assert front.post(TEXT, body).json()["choices"][0]["text"] == expected.text


def test_uploads_past_the_budget_get_429_and_small_requests_are_served(tight, reference):
    with Hogs(tight) as hogs:
        uploads = [hogs.upload() for _ in range(12)]
        wait_until(lambda: list(map(status, uploads)).count(429) >= 9, "the refusals")
        assert 4 * MIB < tight.total("request_memory_bytes") <= 12 * MIB
        assert_serves(tight, reference)
    tight.wait_for("request_memory_bytes", [0])
    assert tight.total("request_memory_limit_bytes") == 16 * MIB


def test_grpc_uploads_that_stall_are_charged_and_then_refused(tight, reference):
    done = threading.Event()

    def never():
        done.wait()
        yield from ()

    with Hogs(tight) as hogs:
        hogs.callback(done.set)
        generate = hogs.channel().stream_stream(GENERATE)
        calls = [generate(never(), timeout=PATIENCE) for _ in range(40)]
        wait_until(lambda: tight.service.output.count("for requests are in use") >= 39)
        assert_serves(tight, reference)
        wait_until(lambda: tight.total("request_memory_bytes") == READ_MESSAGE_BYTES)
        done.set()
        codes = [call.code().name for call in calls]
    assert set(codes) == {"RESOURCE_EXHAUSTED", "INVALID_ARGUMENT"}
    tight.wait_for("request_memory_bytes", [0])


def test_the_stalled_calls_of_one_connection_do_not_hold_up_another(tight):
    """They are refused as they get their turns to be read, so the log counts those turns."""

    own_connection = [("grpc.use_local_subchannel_pool", 1)]

    async def run():
        async with grpc.aio.insecure_channel(tight.address, own_connection) as channel:
            before = refusals()
            stalled = [channel.stream_stream(GENERATE)() for _ in range(1500)]
            await asyncio.to_thread(wait_until, lambda: refusals() > before + 64)
            await asyncio.to_thread(tight.client.complete, "hello", max_tokens=1)
            return sum(call.done() for call in stalled)

    def refusals():
        return tight.service.output.count("for requests are in use")

    assert asyncio.run(run()) < 750
    tight.wait_for("request_memory_bytes", [0])


def test_a_reply_that_outgrows_its_half_of_the_budget_gets_413(tight):
    body = {"prompt": "x", "n": 128, "max_tokens": 4000, "logprobs": 20, "ignore_eos": True}
    response = tight.post(TEXT, body)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")
    assert "--request-memory-mib" in response.text
    tight.wait_for("request_memory_bytes", [0])
    # What may stop early is not held to its worst case.
    body |= {"ignore_eos": False, "logit_bias": {"256": 100}}
    assert tight.post(TEXT, body).json()["usage"]["completion_tokens"] == 128


def test_a_reply_larger_than_the_budget_is_sent_as_it_is_rendered(tight):
    [alone] = tight.post(TEXT, SCORED | {"temperature": 0}).json()["choices"]
    response = tight.post(TEXT, SCORED | {"temperature": 0, "n": 30})
    assert len(response.content) > 16 * MIB
    assert response.json()["choices"] == [alone | {"index": index} for index in range(30)]
    assert len(alone["logprobs"]["top_logprobs"]) == len(alone["logprobs"]["text_offset"]) == 1001


def test_unread_streams_are_ended_and_give_their_memory_back(tight, reference):
    with Hogs(tight) as hogs:
        link = hogs.unread(TEXT, SCORED | {"n": 12, "stream": True})
        call = hogs.unread_grpc(prompt="x" * 2000, prompt_logprobs=20, ignore_eos=True)
        wait_until(lambda: tight.service.output.count("read nothing for 2 s") == 2, "two stalls")
        tight.wait_for("request_memory_bytes", [0])
        reference.wait_idle()
        assert status(link) == 200
        with pytest.raises(grpc.RpcError, match="--unread-seconds"):
            list(call)


def test_idle_connections_give_way(mesh, reference):
    with Hogs(mesh) as hogs:
        upload = hogs.post(TEXT, b'{"prompt": "x", "max_tokens": 1, "logit_bias": {"97": 100}', 1)
        idle = hogs.idle(hogs.http_port, 1100)
        assert mesh.get("/health")[0] == 200
        assert_serves(mesh, reference)
        # Only the oldest have gone. The wait for a head would have ended most of them.
        assert (status(idle[0]), status(idle[-600]), status(idle[-1])) == (0, None, None)
        upload.sendall(b"}")
        assert wait_until(lambda: status(upload)) == 200


def test_idle_connections_to_the_grpc_port_leave_files_for_http(mesh):
    with Hogs(mesh) as hogs:
        hogs.idle(hogs.grpc_port, 1100)
        assert mesh.get("/health")[0] == 200
        assert mesh.service.process.num_fds() < 512


def test_with_every_connection_busy_probes_answer_and_calls_get_429(mesh):
    with Hogs(mesh) as hogs:
        uploads = [hogs.post(TEXT, b"", missing=1) for _ in range(660)]
        wait_until(lambda: list(map(status, uploads)).count(429) >= 20, "the refusals")
        assert mesh.get("/health")[0] == 200
        assert "file limit" in mesh.post(TEXT, {"prompt": "x"}).text
    wait_until(lambda: mesh.get("/v1/models")[0] == 200)


def test_idle_connections_to_a_probe_port_give_way():
    probes = Probes("127.0.0.1", 0, CollectorRegistry())
    address = ("127.0.0.1", probes.port)
    idle = [socket.create_connection(address, PATIENCE) for _ in range(2 * MAX_CONNECTIONS)]
    assert HTTP.get(f"http://127.0.0.1:{probes.port}/health").text == "ok\n"
    for link in idle:
        link.close()


def test_thousands_of_grpc_calls_at_once_are_all_answered(mesh):
    requests = [GenerateRequest(prompt="x", max_tokens=0)] * 3500
    assert at_once(mesh, requests) == {
        "INVALID_ARGUMENT: max_tokens is 0; it must be at least 1, or unset": 3500
    }


def test_600_constrained_requests_at_once_are_served(mesh):
    requests = [GenerateRequest(prompt="x", max_tokens=1, json_object=True)] * 600
    assert at_once(mesh, requests) == {"OK": 600}


def test_a_body_may_begin_with_a_byte_order_mark(reference):
    data = json.dumps(PLAIN | {"prompt": "x"}).encode()
    plain, marked = (reference.post(TEXT, None, content=d) for d in (data, codecs.BOM_UTF8 + data))
    assert marked.json()["choices"] == plain.json()["choices"]


def test_served_names_are_cleaned_or_refused(mesh):
    assert [card["id"] for card in json.loads(mesh.get("/v1/models")[1])["data"]] == ["a"]
    assert Presenting(" b,,c ,b").names("model") == ["b", "c"]
    for names in (",", " ", "a\nb"):
        with pytest.raises(HeadwayError, match="--served-model-name"):
            Presenting(names).names("model")


@pytest.mark.parametrize(
    ("target", "headers", "code"),
    [
        (b"", b"x: " + b"y" * (63 << 10) + b"\r\n", 200),
        (b"", b"x: " + b"y" * (120 << 10) + b"\r\n", 400),
        (b"", (b"x: " + b"y" * 1000 + b"\r\n") * 70, 400),
        (b"?" + b"y" * 40_000, b"x: " + b"y" * 40_000 + b"\r\n", 400),
        (b"", b"x:\r\n" * 1000, 400),
    ],
    ids=["63 KiB", "120 KiB", "many long", "with the target", "many short"],
)
def test_the_limit_on_headers_holds_however_they_arrive(reference, target, headers, code):
    with Hogs(reference) as hogs:
        link = hogs.connect(hogs.http_port)
        link.sendall(b"GET /health" + target + b" HTTP/1.1\r\n" + headers + b"\r\n")
        assert wait_until(lambda: status(link)) == code


def logged(front, send):
    """The causes in the lines that it adds."""
    before = len(front.service.output.splitlines())
    send()
    lines = map(json.loads, front.service.output.splitlines()[before:])
    return [line["cause"] for line in lines if "cause" in line]


def test_each_refusal_is_logged_once_with_its_cause_and_no_text(mesh):
    def over_http(body, path=TEXT):
        return lambda: mesh.post(path, {"prompt": "private"} | body)

    def over_grpc(**fields):
        return lambda: at_once(mesh, [GenerateRequest(prompt="private", **fields)])

    with Hogs(mesh) as hogs:
        engine = vllm_engine_pb2_grpc.VllmEngineStub(hogs.channel())
        request = vllm.GenerateRequest(text="private", sampling_params={"structural_tag": "{}"})
        garbled = hogs.channel().unary_stream(GENERATE)
        for send, cause in (
            (over_http({"temperature": -1}), "temperature is -1"),
            (over_http({"max_tokens": "private"}), "max_tokens: Input should be"),
            (over_http({"model": "gpt"}), "'gpt' is not served"),
            (over_http({}, "/v1/nothing"), "Not Found"),
            (over_http({"user": "x" * 5 * MIB}), "the body is larger"),
            (lambda: mesh.post(TEXT, None, content=b"private"), "the body is not JSON"),
            (lambda: mesh.post(TEXT, {}, headers={"x": "y" * 70_000}), "headers are larger"),
            (over_grpc(max_tokens=9000), "the context limit"),
            (over_grpc(regex="(private"), "constraint"),
            (lambda: engine.Generate(request).code(), "structural_tag is not supported"),
            (lambda: garbled(b"\xffprivate").code(), "not a message"),
        ):
            [line] = logged(mesh, send)
            assert cause in line
    assert "private" not in mesh.service.output


@pytest.mark.parametrize(
    ("token", "kind"),
    [
        (faulty_router.UNDECODABLE, "KeyError"),
        (faulty_router.PANICKING, "Panic"),
        (faulty_router.UNSPELLABLE, "IndexError"),
    ],
)
def test_a_fault_in_one_requests_output_fails_it_alone_with_the_cause(mesh, reference, token, kind):
    long = PLAIN | LETTERS | {"max_tokens": 200}
    beside = mesh.client.generate("hello", **long)
    tokens = list(next(beside).token_ids)
    body = {"prompt": "x", "logprobs": 0, "n": 2, "temperature": 0, "logit_bias": {token: 100}}
    for stream in (False, True):
        response = mesh.post(TEXT, body | {"stream": stream})
        assert response.status_code == 500 and kind in response.json()["error"]["message"]

    # One response has at most 256 tokens, so the status has gone out before this one.
    body = {"prompt": "x", "logprobs": 0, "max_tokens": 300, "stream": True}
    body["structured_outputs"] = {"regex": f"a{{257}}\\x{token:02x}b"}
    events = mesh.post(TEXT, body).text.split("\n\n")
    error = json.loads("".join(events[-2:]).removeprefix("data: "))["error"]
    assert kind in error["message"] and error["type"] == "server_error"
    if token != faulty_router.UNSPELLABLE:
        with pytest.raises(RequestError, match=f"INTERNAL.*{kind}"):
            mesh.client.complete("x", logit_bias={token: 100})

    tokens += [token for response in beside for token in response.token_ids]
    assert tokens == reference.client.complete("hello", **long).token_ids
