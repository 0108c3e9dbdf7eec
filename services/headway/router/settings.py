from dataclasses import dataclass
from typing import Literal

from headway.common.net import LOOPBACK
from headway.common.options import option


@dataclass(frozen=True)
class Listening:
    """The public ports."""

    host: str = option(LOOPBACK, "The address to listen on.")
    grpc_port: int = option(50051, "The gRPC port; 0 picks a free one.", min=0, max=65535)
    http_port: int = option(8000, "The HTTP port; 0 picks a free one.", min=0, max=65535)


@dataclass(frozen=True)
class Discovery:
    """The ranks behind a router."""

    schedulers: str = option(
        "127.0.0.1:50100",
        "The schedulers to send requests to. A DNS name stands for all its addresses, "
        "and is resolved again every 2 s.",
        metavar="HOST:PORT,...",
    )


@dataclass(frozen=True)
class Routing:
    """Which rank gets a request."""

    routing: Literal["balanced", "round-robin"] = option(
        "balanced", "balanced weighs load, KV room and cached prefixes. round-robin is a baseline."
    )
    hold_seconds: float = option(
        60.0, "How long a request waits for a rank while none is ready.", min=0, max=86_400
    )
