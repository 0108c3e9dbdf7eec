"""The scheduler process: one stream to its worker, and one from each router."""

import asyncio
import gc
import logging
from typing import NoReturn

import grpc

from headway.common import rpc
from headway.common.duplex import converse
from headway.common.net import check_address
from headway.common.process import DETAIL
from headway.scheduler.rank import Rank
from headway.scheduler.service import SchedulerService
from headway.scheduler.settings import SchedulerPlace, Scheduling
from headway.v1.scheduler_pb2_grpc import add_SchedulerServicer_to_server
from headway.v1.worker_pb2 import AttachRequest, Batch
from headway.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

MAX_CALLS = 1024


async def run(place: SchedulerPlace, settings: Scheduling) -> None:
    check_address(place.worker, "--worker")
    rank = Rank(place, settings)
    server = grpc.aio.server(options=rpc.INTERNAL_SERVER, maximum_concurrent_rpcs=MAX_CALLS)
    add_SchedulerServicer_to_server(SchedulerService(rank), server)
    health = rpc.AsyncHealth(server, ["headway.v1.Scheduler"], lambda: rank.ready)
    rank.watchers.add(health.refresh)
    log.log(DETAIL, "listening on %s", rpc.listen(server, place.host, place.grpc_port))
    await server.start()
    gc.freeze()
    try:
        await _keep_worker(rank, place.worker)
    finally:
        await server.stop(None)


async def _keep_worker(rank: Rank, address: str) -> NoReturn:
    stub = WorkerStub(grpc.aio.insecure_channel(address, rpc.INTERNAL_CHANNEL))
    while True:
        outbox = asyncio.Queue[AttachRequest]()  # One batch at most.

        def send(batch: Batch, outbox: asyncio.Queue[AttachRequest] = outbox) -> None:
            outbox.put_nowait(AttachRequest(batch=batch))

        cause = await converse(stub.Attach(), outbox, lambda m: rank.on_worker_message(m, send))
        rank.leave_group(f"its worker at {address} is away: {cause}")
        await asyncio.sleep(rpc.REDIAL_SECONDS)
