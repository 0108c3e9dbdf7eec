"""Services on separate hosts: network namespaces on a private bridge. Needs root and iproute2."""

import json
import secrets
import socket
import sys
from contextlib import ExitStack

import httpx
import pytest

from tests.support import tiny
from tests.support.cluster import PATIENCE, Cluster, Front, bits, wait_until
from tests.support.group import HOSTS as PRETENDING
from tests.support.group import LabGroup
from tests.support.lab import Lab

pytestmark = pytest.mark.interop

HOSTS = {"router": "198.18.0.1", "a0": "198.18.0.2", "a1": "198.18.0.3", "b0": "198.18.0.4"}
QUICK = ("--host", "0.0.0.0", "--liveness-seconds", 3)
LONG = {"max_tokens": 500, "seed": 7, "logprobs": 1, "ignore_eos": True}
DENSE = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
DENSE |= {"num_hidden_layers": 4, "hidden_size": 192, "intermediate_size": 8192}


def test_groups_join_and_leave_by_dns_and_a_cut_link_heals(
    tiny_model, reference, tmp_path, monkeypatch
):
    expected = reference.client.complete("hello", **LONG)
    monkeypatch.setenv("HEADWAY_MESH_SECRET", "between the hosts")
    with ExitStack() as stack:
        lab = Lab(stack, tmp_path / "hosts", HOSTS)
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

        with lab.visiting("router"):
            scenario()
        assert [worker.output.count("loaded") for worker in workers.values()] == [1, 1, 1]


def test_auto_follows_what_the_network_allows(cluster):
    """The model has much arithmetic for each byte of a row, so on a fast link sharing pays."""
    model = tiny.write(cluster.folder / "dense", weights={}, **DENSE)
    with ExitStack() as stack:
        lab = Lab(stack, cluster.folder / "hosts", ["router", "left", "right"])
        env = [PRETENDING | {"PRETENDED_HOST": name} for name in ("left", "right")]
        flags, quick = ("--load-format", "dummy"), ("--liveness-seconds", 5)
        group = LabGroup(cluster, lab, model, *flags, link_flags=quick, env=env)
        results = []

        def shares_a_prompt():
            before, salt = group.total("helped_tokens_total"), secrets.token_hex()
            options = {"max_tokens": 1, "seed": 1, "logprobs": 1, "timeout": PATIENCE}
            results.append(
                bits(group.front.client.complete("ab" * 256, cache_salt=salt, **options))
            )
            return group.total("helped_tokens_total") > before

        assert group.links() == [(1, 0)] * 2
        with lab.visiting("router"):
            for name in group.hosts:
                socket.create_connection((lab.addresses[name], 50300), PATIENCE).close()
        wait_until(lambda: all(shares_a_prompt() for _ in range(3)), "sharing to begin")

        assert all(lab.shape(name, "8mbit") for name in group.hosts)
        wait_until(lambda: not any(shares_a_prompt() for _ in range(3)), "sharing to end")
        assert group.links() == [(1, 0)] * 2
        group.wait_size(2)
        assert all(lab.shape(name) for name in group.hosts)

        with lab.dropping("left", "right", 50300):
            wait_until(lambda: group.links() == [(0, 1)] * 2, "a link by gRPC")
            group.wait_whole()
            wait_until(shares_a_prompt, "sharing by gRPC")
        assert "its port 50300 (--exchange-port) cannot be reached" in group.workers[1].output
        assert results == [results[0]] * len(results)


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
        lab = Lab(stack, tmp_path / "hosts", HOSTS)
        cluster = stack.enter_context(Cluster(tmp_path))
        stores = cluster.run("stores", sys.executable, "-c", STORES, **lab.on("a0"))
        wait_until(lambda: "both are open" in stores.output or stores.process.poll())
        with lab.visiting("a1"):
            connect()
