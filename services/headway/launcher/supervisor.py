"""Keeps the children running, and stops them."""

import asyncio
import signal
import time
from collections.abc import Callable

from headway.common.errors import HeadwayError
from headway.common.process import until_first
from headway.launcher.child import Child

FIRST_BACK_OFF_SECONDS = 0.1
LONGEST_BACK_OFF_SECONDS = 10.0
STEADY_SECONDS = 120.0  # A child that has run this long starts with a clean slate.


class Supervisor:
    def __init__(self, max_restarts: int, say: Callable[[str], None]) -> None:
        self._max_restarts, self._say = max_restarts, say
        self._draining = False
        self.has_served = False  # Until then, whatever stops a child would only stop it again.

    async def run(self, router: Child, ranks: list[Child]) -> None:
        """SIGTERM drains the router, and with it the mesh. SIGINT, or a second signal, does not."""
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def drain() -> None:
            loop.add_signal_handler(signal.SIGTERM, stop.set)
            self._draining = True
            router.signal(signal.SIGTERM)

        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(signal.SIGTERM, drain)
        await until_first(stop.wait(), *(self._keep(c, c is router) for c in [router, *ranks]))

    async def _keep(self, child: Child, is_router: bool) -> bool:
        restarts = 0
        while not (is_router and self._draining):
            started = time.monotonic()
            stopped = f"the {child.service.name} stopped: {await child.run()}"
            if is_router and self._draining:
                break
            if not self.has_served:
                raise HeadwayError(stopped)
            if time.monotonic() - started >= STEADY_SECONDS:
                restarts = 0
            if restarts >= self._max_restarts:
                raise HeadwayError(f"{stopped}; gave up after {restarts} restarts (--max-restarts)")
            pause = min(FIRST_BACK_OFF_SECONDS * 2 ** min(restarts, 16), LONGEST_BACK_OFF_SECONDS)
            restarts += 1
            self._say(f"headway: {stopped}; starting it again in {pause:g} s")
            await asyncio.sleep(pause)
        return True
