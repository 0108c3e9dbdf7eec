"""Checks that a llama-server, of ik_llama.cpp or llama.cpp, is set up to be a fair peer."""

from contextlib import suppress
from typing import Any, NamedTuple

import httpx

from headway.common.errors import HeadwayError, first_line

SLOTS = 16  # Fewer would queue the 16 clients, and flatter Headway.
ANSWER_SECONDS, ERASE_SECONDS = 10, 1
ERASE_RETRIES = 5
# The server does not name its format, so it is told by the bits that a weight takes.
BITS = {"F16": (16, 17), "BF16": (16, 17), "Q8_0": (8.5, 9.5), "Q4_K_M": (4.5, 6.5)}


class Peer(NamedTuple):
    url: str
    weight_bytes: int
    slots: int

    def __str__(self) -> str:
        return f"{self.url}, {self.weight_bytes / 1e6:.0f} MB of weights, {self.slots} slots"

    def erase_slots(self) -> None:
        """What finished requests leave in them slows its attention: prefill by up to a half."""
        try:
            for slot in range(self.slots):
                self._erase(slot)
        except (httpx.HTTPError, ValueError) as error:
            cause = f"{self.url} does not erase its slots ({first_line(error)})"
            raise HeadwayError(f"{cause}: start it with --slot-save-path") from None

    def _erase(self, slot: int) -> None:
        """ik_llama.cpp now and then loses its answer."""
        path = f"slots/{slot}?action=erase"
        for _ in range(ERASE_RETRIES):
            with suppress(httpx.ReadTimeout):
                _ask("POST", self.url, path, ERASE_SECONDS)
                return
        _ask("POST", self.url, path, ERASE_SECONDS)


def find_peer(url: str, weights: str, least_slots: int = SLOTS) -> Peer:
    """`weights` is llama.cpp's name for the format that the peer must have loaded."""
    try:
        slots = int(_ask("GET", url, "props")["total_slots"])
        model = _ask("GET", url, "v1/models")["data"][0]["meta"]
        size = int(model["size"])
        bits = 8 * size / model["n_params"]
    except (
        httpx.HTTPError,
        httpx.InvalidURL,
        ValueError,
        LookupError,
        TypeError,
        ZeroDivisionError,
    ) as error:
        raise HeadwayError(f"{url} does not answer as a llama-server: {error!r}") from None
    least, most = BITS[weights]
    if not least <= bits <= most:
        raise HeadwayError(f"{url} has {bits:.1f} bits a weight, so its weights are not {weights}")
    if slots < least_slots:
        raise HeadwayError(f"{url} has {slots} slots: start it with --parallel {least_slots}")
    peer = Peer(url, size, slots)
    peer.erase_slots()
    return peer


def _ask(method: str, url: str, path: str, seconds: float = ANSWER_SECONDS) -> Any:
    address = f"{url.rstrip('/')}/{path}"
    response = httpx.request(method, address, timeout=seconds, trust_env=False)
    return response.raise_for_status().json()
