"""The load generator against a real mesh, and against a server that misbehaves on request."""

import asyncio
import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from headway.bench import load
from headway.bench.main import sweep
from headway.bench.samples import read_runs
from headway.bench.servers import connect
from headway.bench.settings import Target, Traffic
from headway.bench.workload import Request
from headway.common.errors import HeadwayError
from tests.support.cluster import HEADWAY, PATIENCE, wait_until

CROWD = 120  # More than httpx's pool would allow.


def chunk(text, reason=None, tokens=None):
    usage = tokens and {"prompt_tokens": 7, "completion_tokens": tokens}
    choices = [] if text is None else [{"text": text, "finish_reason": reason}]
    return f"data: {json.dumps({'choices': choices, 'usage': usage}, ensure_ascii=False)}\r\n\r\n"


STREAMS = {
    "llama.cpp": chunk("") + ":\n\n" + chunk("\u2028") + chunk("", "length", 2),
    "stays open": chunk("", "stop", 1),
    "late usage": chunk("a", tokens=1) + chunk("b", "length", 1) + chunk(None, tokens=2),
    "vllm": chunk("a") + chunk("", "length") + chunk(None, tokens=2) + "data: [DONE]\n\n",
    "no usage": chunk("a") + chunk("b", "length"),
    "cut": chunk("a") + "data: [DONE]\n\n",
    "error": chunk("a") + 'data: {"error": {"message": "out of\\n\\u001b[1mmemory"}}\n\n',
    "abort": chunk("a", "abort"),
    "empty": chunk("", "stop"),
    "garbage": "data: <html>\n\n",
    "endless": chunk("a") * 2000,
}


