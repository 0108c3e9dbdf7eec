"""Lets a busy router send several of a stream's tokens in one message."""

import asyncio
from collections.abc import Callable

NEXT_STEP_SECONDS = 0.002
MAX_COALESCED_STEPS = 8


class Coalescer:
    """Delays waking many streams.

    Writing to many streams takes longer than a quick step. Before the writing starts, the steps
    that have ended meanwhile get a moment to arrive. First tokens do not come through here.
    """

    def __init__(self) -> None:
        self._wakers: set[Callable[[], None]] = set()
        self._timer: asyncio.Handle | None = None
        self._steps = 0

    def add(self, wake: Callable[[], None]) -> None:
        self._wakers.add(wake)

    def wait_for_more(self) -> None:
        self._steps += 1
        if self._timer is not None:
            self._timer.cancel()
        # The loop's clock stands still until its next turn, so the pause starts from there.
        self._timer = asyncio.get_running_loop().call_soon(self._pause)

    def _pause(self) -> None:
        seconds = NEXT_STEP_SECONDS if self._steps < MAX_COALESCED_STEPS else 0
        self._timer = asyncio.get_running_loop().call_later(seconds, self._wake)

    def _wake(self) -> None:
        for wake in self._wakers:
            wake()
        self._wakers.clear()
        self._timer = None
        self._steps = 0
