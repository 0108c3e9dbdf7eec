"""The worker process: check the model, meet the peers, load, and then serve its scheduler."""

import gc
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import NoReturn

import grpc

from headway.common import rpc
from headway.common.errors import HeadwayError
from headway.common.net import join_address, split_addresses
from headway.common.process import DETAIL
from headway.v1.exchange_pb2 import Hello
from headway.v1.exchange_pb2_grpc import add_ExchangeServicer_to_server
from headway.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from headway.worker.group import Group
from headway.worker.peers import Peers
from headway.worker.service import WorkerService
from headway.worker.settings import MAX_RANKS, Compute, WorkerPlace
from headway.worker.startup import Startup

log = logging.getLogger(__name__)

DEFAULT_PORT = 50200
SPARE_CALLS = 32  # Beyond one for each peer: the scheduler, health checks and reflection.


def run(model: str, place: WorkerPlace, compute: Compute) -> NoReturn:
    addresses = _group_addresses(place)
    startup = Startup(model, place.rank, addresses, compute)
    hello = Hello(
        rank=place.rank,
        ranks=len(addresses),
        fingerprint=startup.info.fingerprint,
        role=place.role or "",
        exchange=compute.exchange,
    )
    failures = SimpleQueue[Exception]()  # From other threads. The first ends the worker.
    server, service = _serve(place, addresses, hello, failures.put)

    def check() -> None:
        if not failures.empty():  # A refused handshake need not wait for the whole model.
            raise failures.get()

    runner = startup.load(check)
    gc.freeze()  # A full collection over Paddle's modules would stall a step.
    service.open(startup.info, runner.run)
    try:
        raise failures.get()
    finally:
        server.stop(None)


def _group_addresses(place: WorkerPlace) -> list[str]:
    addresses = split_addresses(place.peers, "--peers")
    addresses = addresses or [join_address(place.host, place.grpc_port or DEFAULT_PORT)]
    if len(addresses) > MAX_RANKS:
        raise HeadwayError(f"--peers names {len(addresses)} workers; the limit is {MAX_RANKS}")
    if place.rank >= len(addresses):
        raise HeadwayError(
            f"--rank {place.rank} is outside a group of {len(addresses)}: "
            "--peers must list every worker, this one included"
        )
    return addresses


def _serve(
    place: WorkerPlace, addresses: list[str], hello: Hello, fail: Callable[[Exception], None]
) -> tuple[grpc.Server, WorkerService]:
    calls = len(addresses) + SPARE_CALLS
    server = grpc.server(
        ThreadPoolExecutor(calls), options=rpc.INTERNAL_SERVER, maximum_concurrent_rpcs=calls
    )
    health = rpc.Health(server, ["headway.v1.Worker", "headway.v1.Exchange"])
    group = Group(hello.rank, hello.ranks, lambda whole: health.set(serving=whole))
    service, peers = WorkerService(group, fail), Peers(group, hello, addresses, fail)
    add_WorkerServicer_to_server(service, server)
    add_ExchangeServicer_to_server(peers, server)
    port = place.grpc_port or int(addresses[hello.rank].rpartition(":")[2])
    log.log(DETAIL, "listening on %s", rpc.listen(server, place.host, port))
    server.start()
    peers.dial_lower_ranks()
    return server, service
