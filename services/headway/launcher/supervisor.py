"""Keeps the children running, and stops them."""

import asyncio
import signal
import time
from collections.abc import Callable

from headway.common.errors import HeadwayError
from headway.common.network.reloading import reload_on_sighup
from headway.common.service.process import until_first
from headway.launcher.child import Child
from headway.launcher.served_model import ServedModel

FIRST_BACK_OFF_SECONDS = 0.1
LONGEST_BACK_OFF_SECONDS = 10.0
STEADY_SECONDS = 120.0  # A child that has run this long has its restarts counted from 0 again.
DISMISSAL_SECONDS = 5.0  # For the router to tell its clients why the mesh stops.
MAX_CAUSE_LENGTH = 1000  # What clients are told must fit in gRPC's trailers.

_ADVICE = "restart `headway serve` to serve the new files"
_NOT_SERVING = "cannot serve without the lost worker's experts"


class Supervisor:
    def __init__(self, max_restarts: int, say: Callable[[str], None], model: ServedModel) -> None:
        self._model = model
        self._max_restarts = max_restarts
        self._say = say
        self._draining = False
        self._failure = ""  # Why it gave up.
        self._stop = asyncio.Event()
        self.has_served = False  # Until then, whatever stops a child would only stop it again.

    async def run(self, router: Child, ranks: list[Child]) -> None:
        """SIGTERM drains the router, and with it the mesh. SIGINT, or a second signal, does not."""
        loop = asyncio.get_running_loop()
        self._router = router
        self._workers = [child for child in ranks if child.service.arguments[0] == "worker"]

        def drain() -> None:
            loop.add_signal_handler(signal.SIGTERM, self._stop.set)
            self._draining = True
            router.signal(signal.SIGTERM)

        def reload() -> None:
            for child in (router, *ranks):
                child.reload()

        reload_on_sighup(reload)
        loop.add_signal_handler(signal.SIGINT, self._stop.set)
        loop.add_signal_handler(signal.SIGTERM, drain)
        loop.run_in_executor(None, self._model.remember)  # The children take longer to start.
        await until_first(
            self._dismiss_on_stop(router),
            self._keep(router, is_router=True),
            *(self._keep(child, is_router=False) for child in ranks),
        )
        if self._failure:
            raise HeadwayError(self._failure)

    async def _dismiss_on_stop(self, router: Child) -> None:
        """The router's exit ends the run sooner than this does."""
        await self._stop.wait()
        self._draining = True
        cause = f"the server is stopping: {self._failure or 'it was interrupted'}"
        if router.dismiss(cause[:MAX_CAUSE_LENGTH]):
            await asyncio.sleep(DISMISSAL_SECONDS)

    async def _give_up(self, failure: str) -> None:
        """Waits until the end of the run cancels it."""
        if not self._stop.is_set():
            self._failure = failure
            self._stop.set()
        await asyncio.Future()

    async def _keep(self, child: Child, *, is_router: bool) -> None:
        restarts = 0
        while not (is_router and self._draining):
            started = time.monotonic()
            stopped = f"the {child.service.name} stopped: {await child.run()}"
            if is_router and self._draining:
                break
            if not self.has_served:
                await self._give_up(stopped)
            if time.monotonic() - started >= STEADY_SECONDS:
                restarts = 0
            if restarts >= self._max_restarts:
                limit = f"gave up after {restarts} restarts (--max-restarts)"
                await self._give_up(f"{stopped}; {limit}")
            if child in self._workers:
                await self._wait_for_served_model(stopped)
            elif is_router and (change := await asyncio.to_thread(self._model.change)):
                await self._give_up(f"{stopped}; {change}: {_ADVICE}")
            pause = _back_off(restarts)
            restarts += 1
            self._say(f"headway: {stopped}; starting it again in {pause:g} s")
            await asyncio.sleep(pause)

    async def _wait_for_served_model(self, stopped: str) -> None:
        """Holds a worker back while it would load another model than the survivors have.

        A look at the files counts as a restart, but only while nothing is served."""
        looks, idle_looks, said = 0, 0, ""
        while change := await asyncio.to_thread(self._model.change):
            if not any(worker.is_running for worker in self._workers):
                await self._give_up(f"{stopped}; {change}: {_ADVICE}")
            # Never so soon that the router has yet to hear of the loss.
            await asyncio.sleep(max(1.0, _back_off(looks)))
            looks += 1
            serving = self._router.reports.get("ranks", {}).get("ready", 0)
            idle_looks = 0 if serving else idle_looks + 1
            state = (
                f"{change}. The surviving workers still have the old model in memory, and "
                + (f"serve it (ready ranks: {serving})" if serving else _NOT_SERVING)
                + f". Put the old files back, or {_ADVICE}"
            )
            if idle_looks > self._max_restarts:
                await self._give_up(f"{stopped}; gave up waiting (--max-restarts): {change}")
            if state != said:
                self._say(f"headway: {stopped}; it is held back, because {state}")
            said = state


def _back_off(restarts: int) -> float:
    return float(min(FIRST_BACK_OFF_SECONDS * 2 ** min(restarts, 16), LONGEST_BACK_OFF_SECONDS))
