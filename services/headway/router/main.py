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
from headway.common.process import DETAIL, on_sigterm, report, until_first
from headway.common.settings import Links
from headway.router.core import Router
from headway.router.grpc_api import InferenceService
from headway.router.http_api import make_app
from headway.router.metrics import RankCollector
from headway.router.settings import Discovery, Listening, Routing
from headway.router.vocabulary import Vocabulary
from headway.v1.inference_pb2_grpc import add_InferenceServicer_to_server

log = logging.getLogger(__name__)

MAX_CALLS = 16_384
FLUSH_SECONDS = 2  # For the last responses to leave.


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # Signals are for the process, not for one of its two servers.


async def run(
    model: str, listening: Listening, discovery: Discovery, routing: Routing, links: Links
) -> None:
    names = split_addresses(discovery.schedulers, "--schedulers")
    if not names:
        raise HeadwayError("--schedulers names no scheduler")
    network = rpc.Network(links)
    http_socket = reserve(listening.host, listening.http_port)
    http_socket.listen()
    router = Router(Vocabulary(model_files.fetch(model, weights=False)), routing, network)
    router.metrics.registry.register(RankCollector(router.mesh))

    server = grpc.aio.server(options=rpc.PUBLIC_SERVER, maximum_concurrent_rpcs=MAX_CALLS)
    add_InferenceServicer_to_server(InferenceService(router), server)
    health = rpc.AsyncHealth(server, ["headway.v1.Inference"], lambda: not router.cause)
    router.mesh.watchers += [health.refresh, lambda: _report_ranks(router)]
    grpc_address = rpc.listen(server, listening.host, listening.grpc_port, None)
    http = _HttpServer(
        uvicorn.Config(
            make_app(router),
            log_level="warning",
            lifespan="off",
            limit_concurrency=MAX_CALLS,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
    )
    await server.start()
    log.log(
        DETAIL, "gRPC on %s, HTTP on %s", grpc_address, join_address(*http_socket.getsockname()[:2])
    )
    gc.freeze()

    async def serve_until_drained() -> None:
        serving = asyncio.create_task(http.serve([http_socket]))
        terminated = on_sigterm()
        report("started")
        await terminated.wait()
        log.info("draining")
        await router.drain(links.drain_seconds)
        http.should_exit = True
        await asyncio.gather(serving, server.stop(FLUSH_SECONDS))

    try:
        await until_first(serve_until_drained(), router.mesh.run(names))
    finally:
        await server.stop(None)


def _report_ranks(router: Router) -> None:
    contexts = [link.status.max_model_len for link in router.mesh.ready]
    report("ranks", ready=len(contexts), context=max(contexts, default=0))
