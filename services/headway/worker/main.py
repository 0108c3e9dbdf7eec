"""The worker process: a `Worker`, with its probes and its signals."""

import gc
import logging
import os
import signal
from contextlib import suppress
from queue import Empty, SimpleQueue

from headway.common.host import numa
from headway.common.host.resources import raise_file_limit
from headway.common.network import mesh_secret, rpc, tls
from headway.common.network.addresses import is_loopback
from headway.common.network.settings import Links
from headway.common.service.probes import Probes
from headway.common.service.process import report
from headway.common.steps.cost import StepCost
from headway.engine.settings import Compute, check_exchange
from headway.worker.settings import Storing, WorkerPlace
from headway.worker.worker import Worker

log = logging.getLogger(__name__)

SIGNAL_SECONDS = 0.5
WANTED_FILES = 8192  # Each peer takes five.


def run(
    model: str, place: WorkerPlace, compute: Compute, storing: Storing, cost: StepCost, links: Links
) -> None:
    if place.cpus is not None:
        numa.confine(place.cpus)
    raise_file_limit(WANTED_FILES)
    check_exchange(compute, links)
    network = rpc.Network(links)
    worker = Worker(place, compute, network)
    network.check_host(place.host)
    if compute.exchange == "collective" and not (links.trusted_network or is_loopback(place.host)):
        log.warning(
            "the collective exchange is covered by neither %s nor --mesh-cert", mesh_secret.VARIABLE
        )
    tls.show_expiries(worker.metrics.registry, mesh=network.identity)
    probes = Probes(place.host, place.http_port, worker.metrics.registry)
    worker.start(model, storing, cost, probes.port)
    worker.threads.start(worker.watchdog.watch)
    gc.freeze()  # A full collection over Paddle's modules would stall a step.
    signal.signal(signal.SIGTERM, lambda *_: worker.threads.ending.put(None))
    probes.started = True
    probes.cause = lambda: network.refusals.explain(worker.shared.member.own_cause)
    report("started")
    if (failure := _wait(worker.threads.ending)) is not None:
        raise failure
    # A second one ends it at once. A container's first process gets no default for a signal.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    log.info("draining")
    worker.leave(links.drain_timeout)


def _wait(ending: SimpleQueue[Exception | None]) -> Exception | None:
    """Python handles signals on the main thread, which sleeps on if another thread caught one."""
    while True:
        with suppress(Empty):
            return ending.get(timeout=SIGNAL_SECONDS)
