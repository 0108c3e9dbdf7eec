"""The mesh's certificate is renewed under running services, as Kubernetes renews a Secret."""

import datetime
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import httpx
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from headway.common.network import rpc
from headway.common.network.settings import Links
from tests.support.cluster import HTTP, wait_until

SHORT_SECONDS = 20


class Volume:
    """Its files are links through `..data`, which is a link to one version's folder."""

    def __init__(self, folder):
        self._folder, self._versions = folder, 0
        self.paths = [str(folder / name) for name in ("cert", "key", "ca")]
        self.flags = []
        for name in ("cert", "key", "ca"):
            (folder / name).symlink_to(f"..data/{name}")
            self.flags += [f"--mesh-{name}", folder / name]

    def issue(self, authority, seconds=3600, *, right_key=True):
        """Returns when it expires."""
        self._versions += 1
        version = self._folder / f"..{self._versions}"
        version.mkdir()
        expiry = int(time.time()) + seconds
        end = datetime.datetime.fromtimestamp(expiry, datetime.UTC)
        leaf = authority.issue_cert("headway", not_after=end)
        leaf.cert_chain_pems[0].write_to_path(version / "cert")
        (leaf if right_key else authority).private_key_pem.write_to_path(version / "key")
        authority.cert_pem.write_to_path(version / "ca")
        (self._folder / "..new").symlink_to(version.name)
        (self._folder / "..new").replace(self._folder / "..data")
        return expiry


def expiry_at(url):
    name = 'headway_certificate_expiry_time_seconds{certificate="mesh"} '
    with suppress(httpx.TransportError):
        return float(HTTP.get(url).text.partition(name)[2].partition("\n")[0] or 0)


@pytest.mark.parametrize("old", ["is distrusted", pytest.param("expires", marks=pytest.mark.slow)])
def test_new_services_join_after_the_old_certificate(cluster, tiny_model, tmp_path, old):
    volume, authority = Volume(tmp_path), trustme.CA()
    first_expiry = volume.issue(authority, SHORT_SECONDS if old == "expires" else 1800)
    workers = cluster.workers(tiny_model, 2, "--device", "emulated", *volume.flags)
    schedulers = [cluster.scheduler(worker, *volume.flags) for worker in workers]
    front = cluster.router(tiny_model, schedulers, *volume.flags).wait_ready(2)
    [found] = HTTP.get(front.url + "/metrics/targets").json()
    urls = [f"http://{target}/metrics" for target in found["targets"]]

    expiry = volume.issue(authority if old == "expires" else trustme.CA())
    wait_until(lambda: old != "expires" or time.time() > first_expiry + 1)
    assert front.client.complete("hi", max_tokens=2).finish_reason
    assert not any("lost" in one.output or "died" in one.output for one in workers)

    # Each kind of link is made again, with an old service at one end and a new one at the other.
    for service in workers[0], schedulers[1]:
        service.kill()
    front.wait_for("rank_ready", [0, 0])
    for service in workers[0], schedulers[1]:
        service.start()
    second = cluster.router(tiny_model, schedulers, *volume.flags)
    for one in front, second:
        wait_until(lambda: one.series("rank_ready") == [1, 1], "every link", 30)  # noqa: B023
        one.wait_for("group_ranks", [2])
    assert [*filter(None, map(expiry_at, urls))] == [expiry] * 2  # The two that have stayed.

    volume.issue(authority, right_key=False)
    for service in workers[1], schedulers[0]:
        service.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "was read before stays in use" in service.output)  # noqa: B023
    assert [*filter(None, map(expiry_at, urls))] == [expiry] * 2
    assert second.client.complete("hi", max_tokens=2).finish_reason


def test_a_kept_channel_follows_the_certificate_and_lets_its_calls_end(tmp_path):
    volume = Volume(tmp_path)
    volume.issue(trustme.CA())
    network = rpc.Network(Links(10, 30, *volume.paths))

    def serve(port):
        server = grpc.server(ThreadPoolExecutor(2))
        health = rpc.Health(server, [])
        address = network.listen(server, "127.0.0.1", port)
        server.start()
        return server, health, address

    def stub():
        return health_pb2_grpc.HealthStub(network.kept_channel(address))

    request = health_pb2.HealthCheckRequest()
    server, health, address = serve(0)
    watch = stub().Watch(request, timeout=30)
    assert next(watch).status == 2
    assert network.kept_channel(address) is network.kept_channel(address)
    volume.issue(trustme.CA())
    assert stub().Check(request, timeout=30).status == 2
    health.set(serving=True)
    assert next(watch).status == 1
    server.stop(0).wait()
    server, _, _ = serve(int(address.rpartition(":")[2]))
    assert stub().Check(request, timeout=30, wait_for_ready=True).status == 2
    server.stop(0).wait()
