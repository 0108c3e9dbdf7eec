from dataclasses import dataclass

from headway.client import DEFAULT_ADDRESS
from headway.common.options import option


@dataclass(frozen=True)
class Calling:
    """Which router to call, and how to sample. An API key comes from HEADWAY_API_KEY."""

    address: str = option(DEFAULT_ADDRESS, "The router's gRPC port.", metavar="HOST:PORT")
    tls: bool = option(False, "Use TLS, and trust the usual authorities.")
    ca_file: str | None = option(None, "Use TLS, and trust these certificates.", metavar="FILE")
    temperature: float | None = option(None, "0 is greedy. Default: the model's, or else 1.")
    seed: int | None = option(None, "Makes the result repeatable.")


@dataclass(frozen=True)
class Watching:
    """Which router to watch, and how."""

    url: str = option("http://127.0.0.1:8000", "The router's HTTP port.")
    ca_file: str | None = option(None, "Trust these certificates for https.", metavar="FILE")
    interval: float = option(1.0, "Seconds between readings.", min=0.1, max=3600)
    window: float = option(60.0, "Seconds that shares and percentiles cover.", min=1, max=600)
    once: bool = option(False, "Print one view, of everything since the router started.")
