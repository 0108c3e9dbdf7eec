"""The router process: the public ports, and one stream to each scheduler."""

import asyncio
import gc
import logging
from collections.abc import Generator
from contextlib import contextmanager

import grpc
import uvicorn

from headway.common import model_files, rpc
from headway.common.errors import HeadwayError
from headway.common.net import join_address, reserve, split_addresses
from headway.common.process import DETAIL, report
from headway.router.core import Router
from headway.router.grpc_api import InferenceService
from headway.router.http_api import make_app
from headway.router.metrics import RankCollector
from headway.router.settings import Listening, Routing
from headway.router.vocabulary import Vocabulary
from headway.v1.inference_pb2_grpc import add_InferenceServicer_to_server

log = logging.getLogger(__name__)

MAX_CALLS = 16_384


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # Signals are for the process, not for one of its two servers.


async def run(model: str, listening: Listening, routing: Routing) -> None:
    schedulers = split_addresses(routing.schedulers, "--schedulers")
    if not schedulers:
        raise HeadwayError("--schedulers names no scheduler")
    http_socket = reserve(listening.host, listening.http_port)
    http_socket.listen()
    router = Router(Vocabulary(model_files.fetch(model, weights=False)), schedulers)
    router.metrics.registry.register(
        RankCollector(lambda: [link.status for link in router.links if link.status is not None])
    )

    server = grpc.aio.server(options=rpc.PUBLIC_SERVER, maximum_concurrent_rpcs=MAX_CALLS)
    add_InferenceServicer_to_server(InferenceService(router), server)
    health = rpc.AsyncHealth(server, ["headway.v1.Inference"], lambda: router.ready)
    router.watchers.append(health.refresh)
    router.watchers.append(lambda: _report_ranks(router))
    grpc_address = rpc.listen(server, listening.host, listening.grpc_port)
    http = _HttpServer(
        uvicorn.Config(
            make_app(router), log_level="warning", lifespan="off", limit_concurrency=MAX_CALLS
        )
    )
    await server.start()
    log.log(
        DETAIL, "gRPC on %s, HTTP on %s", grpc_address, join_address(*http_socket.getsockname()[:2])
    )
    gc.freeze()
    try:
        await asyncio.gather(http.serve([http_socket]), *(link.run() for link in router.links))
    finally:
        await server.stop(None)


def _report_ranks(router: Router) -> None:
    contexts = [link.status.max_model_len for link in router.links if link.ready and link.status]
    report("ranks", ready=len(contexts), context=max(contexts, default=0))
