"""A router has two ports. These tell a user who gave the other one what a command wants."""

import re

from headway.client import DEFAULT_ADDRESS
from headway.common.errors import HeadwayError

WANTS_GRPC = f"--address wants the router's gRPC port as HOST:PORT, such as {DEFAULT_ADDRESS}"
WANTS_HTTP = "--url wants the HTTP port, such as http://127.0.0.1:8000, and not the gRPC port"

# What gRPC says of a server of HTTP/1.1, without TLS and with it.
_HTTP_ANSWERED = re.compile("http1.x server|Expected SETTINGS frame|ALPN")
# What http.client and httpx say of a gRPC server, which sends a binary frame and hangs up.
_GRPC_ANSWERED = re.compile(
    "BadStatusLine|RemoteDisconnected|ConnectionResetError|RemoteProtocolError|ReadError"
    "|APPLICATION_PROTOCOL|UNEXPECTED_EOF"
)


def refuse_url(address: str) -> str:
    """gRPC's own forms, such as dns:///HOST:PORT and unix:PATH, pass."""
    if re.match(r"\s*(https?|grpcs?)://|[\w.-]+:\d+/", address, re.IGNORECASE):
        raise HeadwayError(f"{WANTS_GRPC}, and not a URL")
    return address


def grpc_hint(cause: str) -> str:
    return f"that is an HTTP port, but {WANTS_GRPC}" if _HTTP_ANSWERED.search(cause) else ""


def http_hint(cause: str) -> str:
    """`cause` has the name of the exception."""
    found = _GRPC_ANSWERED.search(cause)
    return f"no HTTP/1.1 answer came ({found[0]}); {WANTS_HTTP}" if found else ""
