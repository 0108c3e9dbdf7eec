"""What a router with no flags lets in, and how its refusals can be told apart."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import grpc
import pytest

from headway.v1.inference_pb2 import GenerateRequest
from headway.v1.inference_pb2_grpc import InferenceStub
from tests.support.cluster import HTTP, PATIENCE, wait_until
from tests.support.hogs import Hogs, status

HELLO = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
}
TEXT = "/v1/completions"
MIB = 1 << 20


@pytest.fixture(scope="module")
def front(shared_cluster, tiny_model, reference):
    flags = ("--log-requests", "--log-format", "json", "--request-memory-mib", 64)
    return shared_cluster.router(tiny_model, reference.schedulers, *flags).wait_ready()


def outcomes(front, name):
    pattern = rf'headway_requests_total{{outcome="{name}"}} (\S+)'
    return float(re.search(pattern, front.get("/metrics")[1])[1])


def test_a_web_page_cannot_use_a_server_that_has_no_key(front):
    page = {"origin": "https://evil.example", "content-type": "text/plain"}
    for path, body in (BODIES | {"/tokenize": {"prompt": "Hi"}}).items():
        assert front.post(path, body).status_code == 200
        for headers, flag in ((page, "--allowed-origins"), ({"host": "evil"}, "--allowed-hosts")):
            response = front.post(path, body, headers=headers)
            assert response.status_code == 403 and flag in response.json()["error"]["message"]
    assert outcomes(front, "permission_denied") == 10
    for path, code in (
        ("/v1/models", 403),
        ("/health", 200),
        ("/metrics", 403),
        ("/metrics/targets", 403),
    ):
        assert HTTP.get(front.url + path, headers={"host": "evil"}).status_code == code


@pytest.mark.parametrize("command", ["serve", "router"])
def test_no_port_opens_beyond_loopback_without_a_key(cluster, tiny_model, command):
    service = cluster.start(command, tiny_model, "--host", "0.0.0.0", "--http-port", 0)
    wait_until(lambda: service.process.poll() or "HTTP on" in service.output, patience=60)
    assert service.process.poll() == 1 and "--no-api-key" in service.output


@pytest.mark.parametrize("size", [5_000_000, 40_000_000])
def test_a_client_that_sends_its_whole_body_before_it_reads_gets_the_refusal(front, size):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path, headers, code in ((TEXT, {}, 413), (TEXT, {"origin": "null"}, 403), ("/no", {}, 404)):
        request = urllib.request.Request(front.url + path, b" " * size, headers)
        with pytest.raises(urllib.error.HTTPError) as raised:
            opener.open(request, timeout=PATIENCE)
        assert raised.value.code == code and json.load(raised.value)["error"]["message"]


def test_a_connection_that_is_to_close_does_so_after_an_early_refusal_too(front):
    for path in (TEXT, "/no"):
        with Hogs(front) as hogs:
            link = hogs.connect(hogs.http_port)
            link.settimeout(4)  # Below the wait for another request.
            link.sendall(f"POST {path} HTTP/1.0\r\ncontent-length: 2\r\n\r\n{{".encode())
            if path != TEXT:
                link.recv(1, socket.MSG_PEEK)
            link.sendall(b"}")
            assert link.makefile("rb").read().startswith(b"HTTP/1.1 40")


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_to_upgrade_is_declined_and_the_body_is_read(front, chunked):
    """As `curl --http2` makes it."""
    offer = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AAMAAABk",
    }
    data = json.dumps(BODIES[TEXT]).encode()
    with closing(HTTPConnection(front.url.removeprefix("http://"), timeout=PATIENCE)) as link:
        for _ in range(2):
            link.request("POST", TEXT, iter([data]) if chunked else data, offer)
            response = link.getresponse()
            assert (response.status, len(json.load(response)["choices"])) == (200, 1)
        link.request("CONNECT", "127.0.0.1:1")
        assert link.getresponse().status == 400


def test_a_client_that_waits_to_send_its_body_is_told_to_go_on_or_is_refused(front):
    data = json.dumps(BODIES[TEXT]).encode()
    head = f"POST {TEXT} HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: %d\r\n\r\n".encode()
    with Hogs(front) as hogs:
        small, large = hogs.idle(hogs.http_port, 2)
        large.sendall(head % (5 * MIB))
        assert wait_until(lambda: status(large)) == 413
        small.sendall(head % len(data))
        assert small.recv(4096).startswith(b"HTTP/1.1 100")
        small.sendall(data)
        assert wait_until(lambda: status(small)) == 200


@pytest.mark.slow
def test_a_burst_of_large_requests_stays_within_the_budget(cluster, tiny_model, reference):
    def peak():
        text = Path(f"/proc/{front.service.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", text)[1]) << 10

    front = cluster.router(tiny_model, reference.schedulers).wait_ready()
    data = json.dumps({"prompt": "x" * 1_000_000}).encode()
    head = f"POST {TEXT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(data)}\r\n\r\n"
    message = memoryview(head.encode() + data)
    with Hogs(front) as hogs, ThreadPoolExecutor(8) as pool:
        links = hogs.idle(hogs.http_port, 1000)
        front.post(TEXT, None, content=data)
        before = peak()
        with front.service.frozen():  # So that it finds them all at once.
            sent = [link.send(message[: 256 << 10]) for link in links]
        list(pool.map(lambda link, start: link.sendall(message[start:]), links, sent))
        codes = [wait_until(lambda link=link: status(link)) for link in links]
    assert set(codes) <= {400, 429} and 429 in codes
    assert peak() - before < front.total("request_memory_limit_bytes")
    front.wait_for("request_memory_bytes", [0])


def test_an_oversized_grpc_request_is_not_taken_for_a_full_queue(front):
    with Hogs(front) as hogs:
        generate = InferenceStub(hogs.channel()).Generate
        large, huge = (generate(GenerateRequest(prompt="x" * size * MIB)) for size in (5, 20))
        assert large.code() == grpc.StatusCode.INVALID_ARGUMENT and "larger" in large.details()
        assert "larger" in huge.details()
        assert "retry-after" not in dict(large.trailing_metadata() + huge.trailing_metadata())

        uploads = [hogs.upload() for _ in range(16)]
        wait_until(lambda: 429 in map(status, uploads))
        wait_until(lambda: front.total("request_memory_bytes") > 45 * MIB)
        full = generate(GenerateRequest(prompt="x" * 3 * MIB))
        assert full.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert dict(full.trailing_metadata())["retry-after"] == "1"


def logged_with(front, label):
    lines = map(json.loads, front.service.output.splitlines())
    return [line for line in lines if line.get("x_request_id") == label]


def test_a_clients_request_id_is_echoed_and_logged(front):
    for index, (path, body) in enumerate([*BODIES.items(), (TEXT, {}), ("/no", {})]):
        label = f'mine "{index}"'
        response = front.post(path, body, headers={"x-request-id": label})
        assert response.headers.get_list("x-request-id") == [label]
        [line] = wait_until(lambda label=label: logged_with(front, label))
        assert line.get("request_id") == response.json().get("id")
    response = front.post(TEXT, BODIES[TEXT], headers={"x-request-id": b"\xe9" + b"y" * 999})
    assert response.headers["x-request-id"] == "?" + "y" * 127
    response = front.post(TEXT, BODIES[TEXT])
    assert response.headers["x-request-id"] == response.json()["id"]

    with Hogs(front) as hogs:
        generate = InferenceStub(hogs.channel()).Generate
        for label, max_tokens in (("served", 1), ("refused", 0)):
            request = GenerateRequest(prompt="x", max_tokens=max_tokens)
            call = generate(request, metadata=[("x-request-id", label)])
            if max_tokens:
                list(call)
            assert dict(call.initial_metadata() + call.trailing_metadata())["x-request-id"] == label
            wait_until(lambda label=label: logged_with(front, label))


@pytest.mark.slow
def test_a_stream_that_waits_gets_comments_and_a_quick_refusal_its_status(cluster, tiny_model):
    def read(path):
        body = BODIES[path] | {"stream": True, "ignore_eos": True}
        with HTTP.stream("POST", front.url + path, json=body, timeout=15) as response:
            lines = response.iter_lines()
            firsts.append((response.status_code, next(lines)))
            return [line for line in lines if line.startswith("data:")]

    firsts = []
    front = cluster.serve(tiny_model, "--liveness-seconds", 600).wait_ready()
    [worker] = front.service.children("headway worker")
    with ThreadPoolExecutor(len(BODIES)) as pool:
        worker.suspend()
        try:
            streams = [pool.submit(read, path) for path in BODIES]
            assert front.post(TEXT, {"prompt": "", "stream": True}).status_code == 400
            wait_until(lambda: len(firsts) == len(BODIES) or any(one.done() for one in streams))
        finally:
            worker.resume()
    assert firsts == [(200, ": keep-alive")] * len(BODIES)
    ends = ("[DONE]", "[DONE]", "response.incomplete", "message_stop")
    assert all(end in one.result()[-1] for end, one in zip(ends, streams, strict=True))


def test_a_service_ends_with_its_terminal_but_not_for_any_other_sighup():
    code = (
        "import os, time; "
        "from headway.common.network.reloading import reload_on_sighup as install; "
        "os.close(os.open(os.ttyname(0), os.O_RDWR)); "  # That makes it the session's terminal.
        "install(lambda: print('reloaded', flush=True)); print(flush=True); time.sleep(100)"
    )
    master, terminal = os.openpty()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", code], stdin=terminal, **options) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        assert process.stdout.readline() == b"reloaded\n"
        os.close(terminal)
        os.close(master)
        assert process.wait(PATIENCE) == 128 + signal.SIGHUP
