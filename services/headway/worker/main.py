"""The worker process: check the model, meet the peers, load, and then serve its scheduler."""

import gc
import logging
import os
import signal
import socket
from contextlib import suppress
from queue import Empty, SimpleQueue

from headway.common.errors import HeadwayError
from headway.common.host import numa
from headway.common.network import mesh_secret, rpc, tls
from headway.common.network.addresses import is_loopback, join_address, split_addresses
from headway.common.network.protocol import PROTOCOL_VERSION
from headway.common.network.settings import Links
from headway.common.service.probes import Probes
from headway.common.service.process import DETAIL, report
from headway.common.steps.cost import StepCost
from headway.common.steps.limits import MAX_RANKS
from headway.engine.emulated import EmulatedEngine, EmulatedStartup
from headway.engine.exchange.channels import PeerChannels
from headway.engine.settings import Compute
from headway.engine.startup import Startup
from headway.engine.step import Step
from headway.v1.batch_pb2 import ForwardComplete
from headway.v1.exchange_pb2 import Hello
from headway.v1.exchange_pb2_grpc import add_ExchangeServicer_to_server
from headway.v1.transfer_pb2_grpc import add_TransferServicer_to_server
from headway.v1.worker_pb2 import WorkerInfo
from headway.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from headway.worker.group.membership import Group
from headway.worker.group.peers import Peers
from headway.worker.group.placement.holdings import Holdings
from headway.worker.group.recent_load import RecentLoad
from headway.worker.kv.lending import MAX_COPIES, MAX_LOCATES
from headway.worker.kv.sharing import Sharing
from headway.worker.loader import Loader
from headway.worker.metrics import StepRecord, WorkerMetrics
from headway.worker.service import WorkerService
from headway.worker.settings import Storing, WorkerPlace
from headway.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

DEFAULT_PORT = 50200
SPARE_CALLS = 32  # The scheduler's calls, health checks and reflection.
SIGNAL_SECONDS = 0.5


