"""Ends a worker whose forward pass has hung. Pings cannot tell, since other threads answer them."""

import faulthandler
import time

from headway.common.errors import HeadwayError
from headway.engine.exchange.channels import PeerChannels

CHECKS = 8  # Within the limit. It counts checks and not seconds, since it may be suspended itself.


class Watchdog:
    """A pass makes progress when it ends a layer, or waits for a peer: that one has its own."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._progress = 0
        self.channels: PeerChannels | None = None  # Of the pass, while there is one.

    def note_progress(self) -> None:
        self._progress += 1

    def watch(self) -> None:
        """Raises HeadwayError once a pass has hung."""
        idle_checks = 0
        while idle_checks < CHECKS:
            # A hang that holds the interpreter's lock stops this thread too, but not this timer.
            faulthandler.dump_traceback_later(2 * self._seconds, exit=True)
            progress = self._progress
            time.sleep(self._seconds / CHECKS)
            channels = self.channels
            stalled = channels and not channels.is_waiting and self._progress == progress
            idle_checks = idle_checks + 1 if stalled else 0
        faulthandler.dump_traceback()
        cause = f"a forward pass ended no layer in {self._seconds:g} s (--stall-seconds)"
        raise HeadwayError(cause)
