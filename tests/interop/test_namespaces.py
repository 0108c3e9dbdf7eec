"""Services on separate hosts: network namespaces on a private bridge. Needs root and iproute2."""

import ctypes
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.support.cluster import PATIENCE, Cluster, Front, wait_until

pytestmark = pytest.mark.interop

HOSTS = {"router": "198.18.0.1", "a0": "198.18.0.2", "a1": "198.18.0.3", "b0": "198.18.0.4"}
QUICK = ("--host", "0.0.0.0", "--liveness-seconds", 3)
LONG = {"max_tokens": 500, "seed": 7, "logprobs": 1, "ignore_eos": True}


class Lab:
    """Nothing in it has a route to the real host's network."""

    def __init__(self, stack, hosts_file):
        self._prefix, self._hosts_file = f"headway{os.getpid()}-", hosts_file
        for name in ("switch", *HOSTS):
            subprocess.run(["ip", "netns", "add", self._prefix + name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", self._prefix + name])
        self.ip("switch", "link add br0 up type bridge")
        for name, address in HOSTS.items():
            self.ip(
                "switch",
                f"link add {name} master br0 up type veth peer eth0 netns {self._prefix}{name}",
            )
            for command in (
                f"address add {address}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                self.ip(name, command)

    def ip(self, name, command):
        subprocess.run(["ip", "-n", self._prefix + name, *command.split()], check=True)

    def on(self, name):
        """Runs a command on that host, with the lab's own /etc/hosts."""
        script = f'mount --bind {self._hosts_file} /etc/hosts && exec "$@"'
        return {"prefix": ["ip", "netns", "exec", self._prefix + name, "sh", "-c", script, "sh"]}

    def publish(self, *names):
        """What the name `schedulers` stands for, as a headless Service's would."""
        self._hosts_file.write_text("".join(f"{HOSTS[name]} schedulers\n" for name in names))

    def watch_from(self, name, work):
        """Runs `work` on a thread that has moved to that host."""
        failures = []

        def moved():
            try:
                with Path(f"/run/netns/{self._prefix}{name}").open() as namespace:
                    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
                work()
            except BaseException as error:
                failures.append(error)

        thread = threading.Thread(target=moved, daemon=True)
        thread.start()
        thread.join()
        for error in failures:
            raise error


def test_groups_join_and_leave_by_dns_and_a_cut_link_heals(
    tiny_model, reference, tmp_path, monkeypatch
):
    assert shutil.which("ip") and os.geteuid() == 0, "this test needs root and iproute2"
    expected = reference.client.complete("hello", **LONG)
    monkeypatch.setenv("HEADWAY_MESH_SECRET", "between the hosts")
    with ExitStack() as stack:
        lab = Lab(stack, tmp_path / "hosts")
        lab.publish("a0")
        cluster, workers = stack.enter_context(Cluster(tmp_path)), {}
        for name in ("a0", "a1", "b0"):
            group, rank = name
            peers = ",".join(f"{at}:50200" for host, at in HOSTS.items() if host[0] == group)
            flags = ("--rank", rank, "--peers", peers, "--threads", 1, "--kv-blocks", 256)
            workers[name] = cluster.start("worker", tiny_model, *flags, *QUICK, **lab.on(name))
            cluster.start("scheduler", "--rank", rank, "--group", group, *QUICK, **lab.on(name))
        flags = ("--schedulers", "schedulers:50100", "--grpc-port", 50051, "--http-port", 8000)
        flags += ("--no-api-key",)
        router = cluster.start("router", tiny_model, *flags, *QUICK, **lab.on("router"))

        def scenario():
            front = Front(router).wait_ready()

            def stream():
                """Starts a request over HTTP, and gives a function that reads the rest."""
                body = LONG | {"prompt": "hello", "stream": True}
                reply = stack.enter_context(
                    httpx.stream(
                        "POST",
                        f"{front.url}/v1/completions",
                        json=body,
                        timeout=PATIENCE,
                        trust_env=False,
                    )
                )
                lines = reply.iter_lines()
                return lambda: [
                    score
                    for line in lines
                    if line.startswith("data: {")
                    for score in json.loads(line[6:])["choices"][0]["logprobs"]["token_logprobs"]
                ]

            scores = [score.logprob for score in expected.logprobs]
            rest = stream()  # Rank 0 goes on alone, and takes rank 1 back when the link heals.
            lab.ip("switch", "link set a1 nomaster")
            assert rest() == scores
            front.wait_for("group_ranks", [1])
            assert "rank 1 at 198.18.0.3:50200" in workers["a0"].output
            lab.ip("switch", "link set a1 master br0")
            front.wait_for("group_ranks", [2])

            lab.publish("a0", "b0")  # A second group joins. Ranks take turns, so each gets one.
            front.wait_ready(2)
            both = [stream(), stream()]
            lab.ip("switch", "link set a0 nomaster")
            assert [rest() for rest in both] == [scores, scores]
            assert (front.series("rank_ready"), front.total("replays_total")) == ([0, 1], 1)
            lab.ip("switch", "link set a0 master br0")
            front.wait_ready(2).wait_idle()

            lab.publish("b0")
            front.wait_for("rank_ready", [1])
            assert stream()() == scores

        lab.watch_from("router", scenario)
        assert [worker.output.count("loaded") for worker in workers.values()] == [1, 1, 1]


STORES = """
import time
from paddle.base import core
from headway.engine.exchange.communicator import keep_to_loopback
stores = [core.TCPStore("127.0.0.1", port, is_master=True, world_size=0) for port in (7000, 7001)]
keep_to_loopback(7001)
core.TCPStore("127.0.0.1", 7001, is_master=False, world_size=0)
print("both are open", flush=True)
time.sleep(600)
"""


def test_another_host_cannot_reach_the_store_of_a_group_on_loopback(tmp_path):
    def connect():
        socket.create_connection((HOSTS["a0"], 7000), PATIENCE).close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HOSTS["a0"], 7001), PATIENCE)

    with ExitStack() as stack:
        lab = Lab(stack, tmp_path / "hosts")
        lab.publish()
        cluster = stack.enter_context(Cluster(tmp_path))
        stores = cluster.run("stores", sys.executable, "-c", STORES, **lab.on("a0"))
        wait_until(lambda: "both are open" in stores.output or stores.process.poll())
        lab.watch_from("a1", connect)
