from dataclasses import dataclass

from headway.client import DEFAULT_ADDRESS
from headway.common.options import option


@dataclass(frozen=True)
class Calling:
    """Which router to call, and how to sample. An API key comes from HEADWAY_API_KEY."""

    address: str = option(DEFAULT_ADDRESS, "The router's gRPC port.", metavar="HOST:PORT")
    tls: bool = option(False, "Use TLS, and trust the usual authorities.")
    ca_file: str | None = option(None, "Use TLS, and trust these certificates.", metavar="FILE")
    temperature: float = option(1.0, "0 is greedy.")
    seed: int | None = option(None, "Makes the result repeatable.")
