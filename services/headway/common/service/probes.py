"""The HTTP port of a scheduler or a worker: probes and metrics. It has no key and no TLS."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import ThreadingHTTPServer
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, MetricsHandler

from headway.common.network.addresses import reserve

MAX_CONNECTIONS = 32
REQUEST_SECONDS = 10


def seconds_buckets(low: int, high: int, steps: int) -> list[float]:
    """From 10^low to 10^high, with this many steps to each power of ten."""
    return [float(f"{10 ** (step / steps):.3g}") for step in range(low * steps, high * steps + 1)]


def new_registry() -> CollectorRegistry:
    prometheus_client.disable_created_metrics()
    return CollectorRegistry(auto_describe=True)


class Probes(ThreadingHTTPServer):
    """/health: the process is alive. /started: it has loaded. /ready: it takes work now."""

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        held = reserve(host, port)
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = held
        self.port = int(held.getsockname()[1])
        self.registry = registry
        self.started = False
        self.cause: Callable[[], str] = lambda: "it is starting"  # Why it is not ready.
        self._permits = threading.Semaphore(MAX_CONNECTIONS)
        self._connections: list[socket.socket] = []  # The oldest first.
        held.listen(socket.SOMAXCONN)
        threading.Thread(target=self.serve_forever, args=(3600,), daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """An answer takes a moment, so the oldest connection is an idle one, and gives way."""
        if not self._permits.acquire(blocking=False):
            with suppress(IndexError, OSError):  # It has just left.
                self._connections[0].shutdown(socket.SHUT_RDWR)
            self._permits.acquire()
        self._connections.append(request)
        return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with suppress(OSError):
                super().finish_request(request, client_address)
        finally:
            self._connections.remove(request)
            self._permits.release()


class _Handler(MetricsHandler):
    server: Probes
    timeout = REQUEST_SECONDS

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                self.registry = self.server.registry
                super().do_GET()
            case "/health":
                self._verdict("")
            case "/started":
                self._verdict("" if self.server.started else "it is loading")
            case "/ready":
                self._verdict(self.server.cause())
            case _:
                self.send_error(404)

    def _verdict(self, cause: str) -> None:
        self.send_response(503 if cause else 200)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{cause or 'ok'}\n".encode())
