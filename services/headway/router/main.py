"""The router process: the public ports, and one stream to each scheduler."""

import asyncio
import gc
import logging

import grpc

from headway.common.errors import HeadwayError
from headway.common.host.resources import raise_file_limit
from headway.common.model import model_files
from headway.common.network import rpc, tls
from headway.common.network.addresses import join_address, reserve, split_addresses
from headway.common.network.settings import Links
from headway.common.service.process import DETAIL, on_dismissal, on_sigterm, report, until_first
from headway.common.service.tracing import Tracer
from headway.router.api.connections import WANTED_FILES, Connections, connection_limits
from headway.router.api.grpc_call import Gate
from headway.router.api.grpc_services import SERVICES, add_services
from headway.router.api.http_app import make_app
from headway.router.api.http_server import FLUSH_SECONDS, HttpServer
from headway.router.api.security import Security
from headway.router.core import Router
from headway.router.memory import return_large_buffers
from headway.router.ranks.metrics import RankCollector
from headway.router.settings import Discovery, Listening, Presenting, Routing
from headway.router.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

BACKLOG = 4096


async def run(
    model: str,
    listening: Listening,
    presenting: Presenting,
    discovery: Discovery,
    routing: Routing,
    links: Links,
    tracer: Tracer,
) -> None:
    names = split_addresses(discovery.schedulers, "--schedulers")
    if not names:
        raise HeadwayError("--schedulers names no scheduler")
    served = presenting.names(model)
    http_limit, grpc_limit = connection_limits(raise_file_limit(WANTED_FILES))
    network, security = rpc.Network(links), Security(listening)
    http_socket = reserve(listening.host, listening.http_port)
    http_socket.listen(BACKLOG)
    folder = model_files.fetch(model, weights=False)
    vocabulary = Vocabulary(folder, presenting)
    return_large_buffers()
    router = Router(vocabulary, served, listening, routing, network, tracer, security.tenants)
    router.metrics.registry.register(RankCollector(router.mesh))
    tls.show_expiries(router.metrics.registry, public=security.identity, mesh=network.identity)

    server = grpc.aio.server(
        interceptors=[Gate(router)],
        options=[*rpc.PUBLIC_SERVER, ("grpc.max_allowed_incoming_connections", grpc_limit)],
        maximum_concurrent_rpcs=rpc.MAX_CALLS,
    )
    add_services(server, router)
    health = rpc.Health(server, SERVICES)
    router.mesh.watchers.append(lambda: health.set(serving=not router.cause))
    router.mesh.watchers.append(lambda: _report_ranks(router))
    credentials = tls.server_credentials(security.identity) if security.identity else None
    grpc_address = rpc.listen(server, listening.host, listening.grpc_port, credentials)
    connections = Connections(http_limit)
    app = make_app(router, security, connections)
    http = HttpServer(app, router, connections, security.identity)
    await server.start()
    _log_defaults(vocabulary)
    log.log(
        DETAIL, "gRPC on %s, HTTP on %s", grpc_address, join_address(*http_socket.getsockname()[:2])
    )
    gc.freeze()
    gc.set_threshold(20_000)  # One step of many streams would set off several collections.

    async def drain_when_told() -> None:
        terminated = on_sigterm()

        def fail_requests(cause: str) -> None:
            router.mesh.close(cause)
            terminated.set()

        on_dismissal(fail_requests)
        report("started")
        await terminated.wait()
        log.info("draining")
        await router.drain(links.drain_seconds)

    async def serve_until_drained() -> None:
        serving = asyncio.create_task(http.serve(sockets=[]))
        with http_socket:
            await until_first(http.accept(http_socket), drain_when_told())
        http.should_exit = True
        await asyncio.gather(serving, server.stop(FLUSH_SECONDS))

    try:
        await until_first(serve_until_drained(), router.mesh.run(names))
    finally:
        await server.stop(None)


def _log_defaults(vocabulary: Vocabulary) -> None:
    ends = [vocabulary.token_bytes(id).decode(errors="replace") for id in vocabulary.end_ids]
    defaults = ", ".join(f"{name} {value}" for name, value in vocabulary.defaults.items())
    log.info("end-of-text tokens: %s; sampling defaults of the model: %s", ends, defaults or "none")


def _report_ranks(router: Router) -> None:
    contexts = [link.info.max_model_len for link in router.mesh.ready]
    report("ranks", ready=len(contexts), context=max(contexts, default=0))
