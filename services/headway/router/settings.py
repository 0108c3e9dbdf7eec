import re
from dataclasses import dataclass
from typing import Literal

from headway.common.errors import HeadwayError
from headway.common.network.addresses import LOOPBACK
from headway.common.options import API_KEY, option

ToolFormatName = Literal[
    "auto",
    "granite",
    "hermes",
    "llama",
    "mistral",
    "qwen-xml",
    "glm",
    "deepseek",
    "kimi",
    "harmony",
]
PrefixSharing = Literal["user", "tenant", "all"]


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
        None,
        f"Holds the key that clients must send, or several, one a line. Or set {API_KEY}.",
        metavar="FILE",
    )
    tenants: str | None = option(
        None, "A TOML file of tenants, each with its own keys, share and cache.", metavar="FILE"
    )
    no_api_key: bool = option(False, "Listen beyond loopback even with no key.")
    share_prefixes: PrefixSharing = option(
        "user",
        "Who may hit one another's cached prefixes. user divides a tenant by the end user and the "
        "fairness header that a request names, if any.",
    )
    allowed_hosts: str = option(
        "",
        "More names that a server with no key answers to, besides loopback's. * stands for any "
        "text.",
        metavar="NAME,...",
    )
    allowed_origins: str = option(
        "", "Web pages that may call the HTTP port, or * for all.", metavar="ORIGIN,..."
    )
    request_memory_mib: int = option(
        512,
        "The router's memory for uploads, requests, gathered replies and unread streams.",
        min=16,
        max=1 << 20,
    )
    unread_seconds: float = option(
        60.0, "A call is ended if its client reads nothing for this long.", min=0.1, max=86_400
    )

    def hosts(self) -> list[str]:
        """Without their ports."""
        names = []
        for given in filter(None, map(str.strip, self.allowed_hosts.lower().split(","))):
            if not (match := re.fullmatch(r"([a-z0-9*._-]+?)\.?(:\d+)?", given)):
                example = "such as llm.example.com"
                raise HeadwayError(f"--allowed-hosts: {given!r} is not a host's name, {example}")
            names.append(match[1])
        return names

    def origins(self) -> list[str]:
        """vLLM's form, a JSON list, is taken too."""
        given = re.sub(r"^\[(.*)\]$", r"\1", self.allowed_origins.strip())
        origins = [item.strip(' "').rstrip("/").lower() for item in given.split(",")]
        for origin in origins:
            if not re.fullmatch(r"\*?|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                example = "such as https://example.com:8443"
                raise HeadwayError(f"--allowed-origins: {origin!r} is not an origin, {example}")
        return list(filter(None, origins))


@dataclass(frozen=True)
class Presenting:
    """How the model appears to clients."""

    served_model_name: str | None = option(
        None, "The names that OpenAI clients may ask for. Default: MODEL.", metavar="NAME,..."
    )
    tool_format: ToolFormatName = option(
        "auto", "How the model writes tool calls. auto goes by its chat template."
    )
    reasoning_format: Literal["auto", "none", "think", "mistral", "seed", "harmony"] = option(
        "auto", "How the model marks a thought. auto goes by its chat template."
    )
    chat_template: str | None = option(
        None, "In place of the model's: a Jinja file, or a template of one line.", metavar="FILE"
    )
    allowed_special_tokens: str = option(
        "",
        "Special tokens that messages may hold. Any other is read as ordinary text.",
        metavar="TOKEN,...",
    )
    no_generation_config: bool = option(
        False, "Take no sampling defaults from the model's generation_config.json."
    )

    def names(self, model: str) -> list[str]:
        """The served names, without empty ones and repeats."""
        given = self.served_model_name or model
        names = list(dict.fromkeys(filter(None, map(str.strip, given.split(",")))))
        if not names or not all(name.isprintable() for name in names):
            raise HeadwayError(f"--served-model-name: {given!r} is not a list of printable names")
        return names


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