def run(
    model: str, place: WorkerPlace, compute: Compute, storing: Storing, cost: StepCost, links: Links
) -> None:
    if place.cpus is not None:
        numa.confine(place.cpus)
    addresses, network = _group_addresses(place), rpc.Network(links)
    network.check_host(place.host)
    if compute.exchange == "collective" and not (links.trusted_network or is_loopback(place.host)):
        log.warning(
            "the collective exchange is covered by neither %s nor --mesh-cert", mesh_secret.VARIABLE
        )
    metrics = WorkerMetrics(place)
    metrics.registry.register(tls.ExpiryCollector(mesh=network.identity))
    probes = Probes(place.host, place.http_port, metrics.registry)
    startup = (
        EmulatedStartup(model, compute, cost)
        if compute.device == "emulated"
        else Startup(model, compute, place.rank, addresses)
    )
    info = WorkerInfo(fingerprint=startup.fingerprint, capacity=startup.capacity)
    info.address = addresses[place.rank]
    info.role = place.role or ""
    info.http_address = f"{info.address.rpartition(':')[0]}:{probes.port}"
    info.protocol_version = PROTOCOL_VERSION
    info.has_store = bool(storing.kv_cache_dir)
    hello = Hello(
        rank=place.rank,
        ranks=len(addresses),
        fingerprint=info.fingerprint,
        role=info.role,
        exchange=compute.exchange,
        redundant_experts=compute.redundant_experts,
        protocol_version=PROTOCOL_VERSION,
        max_step_tokens=info.capacity.max_step_tokens,
    )
    ending = SimpleQueue[Exception | None]()  # Another thread's failure, or None for SIGTERM.
    group = Group(hello.rank, hello.ranks, compute.redundant_experts)
    metrics.imbalance = lambda: group.imbalance
    peers = Peers(group, hello, addresses, network, ending.put)
    sharing = Sharing(group, info, storing, network, metrics.kv_transfer)
    service = WorkerService(group, sharing, ending.put)

    server = network.server(len(addresses) + MAX_COPIES + MAX_LOCATES + SPARE_CALLS)
    add_WorkerServicer_to_server(service, server)
    add_ExchangeServicer_to_server(peers, server)
    add_TransferServicer_to_server(sharing.lending, server)
    health = rpc.Health(server, [f"headway.v1.{n}" for n in ("Worker", "Exchange", "Transfer")])
    group.cause_watchers.append(lambda cause: health.set(serving=not cause))
    port = place.grpc_port or int(info.address.rpartition(":")[2])
    log.log(DETAIL, "listening on %s", network.listen(server, place.host, port))
    server.start()
    peers.dial_lower_ranks()

    def on_layer(
        done: int, total: int
    ) -> None:  # A refused handshake need not wait for the whole model.
        if not ending.empty() and (failure := ending.get()) is not None:
            raise failure
        report("loading", done=done, total=total)

    engine = startup.load(on_layer)
    group.session_watchers.append(engine.grammars.begin_session)
    if engine.connect:
        group.connect_each_epoch(engine.connect, ending.put)
    load = None
    if engine.moves_experts and compute.rebalance_seconds:
        load = RecentLoad(compute.rebalance_seconds, group.review)
    metrics.holdings = Holdings(*engine.room)
    if not engine.moves_experts:
        metrics.holdings.refuse("--exchange collective does not move experts")
    group.loaded(metrics.holdings, load)
    if engine.moves_experts and not isinstance(engine, EmulatedEngine):
        Loader(engine.source, engine.model, metrics, compute.stall_seconds).start(group, ending.put)
    metrics.counts = lambda: (engine.tokens_by_expert, engine.tokens_by_rank)

    def run_step(step: Step, channels: PeerChannels) -> ForwardComplete:
        with watchdog.watching(channels):
            result = engine.run(step, channels, watchdog.note_progress)
        if step.tokens:
            metrics.step(StepRecord.of(step.batch, result, engine.exchange_seconds))
            if load is not None:
                load.note_step(engine.tokens_by_expert)
        return result

    watchdog = Watchdog(compute.stall_seconds, ending.put)
    watchdog.start()
    gc.freeze()  # A full collection over Paddle's modules would stall a step.
    signal.signal(signal.SIGTERM, lambda *_: ending.put(None))
    sharing.transfers.attach(engine.kv)
    service.open(info, engine.grammars, run_step)
    probes.started = True
    probes.cause = lambda: network.refusals.explain(group.cause)
    report("started")
    if (failure := _wait(ending)) is not None:
        raise failure
    # A second one ends it at once. A container's first process gets no default for a signal.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    log.info("draining")
    group.leave(links.drain_timeout)


def _wait(ending: SimpleQueue[Exception | None]) -> Exception | None:
    """Python handles signals on the main thread, which sleeps on if another thread caught one."""
    while True:
        with suppress(Empty):
            return ending.get(timeout=SIGNAL_SECONDS)


def _group_addresses(place: WorkerPlace) -> list[str]:
    addresses = split_addresses(place.peers, "--peers")
    if place.ranks is not None and addresses and "{rank}" in addresses[-1]:
        *fixed, pattern = addresses
        further = [pattern.replace("{rank}", str(rank)) for rank in range(len(fixed), place.ranks)]
        addresses = fixed + further
    if place.ranks not in (None, len(addresses) or 1) or "{rank}" in "".join(addresses):
        raise HeadwayError("--peers must name every worker, or end with a {rank} for --ranks")
    if not addresses:  # Decode workers dial this address, so it cannot be a wildcard.
        host = socket.gethostname() if place.host in ("0.0.0.0", "::") else place.host
        addresses = [join_address(host, place.grpc_port or DEFAULT_PORT)]
    if len(addresses) > MAX_RANKS:
        raise HeadwayError(f"--peers names {len(addresses)} workers; the limit is {MAX_RANKS}")
    if place.rank >= len(addresses):
        raise HeadwayError(
            f"--rank {place.rank} is outside a group of {len(addresses)}: "
            "--peers must list every worker, this one included"
        )
    return addresses
