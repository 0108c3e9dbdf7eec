from dataclasses import dataclass

from headway.common.net import LOOPBACK
from headway.common.options import option


@dataclass(frozen=True)
class Listening:
    """The public ports."""

    host: str = option(LOOPBACK, "The address to listen on.")
    grpc_port: int = option(50051, "The gRPC port; 0 picks a free one.", min=0, max=65535)
    http_port: int = option(8000, "The HTTP port; 0 picks a free one.", min=0, max=65535)


@dataclass(frozen=True)
class Routing:
    """The ranks behind a router."""

    schedulers: str = option(
        "127.0.0.1:50100", "The schedulers to send requests to.", metavar="HOST:PORT,..."
    )
