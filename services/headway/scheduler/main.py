"""The scheduler process: two streams to its worker, and one from each router."""

import asyncio
import dataclasses
import gc
import logging
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import grpc

from headway.common.network import rpc, tls
from headway.common.network.addresses import check_address
from headway.common.network.duplex import run_stream, write_from
from headway.common.network.settings import Links
from headway.common.service.probes import Probes
from headway.common.service.process import DETAIL, on_sigterm, report, until_first
from headway.common.service.tracing import Tracer
from headway.scheduler.rank import Rank, WorkerLink
from headway.scheduler.service import SchedulerService
from headway.scheduler.settings import SchedulerPlace, Scheduling
from headway.scheduler.telemetry import Telemetry
from headway.v1.scheduler_pb2_grpc import add_SchedulerServicer_to_server
from headway.v1.worker_pb2 import AttachRequest, CommandRequest, DrainRequest
from headway.v1.worker_pb2_grpc import WorkerStub

if TYPE_CHECKING:
    from headway.v1.worker_pb2_grpc import WorkerAsyncStub

log = logging.getLogger(__name__)

MAX_CALLS = 1024
FLUSH_SECONDS = 2.0  # For the last outputs to leave. A router replays any that do not.


async def run(place: SchedulerPlace, settings: Scheduling, links: Links, tracer: Tracer) -> None:
    network, telemetry = rpc.Network(links), Telemetry(place, tracer)
    network.check_host(place.host)
    check_address(place.worker, "--worker")
    tls.show_expiries(telemetry.registry, mesh=network.identity)
    probes = Probes(place.host, place.http_port, telemetry.registry)
    rank = Rank(dataclasses.replace(place, http_port=probes.port), settings, telemetry)
    server = network.async_server(MAX_CALLS)
    add_SchedulerServicer_to_server(service := SchedulerService(rank), server)
    health = rpc.Health(server, ["headway.v1.Scheduler"])
    rank.watchers.add(lambda: health.set(serving=not rank.cause))
    log.log(DETAIL, "listening on %s", network.listen(server, place.host, place.grpc_port))
    await server.start()
    probes.started = True
    probes.cause = lambda: rank.cause
    gc.freeze()
    try:
        await until_first(
            _keep_worker(rank, network, place.worker),
            _drain(rank, network, place.worker, links.drain_timeout),
        )
    finally:
        service.close()
        await server.stop(FLUSH_SECONDS)


async def _drain(rank: Rank, network: rpc.Network, address: str, seconds: float) -> None:
    terminated = on_sigterm()
    report("started")
    await terminated.wait()
    log.info("draining")
    rank.close()
    if rank.session:
        async with network.async_channel(address) as channel:
            with suppress(grpc.RpcError):  # Routers move whatever is left.
                await WorkerStub(channel).Drain(DrainRequest(session=rank.session), timeout=seconds)


async def _keep_worker(rank: Rank, network: rpc.Network, address: str) -> NoReturn:
    while True:
        async with network.async_channel(address) as channel:
            cause = await _attach(rank, WorkerStub(channel))
            rank.lose_worker(f"its worker at {address} is away: {cause}")
        await asyncio.sleep(rpc.REDIAL_SECONDS)


async def _attach(rank: Rank, worker: "WorkerAsyncStub") -> str:
    """Serves the worker until either stream ends, and returns why."""
    batches = asyncio.Queue[AttachRequest]()  # One at most.
    commands = asyncio.Queue[CommandRequest]()  # A few for each request, at most.
    link = WorkerLink(lambda b: batches.put_nowait(AttachRequest(batch=b)), commands.put_nowait)

    async def command() -> str:
        first = await commands.get()  # Many ranks never need this stream.
        call = worker.Command()
        try:
            with suppress(grpc.RpcError, asyncio.InvalidStateError):
                await call.write(first)
                await until_first(write_from(commands, call.write), call.code())
        finally:
            call.cancel()
        return "its command stream ended"

    attach = run_stream(worker.Attach(), batches, lambda m: rank.on_worker_message(m, link))
    return await until_first(attach, command())
