"""Who may call a scheduler or a worker."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from headway.common.errors import HeadwayError
from headway.common.network.rpc import Network
from headway.common.network.settings import Links
from headway.v1 import exchange_pb2, scheduler_pb2, transfer_pb2, worker_pb2
from tests.support.certificates import issue
from tests.support.cluster import HTTP, bits, wait_until

VARIABLE, SECRET = "HEADWAY_MESH_SECRET", "open sésame"
WRONG = f"the caller's {VARIABLE} is not that of the called service"
MISSING = f"the caller has no {VARIABLE}"
EMULATED = ("--device", "emulated")


def having(secret):
    return {"env": os.environ | ({} if secret is None else {VARIABLE: secret})}


def methods(*modules):
    services = [s for module in modules for s in module.DESCRIPTOR.services_by_name.values()]
    return [f"/{s.full_name}/{method.name}" for s in services for method in s.methods]


def outcome(channel, method, **options):
    call = channel.stream_stream(method)(iter([b""]), timeout=30, **options)
    return call.code(), call.details()


@pytest.mark.parametrize("command", [["scheduler", "--worker"], ["worker", "no/model", "--peers"]])
def test_an_open_port_is_refused_before_any_download(cluster, command):
    command = [*command, cluster.address(), "--grpc-port", cluster.address().rpartition(":")[2]]
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        service = cluster.start(*command, "--host", "0.0.0.0", env=env)
        wait_until(lambda: service.process.poll(), "it to stop", patience=30)
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    [line] = service.output.splitlines()
    assert VARIABLE in line and "--mesh-cert" in line and "--trusted-network" in line


def test_each_of_the_three_opens_a_port(tmp_path, monkeypatch):
    for host in "127.0.0.1", "127.8.9.10", "localhost", "::1":
        Network(Links()).check_host(host)
    for host in "0.0.0.0", "0", "::", "192.0.2.1":
        with pytest.raises(HeadwayError, match="beyond loopback"):
            Network(Links()).check_host(host)
    tls = issue(tmp_path / "tls", "headway")
    Network(Links(mesh_cert=tls.cert, mesh_key=tls.key, mesh_ca=tls.ca)).check_host("0.0.0.0")
    Network(Links(trusted_network=True)).check_host("0.0.0.0")
    monkeypatch.setenv(VARIABLE, SECRET)
    Network(Links()).check_host("0.0.0.0")


@pytest.mark.parametrize("secret", ["", " \r\n"])
def test_an_empty_secret_is_an_error(monkeypatch, secret):
    monkeypatch.setenv(VARIABLE, secret)
    with pytest.raises(HeadwayError, match=f"{VARIABLE} is empty"):
        Network(Links())


@pytest.fixture(scope="module")
def mesh(shared_cluster, tiny_model):
    flags = ("--prefill-ranks", 1, "--decode-ranks", 2, "--kv-blocks", 256)
    front = shared_cluster.serve(tiny_model, *flags, **having(SECRET)).wait_ready(3)
    lines = [worker.cmdline() for worker in front.service.children("headway worker")]
    workers = {peer for line in lines for peer in line[line.index("--peers") + 1].split(",")}
    return SimpleNamespace(front=front, worker=min(workers), scheduler=front.schedulers[0])


def test_every_link_works_with_it_and_it_shows_nowhere(mesh, reference):
    front, options = mesh.front, {"max_tokens": 5, "seed": 1, "logprobs": 1, "ignore_eos": True}
    assert bits(front.client.complete("hi", **options)) == bits(
        reference.client.complete("hi", **options)
    )
    wait_until(lambda: front.total("kv_transfer_bytes_total"))
    [found] = HTTP.get(front.url + "/metrics/targets").json()
    shown = [HTTP.get(f"http://{target}/metrics").text for target in found["targets"]]
    shown += [" ".join(child.cmdline()) for child in front.service.children()]
    assert "sésame" not in "".join([*shown, front.get("/metrics")[1], front.service.output])


def test_every_method_but_the_health_check_needs_it(mesh, monkeypatch):
    monkeypatch.setenv(VARIABLE, SECRET + "!")
    for address, names in (
        (mesh.worker, methods(worker_pb2, exchange_pb2, transfer_pb2)),
        (f"127.0.0.1:{mesh.scheduler}", methods(scheduler_pb2)),
    ):
        with grpc.insecure_channel(address) as stranger:
            check = health_pb2_grpc.HealthStub(stranger).Check
            assert check(health_pb2.HealthCheckRequest(), timeout=30).status == 1
            for name in names:
                code, details = outcome(stranger, name)
                assert (code.name, details[: len(MISSING)]) == ("UNAUTHENTICATED", MISSING)
                code, details = outcome(Network(Links()).channel(address), name)
                assert (code.name, details) == ("UNAUTHENTICATED", WRONG)
    assert mesh.front.series("rank_ready") == [1, 1, 1]


def test_whoever_answers_learns_only_a_proof_for_that_method(mesh, monkeypatch):
    heard = []

    class Listener(grpc.GenericRpcHandler):
        def service(self, call):
            heard.extend(pair for pair in call.invocation_metadata if pair.key != "user-agent")

    server = grpc.server(ThreadPoolExecutor(1), [Listener()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    monkeypatch.setenv(VARIABLE, f"{SECRET}\r\n")  # As from a file.
    find, fetch = "/headway.v1.Transfer/Find", "/headway.v1.Transfer/Fetch"
    outcome(Network(Links()).channel(f"127.0.0.1:{port}"), find)
    server.stop(0)
    assert "same" not in repr(heard)
    with grpc.insecure_channel(mesh.worker) as channel:
        assert outcome(channel, fetch, metadata=heard)[1] == WRONG
        assert outcome(channel, find, metadata=heard)[0].name != "UNAUTHENTICATED"


def test_both_sides_name_a_wrong_or_missing_secret_and_log_it_once(cluster, tiny_model):
    addresses = [cluster.address() for _ in range(6)]
    peers, (*http, grpc_port) = ",".join(addresses[:2]), [a.split(":")[1] for a in addresses[2:]]
    first, second = [
        cluster.worker(tiny_model, rank, peers, *EMULATED, "--http-port", http[rank], **having(own))
        for rank, own in enumerate([SECRET, "another"])
    ]
    flags = ("--worker", addresses[0], "--grpc-port", grpc_port, "--http-port", http[2])
    scheduler = cluster.start("scheduler", *flags, **having("a third"))
    front = cluster.router(tiny_model, [scheduler])
    wait_until(lambda: MISSING in front.get("/ready")[1])
    for service, port in zip((first, second, scheduler), http, strict=True):
        wait_until(lambda: WRONG in service.output)  # noqa: B023
        wait_until(lambda: WRONG in HTTP.get(f"http://127.0.0.1:{port}/ready").text)  # noqa: B023
    with grpc.insecure_channel(f"127.0.0.1:{grpc_port}") as channel:
        for _ in range(20):
            outcome(channel, methods(scheduler_pb2)[0])
    assert f"refused a call from 127.0.0.1: {WRONG}" in first.output
    assert scheduler.output.count(MISSING) == front.service.output.count(MISSING) == 1
    assert all(service.output.count(WRONG) <= 2 for service in (first, second, scheduler))
