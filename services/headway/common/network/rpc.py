"""gRPC settings that every service shares."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import lru_cache
from types import ModuleType
from typing import Any, cast

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from headway.common.errors import HeadwayError
from headway.common.network import mesh_secret, tls
from headway.common.network.addresses import is_loopback, join_address, reserve
from headway.common.network.mesh_secret import AsyncGuard, Guard, ProvingChannel
from headway.common.network.refusals import Refusals
from headway.common.network.settings import MESH_NAME, Links

PUBLIC_MESSAGE_BYTES = 4 << 20
# gRPC itself refuses a longer request, with the code of a full queue. Up to here the router can.
READ_MESSAGE_BYTES = 2 * PUBLIC_MESSAGE_BYTES
INTERNAL_MESSAGE_BYTES = 256 << 20
REDIAL_SECONDS = 0.25
KEPT_CHANNELS = 256
MAX_CALLS = 16_384  # On each public port.
UPLOAD_SECONDS = 60

Options = list[tuple[str, int | str]]


def _keepalive(every_ms: int, timeout_ms: int) -> Options:
    return [
        ("grpc.keepalive_time_ms", every_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


_SERVER: Options = [
    ("grpc.so_reuseport", 0),  # By default gRPC would share a taken port without a word.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
]
PUBLIC_SERVER: Options = [
    *_SERVER,
    *_keepalive(60_000, 20_000),
    ("grpc.max_receive_message_length", READ_MESSAGE_BYTES),
    # By default, gRPC drops calls at random once 1,000 have yet to be taken up, or after 30 s.
    ("grpc.server.max_pending_requests", MAX_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 300),
    # A client may send only this much of a request until the router reads it.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 10),
    # gRPC cannot close an idle connection to make room for a new one, so it closes them early.
    ("grpc.server_handshake_timeout_ms", 5_000),
    ("grpc.max_connection_idle_ms", 30_000),
]


class Network:
    """Servers and channels between the services."""

    def __init__(self, links: Links) -> None:
        # Pings are answered by gRPC's own threads: a busy process passes, a frozen one fails.
        self.liveness_seconds = links.liveness_seconds
        liveness_ms = round(1000 * links.liveness_seconds)
        shared: Options = [
            *_keepalive(liveness_ms // 2, liveness_ms // 2),
            ("grpc.max_receive_message_length", INTERNAL_MESSAGE_BYTES),
        ]
        self._server_options = [*_SERVER, *shared]
        self._channel_options: Options = [
            *shared,
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
            ("grpc.min_reconnect_backoff_ms", liveness_ms),  # In truth, the limit on connecting.
            ("grpc.dns_min_time_between_resolutions_ms", 1000),  # A new pod has a new address.
        ]
        self.identity = tls.identity("--mesh", links.mesh_cert, links.mesh_key, links.mesh_ca)
        if (self.identity is None) != (links.mesh_ca is None):
            raise HeadwayError("--mesh-cert, --mesh-key and --mesh-ca go together")
        if self.identity is not None:
            # Services are dialled by changing addresses, so all certificates bear one name.
            self._channel_options.append(("grpc.ssl_target_name_override", MESH_NAME))
        self._secret = mesh_secret.read_secret()
        self._is_trusted = links.trusted_network
        self.refusals = Refusals()
        # A channel that is dropped closes once its calls have ended.
        self._kept = lru_cache(KEPT_CHANNELS)(lambda address, identity: self.channel(address))

    def check_host(self, host: str) -> None:
        """Refuses to let anybody who can reach this host read prompts and KV blocks."""
        if not (self._secret or self.identity or self._is_trusted or is_loopback(host)):
            raise HeadwayError(
                f"--host {host} is beyond loopback: set {mesh_secret.VARIABLE} on every service, "
                "or use mutual TLS (--mesh-cert), or pass --trusted-network"
            )

    def server(self, calls: int) -> grpc.Server:
        return grpc.server(
            ThreadPoolExecutor(calls),
            interceptors=[Guard(self._secret, self.refusals)] if self._secret else [],
            options=self._server_options,
            maximum_concurrent_rpcs=calls,
        )

    def async_server(self, calls: int) -> grpc.aio.Server:
        return grpc.aio.server(
            interceptors=[AsyncGuard(self._secret, self.refusals)] if self._secret else [],
            options=self._server_options,
            maximum_concurrent_rpcs=calls,
        )

    def listen(self, server: grpc.Server | grpc.aio.Server, host: str, port: int) -> str:
        credentials = tls.server_credentials(self.identity) if self.identity else None
        return listen(server, host, port, credentials)

    def channel(self, address: str) -> grpc.Channel:
        """A channel keeps the certificate that it began with, so each dial needs a new one."""
        return cast(grpc.Channel, self._open(grpc, address))

    @asynccontextmanager
    async def async_channel(self, address: str) -> AsyncIterator[grpc.aio.Channel]:
        """The same for asyncio."""
        channel = self._open(grpc.aio, address)
        try:
            yield channel
        finally:
            await channel.close()

    def kept_channel(self, address: str) -> grpc.Channel:
        """For short calls. It is the same one until the certificate changes."""
        return self._kept(address, self.identity and self.identity.current())

    def _open(self, api: ModuleType, address: str) -> Any:
        if self.identity is None:
            channel = api.insecure_channel(address, self._channel_options)
        else:
            now = self.identity.current()
            credentials = grpc.ssl_channel_credentials(now.authorities, now.key, now.certificate)
            channel = api.secure_channel(address, credentials, self._channel_options)
        return ProvingChannel(channel, self._secret) if self._secret else channel


def listen(
    server: grpc.Server | grpc.aio.Server,
    host: str,
    port: int,
    credentials: grpc.ServerCredentials | None,
) -> str:
    """Adds the port and returns its address. Binding it first gives an error with the cause."""
    with reserve(host, port) as held:
        address = join_address(*held.getsockname()[:2])
        try:
            if credentials is None:
                server.add_insecure_port(address)
            else:
                server.add_secure_port(address, credentials)
        except RuntimeError:
            raise HeadwayError(f"cannot listen on {address}") from None
    return address


class Health:
    """Adds health checking and reflection to a server of either kind. It starts as NOT_SERVING."""

    def __init__(self, server: grpc.Server | grpc.aio.Server, services: list[str]) -> None:
        self._names = ["", *services]
        self._is_async = isinstance(server, grpc.aio.Server)
        self._servicer: Any = (health.aio if self._is_async else health).HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)
        names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        self._shown: int | None = None
        self._showing: asyncio.Task[None] | None = None
        self.set(serving=False)

    def set(self, *, serving: bool) -> None:
        self._status = HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
        if not self._is_async:
            for name in self._names:
                self._servicer.set(name, self._status)
        elif self._status != self._shown and (self._showing is None or self._showing.done()):
            self._showing = asyncio.create_task(self._show())

    async def _show(self) -> None:
        while self._status != self._shown:
            self._shown = self._status
            for name in self._names:
                await self._servicer.set(name, self._shown)
