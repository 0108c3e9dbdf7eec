"""Two ranks on a host each against one rank, with one core for each rank and its scheduler."""

import os
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from pathlib import Path

from headway.bench.settings import Target
from headway.common.errors import HeadwayError
from headway.common.model import model_files
from headway.models.spec import ModelSpec
from tests.figures.formats import INT8, UNQUANTISED, Format
from tests.figures.loads import at_once
from tests.figures.report import AtLeast, Figure, Figures, ratios
from tests.figures.turns import WARM_UP, decode_rate, prefill_rate, take_turns, throughput, turn
from tests.support.cluster import Cluster, Front
from tests.support.lab import Lab, can_make_hosts

ROUNDS = 5
LONG_ROUNDS = 3
ALONE, PAIR = ["one"], ["left", "right"]
POOL = ("--kv-blocks", 272)  # The warm-up uses it all, as a server that has run a while would.
OPEN = ("--host", "0.0.0.0", "--trusted-network")
# Each has a rate and a delay, as tc takes them.
LINKS = {"unshaped": (None, None), "10gbit": ("10gbit", "100us"), "1gbit": ("1gbit", None)}
CHOICES = [UNQUANTISED.name, INT8.name], [*LINKS], ["network", "grpc"]


def hosts(
    model: str, spec: ModelSpec, only: Collection[str] = (), rounds: int | None = None
) -> Figures:
    if not can_make_hosts() or len(os.sched_getaffinity(0)) < 2:
        raise HeadwayError("the benchmark `hosts` needs root, iproute2 and two cores")
    weights, links, carriers = ([w for w in words if w in only] for words in CHOICES)
    folder = model_files.fetch(model, weights=True)
    for format in (INT8, UNQUANTISED):
        if format.name in (weights or CHOICES[0]):
            for carrier in carriers or ["network"]:
                yield from _against_one(folder, format, carrier, links or [*LINKS], rounds)


def _against_one(
    model: Path, format: Format, carrier: str, links: list[str], rounds: int | None
) -> Figures:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lab = Lab(stack, folder / "hosts", ["routers", *ALONE, *PAIR])
        cluster = stack.enter_context(closing(Cluster(folder)))
        stack.enter_context(lab.visiting("routers"))
        flags = [*format.flags, "--exchange", carrier]
        targets = [_start(lab, cluster, model, names, flags) for names in (ALONE, PAIR)]
        seeds = count(0, 10)
        for link in links:
            name = _shape(lab, link)
            for load, rate, least, usual in (
                ("prefill of 256", prefill_rate, 1.6, ROUNDS),
                ("prefill of 4,000", partial(prefill_rate, tokens=4000), 1.7, LONG_ROUNDS),
                ("decode", decode_rate, 1.0, ROUNDS),
                ("16 clients", throughput, 1.6, ROUNDS),
            ):
                alone, both = take_turns(targets, rounds or usual, rate, next(seeds))
                target = AtLeast(least) if (link, carrier) == ("unshaped", "network") else None
                yield Figure(f"{format.name}: {load}, one rank", alone, "tokens/s")
                yield Figure(f"  two, by {carrier}, {name}", ratios(both, alone), "x", 2, target)


def _shape(lab: Lab, link: str) -> str:
    """Returns what the link has become. A kernel without netem can limit only its rate."""
    rate, delay = LINKS[link]
    if delay and all(lab.shape(name, rate, delay) for name in PAIR):
        return f"{rate} and {delay}"
    if not all(lab.shape(name, rate) for name in PAIR):
        raise HeadwayError("this kernel cannot shape a link")
    return f"{rate} with NO delay" if delay else link


def _start(lab: Lab, cluster: Cluster, model: Path, names: list[str], flags: list[str]) -> Target:
    peers = ",".join(f"{lab.addresses[name]}:50200" for name in names)
    for rank, (name, core) in enumerate(zip(names, sorted(os.sched_getaffinity(0)), strict=False)):
        host = lab.on(name, "taskset", "--cpu-list", str(core))
        place = ("--rank", rank, *OPEN)
        cluster.start("worker", model, *place, "--peers", peers, *POOL, *flags, **host)
        cluster.start("scheduler", *place, "--speculate", "off", **host)
    schedulers = ",".join(f"{lab.addresses[name]}:50100" for name in names)
    ports = ("--grpc-port", cluster.port(), "--http-port", cluster.port())
    router = cluster.start("router", model, "--schedulers", schedulers, *ports, **lab.on("routers"))
    front = Front(router).wait_ready(len(names))
    front.client.close()
    target = Target(url=front.url, label=names[0])
    for traffic in WARM_UP, at_once(len(names), 4000, 1, 1001), at_once(1, 1000, 1, 1002):
        turn(target, traffic)
    return target
