"""The API key, TLS on the public ports, and mutual TLS between the services."""

import os
import ssl
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from headway import Client, RequestError
from headway.common.errors import HeadwayError
from headway.common.network.rpc import Network
from headway.common.network.settings import Links
from headway.router.api.security import Security
from headway.router.settings import Listening
from tests.support.certificates import issue
from tests.support.cluster import bits, wait_until

KEY = "s3cret"
OPTIONS = {"max_tokens": 5, "seed": 1, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def mesh(shared_cluster, tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("certificates")
    inner, public = issue(root / "mesh", "headway"), issue(root / "public", "127.0.0.1")
    flags = ("--prefill-ranks", 1, "--decode-ranks", 2, *inner.mesh, *public.public)
    front = shared_cluster.serve(tiny_model, *flags, env=os.environ | {"HEADWAY_API_KEY": KEY})
    wait_until(lambda: "Headway is ready" in front.service.output or front.service.process.poll())
    url, trust = front.url.replace("http", "https"), ssl.create_default_context(cafile=public.ca)
    with httpx.Client(base_url=url, verify=trust, trust_env=False) as http:
        yield SimpleNamespace(front=front, inner=inner, public=public, http=http)


def test_the_key_opens_both_ports_and_neither_it_nor_a_prompt_is_logged(mesh, reference):
    with Client(mesh.front.address, api_key=KEY, ca_file=mesh.public.ca) as client:
        response = client.complete("private words", **OPTIONS)
        with pytest.raises(RequestError):
            client.complete("private words", regex="(private words")
    assert bits(response) == bits(reference.client.complete("private words", **OPTIONS))
    body, headers = OPTIONS | {"prompt": "private words"}, {"Authorization": f"bearer {KEY}"}
    answer = mesh.http.post("/v1/completions", json=body, headers=headers).json()
    assert answer["choices"][0]["text"] == response.text
    assert (
        'kv_transfer_failures_total{group="decode",rank="0"} 0.0' in mesh.http.get("/metrics").text
    )
    assert "private" not in mesh.front.service.output and KEY not in mesh.front.service.output


@pytest.mark.parametrize("key", [None, "wrong", KEY + "x"])
def test_a_wrong_key_is_turned_away(mesh, key):
    client = Client(mesh.front.address, api_key=key, ca_file=mesh.public.ca)
    with client, pytest.raises(RequestError, match="UNAUTHENTICATED"):
        client.complete("x")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    for method, path in (
        ("POST", "/v1/completions"),
        ("GET", "/v1/models"),
        ("GET", "/openapi.json"),
    ):
        response = mesh.http.request(method, path, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")


def test_a_grpc_method_that_generates_nothing_needs_the_key_too(mesh):
    credentials = grpc.ssl_channel_credentials(Path(mesh.public.ca).read_bytes())
    with grpc.secure_channel(mesh.front.address, credentials) as channel:
        model_info = channel.unary_unary("/vllm.grpc.engine.VllmEngine/GetModelInfo")
        assert model_info(b"", timeout=30, metadata=[("x-api-key", KEY)])
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            model_info(b"", timeout=30)


def check_health(address, credentials, options=()):
    with grpc.secure_channel(address, credentials, options) as channel:
        request = health_pb2.HealthCheckRequest()
        return health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status


def test_probes_and_metrics_need_no_key(mesh):
    assert [mesh.http.get(path).status_code for path in ("/health", "/ready", "/metrics")] == [
        200
    ] * 3
    credentials = grpc.ssl_channel_credentials(Path(mesh.public.ca).read_bytes())
    assert check_health(mesh.front.address, credentials) == health_pb2.HealthCheckResponse.SERVING


def test_a_service_needs_a_certificate_from_the_meshs_authority(mesh):
    name, trusted = [("grpc.ssl_target_name_override", "headway")], Path(mesh.inner.ca).read_bytes()

    def bearing(paths):
        files = (Path(path).read_bytes() for path in ((paths.key, paths.cert) if paths else ()))
        return grpc.ssl_channel_credentials(trusted, *files)

    lines = [worker.cmdline() for worker in mesh.front.service.children("headway worker")]
    peers = {peer for line in lines for peer in line[line.index("--peers") + 1].split(",")}
    ports = [*mesh.front.schedulers, *(peer.rpartition(":")[2] for peer in peers)]
    assert len(ports) == 6
    for port in ports:
        assert check_health(f"127.0.0.1:{port}", bearing(mesh.inner), name)
        for stranger in (None, mesh.public):
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                check_health(f"127.0.0.1:{port}", bearing(stranger), name)


def test_the_chat_command(mesh, reference):
    command = [sys.executable, "-m", "headway", "chat", "--address", mesh.front.address]
    command += ["--ca-file", mesh.public.ca, "--seed", "1", "--max-tokens", "9"]
    env = os.environ | {"HEADWAY_API_KEY": KEY}
    done = subprocess.run(
        command, input=b"hi\nmore\n/new\nhi\n", capture_output=True, env=env, check=True
    )
    messages = [{"role": "user", "content": "hi"}]
    first = reference.client.complete(messages, seed=1, max_tokens=9).text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "more"}]
    second = reference.client.complete(messages, seed=1, max_tokens=9).text
    assert done.stdout.decode() == f"{first}\n{second}\n{first}\n"
    assert done.stderr.count(b"TTFT") == done.stderr.count(b"tokens/s") == 3


def test_bad_keys_and_certificates_are_named(tmp_path):
    one, other = issue(tmp_path / "one", "headway"), issue(tmp_path / "other", "headway")
    (tmp_path / "empty").write_text("\n")
    for start, settings, cause in (
        (Security, Listening(api_key_file=str(tmp_path / "empty")), "must hold one word"),
        (Security, Listening(api_key_file=str(tmp_path / "none")), "No such file"),
        (Security, Listening(tls_cert=one.cert), "go together"),
        (Security, Listening(tls_cert=one.cert, tls_key=other.key), "and its key"),
        (Network, Links(mesh_cert=one.cert, mesh_key=one.key), "--mesh-ca go together"),
        (
            Network,
            Links(mesh_cert=one.cert, mesh_key=one.key, mesh_ca=one.key),
            "no PEM certificate",
        ),
    ):
        with pytest.raises(HeadwayError, match=cause):
            start(settings)