class Peer(BaseHTTPRequestHandler):
    """The prompt says what to do."""

    def do_GET(self):
        self.answer(200, '{"data": [{"id": "peer"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.headers["authorization"], body))
        prompt = str(body["prompt"])
        if prompt == "hang":
            self.rfile.read()  # Until the client leaves.
        elif prompt == "busy":
            self.answer(503, '{"error": {"message": "no slot"}}')
        else:
            if prompt == "crowd":
                self.server.crowd.wait(PATIENCE)
            self.answer(200, STREAMS.get(prompt, STREAMS["vllm"]))
            if prompt == "stays open":
                self.rfile.read()

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def peer(monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", CROWD)
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.seen, server.crowd = [], threading.Barrier(CROWD)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def mesh(shared_cluster, tiny_model):
    flags = ("--ranks", 1, "--threads", 1, "--kv-blocks", 256, "--max-model-len", 512)
    env = os.environ | {"HEADWAY_API_KEY": "sesame"}
    return shared_cluster.serve(tiny_model, *flags, env=env).wait_ready()


def send(prompts, **target):
    async def work():
        async with connect(Target(**target)) as server:
            return await load.run([Request(0, prompt, 2) for prompt in prompts], server)

    return asyncio.run(work())


def bench(*flags):
    command = [*HEADWAY, "bench", *map(str, flags)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def write_trace(folder, *lines):
    text = "".join(json.dumps({"arrival": at, "prompt": prompt}) + "\n" for at, prompt in lines)
    (path := folder / "trace.jsonl").write_text(text)
    return path


@pytest.mark.parametrize("way", ["address", "url"])
def test_a_chat_sweep_on_a_mesh(mesh, way, monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    lengths = {"system_tokens": 0, "prompt_tokens": "40", "output_tokens": "8"}
    chat = {"workload": "chat", "requests": 4, "turns": 2, "think_seconds": 0.01}
    traffic = Traffic(rate="80,40", token_ids="0-255", seed=len(way), **lengths, **chat)
    runs = asyncio.run(sweep(traffic, Target(**{way: getattr(mesh, way)}, api_key_variable="KEY")))
    assert [run.rate for run in runs] == [40, 80]
    for run in runs:
        assert [(s.error, s.output_tokens) for s in run.samples] == [(None, 8)] * 4
        assert [(s.prompt_tokens, s.cached_tokens) for s in run.samples] == [(40, 0), (88, 32)] * 2
        assert all(s.planned <= s.sent <= s.chunks[0][0] <= s.ended for s in run.samples)
        first, second = run.samples[:2]
        assert (second.follows, second.planned) == (0, first.ended + second.pause)


def test_the_command_counts_failures(mesh, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADWAY_API_KEY", "sesame")
    trace, out = write_trace(tmp_path, (0, "Hello"), (0.01, "x" * 600)), tmp_path / "out.json"
    process = bench("--address", mesh.address, "--trace", trace, "--json", out)
    table, progress = process.communicate(timeout=PATIENCE)
    assert (process.returncode, "2/2 1 failed" in progress) == (0, True), progress
    assert "1 failed: INVALID_ARGUMENT" in table
    assert "no rate" in table
    good, bad = read_runs(str(out))[0].samples
    assert (good.error, good.output_tokens, bad.ttft) == (None, 24, None)
    assert json.loads(out.read_text())["about"]["summaries"][0]["failures"] == {bad.error: 1}
    assert "sesame" not in out.read_text()


def test_a_server_that_cannot_be_used_is_named(mesh, cluster, monkeypatch):
    monkeypatch.setenv("HEADWAY_API_KEY", "sesame")
    for target, message in (
        (Target(address=mesh.address), "failed the warm-up: .*see --token-ids"),
        (Target(address=cluster.address()), "failed the warm-up: UNAVAILABLE"),
        (Target(url=cluster.address()), "cannot read .*/v1/models: ConnectError"),
        (Target(url=mesh.url), "HTTP 401"),
        (Target(url=mesh.url, address=mesh.address), "--url goes with neither"),
        (Target(url=mesh.url, api_key_variable="UNSET"), "--api-key-variable"),
        (Target(url=f"http://me:secret@{mesh.address}"), "--url: give the key by"),
    ):
        with pytest.raises(HeadwayError, match=message):
            asyncio.run(sweep(Traffic(), target))


def test_each_servers_way_to_end_a_stream(peer, cluster, monkeypatch):
    monkeypatch.setenv("HEADWAY_API_KEY", "sesame")
    monkeypatch.setenv("http_proxy", f"http://{cluster.address()}")
    monkeypatch.setenv("no_proxy", "")
    for sample in send(["llama.cpp", "vllm", "no usage", "late usage"], url=f"{peer.url}/v1/"):
        assert (sample.error, len(sample.chunks), sample.output_tokens) == (None, 2, 2)
    key, body = peer.seen[0]
    assert (key, body["model"], body["temperature"], body["ignore_eos"]) == (None, "peer", 0, True)


def test_a_finish_reason_with_the_usage_ends_a_stream_that_stays_open(peer):
    [sample] = send(["stays open"], url=peer.url, timeout=PATIENCE)
    assert (sample.error, len(sample.chunks), sample.output_tokens) == (None, 1, 1)


def test_every_failure_is_a_sample_with_its_cause(peer):
    causes = {
        "busy": "HTTP 503: no slot",
        "cut": "without a finish reason",
        "error": "out of ?[1mmemory",
        "abort": "finish reason abort",
        "empty": "no token",
        "garbage": "cannot be read",
        "endless": "beyond max_tokens",
    }
    for cause, sample in zip(causes.values(), send(causes, url=peer.url), strict=True):
        assert cause in sample.error
    assert "--timeout" in send(["hang"], url=peer.url, timeout=0.05)[0].error


def test_the_loop_is_open_up_to_its_limit(peer, monkeypatch):
    """The server answers nobody until the whole crowd has asked."""
    monkeypatch.setattr(load, "MAX_IN_FLIGHT", CROWD)
    *crowd, last = send(["crowd"] * (CROWD + 1), url=peer.url)
    assert [sample.error for sample in crowd] == [None] * CROWD
    assert "in flight" in last.error


@pytest.mark.processes
def test_ctrl_c_reports_what_was_measured(peer, tmp_path):
    trace, out = write_trace(tmp_path, (0, "hang"), (3600, "vllm")), tmp_path / "out.json"
    process = bench("--url", peer.url, "--trace", trace, "--json", out)
    try:
        wait_until(lambda: len(peer.seen) == 2, "the warm-up and the first request")
        process.send_signal(signal.SIGINT)
        table, _ = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, "1 failed: interrupted" in table) == (130, True)
    (run,) = read_runs(str(out))
    assert (run.interrupted, len(run.samples)) == (True, 1)


@pytest.mark.processes
def test_the_status_says_if_every_request_failed(peer, tmp_path):
    process = bench("--url", peer.url, "--trace", write_trace(tmp_path, (0, "busy")))
    table, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, "no slot" in table) == (1, True)
    assert errors.endswith("headway: every request failed\n")
