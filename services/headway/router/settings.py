from dataclasses import dataclass
from typing import Literal

from headway.common.net import LOOPBACK
from headway.common.options import API_KEY, option


@dataclass(frozen=True)
class Listening:
    """The public ports."""

    host: str = option(LOOPBACK, "The address to listen on.")
    grpc_port: int = option(50051, "The gRPC port; 0 picks a free one.", min=0, max=65535)
    http_port: int = option(8000, "The HTTP port; 0 picks a free one.", min=0, max=65535)
    tls_cert: str | None = option(
        None, "Turns on TLS on both ports: a PEM certificate chain.", metavar="FILE"
    )
    tls_key: str | None = option(None, "The PEM key of --tls-cert.", metavar="FILE")
    api_key_file: str | None = option(
        None, f"Holds the key that clients must send. Or set {API_KEY}.", metavar="FILE"
    )


@dataclass(frozen=True)
class Presenting:
    """How the model appears to clients."""

    served_model_name: str | None = option(
        None, "The names that OpenAI clients may ask for. Default: MODEL.", metavar="NAME,..."
    )
    tool_format: Literal["auto", "granite", "hermes"] = option(
        "auto", "How the model writes tool calls. auto goes by its chat template."
    )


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
