from dataclasses import dataclass
from typing import Literal

from headway.common.options import option

MESH_NAME = "headway"
MIN_DRAIN_SECONDS = 0.25


@dataclass(frozen=True)
class Fetching:
    """Which files of a model are served."""

    revision: str | None = option(
        None, "The model's branch, tag or commit on Hugging Face. Default: main.", metavar="NAME"
    )
    tokenizer: str | None = option(
        None,
        "A Hugging Face name or a folder to take the tokenizer and the chat template from. "
        "Default: MODEL. The router and the workers need the same.",
        metavar="FILE",
    )


@dataclass(frozen=True)
class Links:
    """How every service keeps, guards and ends its connections to the others."""

    liveness_seconds: float = option(
        10.0, "A service that answers no ping for this long counts as dead.", min=1, max=3600
    )
    drain_seconds: float = option(
        30.0, "How long running requests may take to finish after SIGTERM.", min=0, max=86_400
    )
    mesh_cert: str | None = option(
        None,
        f"Turns on mutual TLS between services: a PEM certificate for the DNS name '{MESH_NAME}'.",
        metavar="FILE",
    )
    mesh_key: str | None = option(None, "The PEM key of --mesh-cert.", metavar="FILE")
    mesh_ca: str | None = option(
        None, "The PEM certificates that other services' must be signed by.", metavar="FILE"
    )
    trusted_network: bool = option(
        False,
        "Lets a scheduler or a worker listen beyond loopback with neither HEADWAY_MESH_SECRET nor "
        "mutual TLS. Whoever can reach it can then use the model and read cached prompts.",
    )

    @property
    def drain_timeout(self) -> float:
        """Never too short to tell the group and the routers that the stop is planned."""
        return max(self.drain_seconds, MIN_DRAIN_SECONDS)


@dataclass(frozen=True)
class Observing:
    """Logs and traces."""

    log_format: Literal["text", "json"] = option("text", "How log lines are written.")
    log_requests: bool = option(False, "Log a line for each request, without its text.")
    otlp_endpoint: str | None = option(
        None, "Send OpenTelemetry spans to this collector, over OTLP/gRPC.", metavar="URL"
    )
