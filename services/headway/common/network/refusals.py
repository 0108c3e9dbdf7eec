"""Links that were refused. A dialler tries several times a second, so each is rarely logged."""

import logging
import math
import threading
import time
from urllib.parse import unquote

import grpc

log = logging.getLogger(__name__)

LOG_SECONDS = 60.0  # Between two lines about the same fault.
RECENT_SECONDS = 10.0


def refusal(error: grpc.RpcError) -> str:
    """Why a call's credentials failed; empty if it ended for another cause."""
    details = error.details() or ""
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return details
    if "handshake" in details.lower() and "ssl" in details.lower():
        return f"the TLS handshake failed: {details.rpartition('last error: ')[2]}"
    return ""


class Refusals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._logged: dict[str, float] = {}  # When, by a key of which there are few.
        self._latest = ("", -math.inf)

    def as_server(self, peer: str, fault: str) -> None:
        """`peer` is as gRPC names it: ipv4:10.0.0.1:40312."""
        host = unquote(peer).partition(":")[2].rpartition(":")[0]
        self._note(fault, f"refused a call from {host}: {fault}")

    def as_dialler(self, address: str, error: grpc.RpcError) -> None:
        if fault := refusal(error):
            self._note(address, f"no link to {address}: {fault}")

    def explain(self, cause: str) -> str:
        """A cause of not being ready, with any recent refusal. None can make a service unready."""
        text, when = self._latest
        return f"{cause}; {text}" if cause and time.monotonic() - when < RECENT_SECONDS else cause

    def _note(self, key: str, text: str) -> None:
        with self._lock:
            self._latest = text, (now := time.monotonic())
            if now - self._logged.get(key, -math.inf) >= LOG_SECONDS:
                self._logged[key] = now
                log.error("%s", text)
