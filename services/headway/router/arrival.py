"""What a front end knows of a request beside its content."""

import time
from collections.abc import Mapping
from typing import NamedTuple

MAX_TRACEPARENT_LENGTH = 128


class Arrival(NamedTuple):
    at: float  # By time.monotonic.
    traceparent: str

    @staticmethod
    def now(headers: Mapping[str, str | bytes]) -> "Arrival":
        traceparent = str(headers.get("traceparent", ""))
        return Arrival(time.monotonic(), traceparent[:MAX_TRACEPARENT_LENGTH])
