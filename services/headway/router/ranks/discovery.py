"""The ranks behind a router: who is there, who is ready, and waiting until someone is."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import NoReturn

from grpc import StatusCode

from headway.common.errors import RequestError, first_line
from headway.common.network import rpc
from headway.common.network.addresses import resolve
from headway.common.service.process import DETAIL
from headway.router.ranks.held import Held
from headway.router.ranks.link import RankLink

log = logging.getLogger(__name__)

RESOLVE_SECONDS = 2.0
# Held requests wait for the rest of a group to report ready, or all would go to its first rank.
GATHER_SECONDS = 0.1
MAX_RANKS = 4096


class Mesh:
    def __init__(self, config_digest: str, network: rpc.Network) -> None:
        self._config_digest = config_digest
        self._network = network
        self._found: dict[str, list[str]] = {}  # The addresses that each name last stood for.
        self._runs: dict[str, asyncio.Task[NoReturn]] = {}
        self._change = asyncio.Event()
        self._closed: str | None = None  # Why it serves no more.
        self.links: dict[str, RankLink] = {}
        self.ready: list[RankLink] = []
        self.has_served = False
        self.held = Held()
        self.watchers: list[Callable[[], None]] = []  # Called when `ready` changes.

    @property
    def cause(self) -> str:
        """Why no rank is ready."""
        causes = [f"scheduler at {link.address}: {link.cause}" for link in self.links.values()]
        causes += [f"{name} has no address" for name, found in self._found.items() if not found]
        return f"no rank is ready ({'; '.join(causes[:4])})"

    @property
    def context(self) -> int:
        """The largest context limit of any rank, ready or not; 0 until one has answered."""
        links = list(self.links.values())  # Other threads ask too.
        return max((link.info.max_model_len for link in links), default=0)

    async def run(self, names: Iterable[str]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for name in names:
                tasks.create_task(self._follow(name, tasks))

    async def wait_for_change(self) -> None:
        if self._closed is None:
            await self._change.wait()
        if self._closed is not None:
            raise RequestError(StatusCode.UNAVAILABLE, self._closed)

    def close(self, cause: str) -> None:
        """Fails every request, running or held."""
        self._closed = cause
        self._changed()
        for link in self.links.values():
            link.fail_all(lambda _: RequestError(StatusCode.UNAVAILABLE, cause))

    async def _follow(self, name: str, tasks: asyncio.TaskGroup) -> NoReturn:
        """A scheduler that the name no longer stands for keeps the requests that it has."""
        self._found[name] = []
        while True:
            try:
                self._found[name] = await resolve(name)
            except OSError as error:  # A failing resolver is no reason to drop working ranks.
                log.log(DETAIL, "cannot resolve %s: %s", name, first_line(error))
            listed = self._listed()
            for address in self.links.keys() - listed:
                if not self.links[address].attempts:
                    log.info("scheduler at %s has left", address)
                    del self.links[address]
                    self._runs.pop(address).cancel()
            for address in sorted(listed - self.links.keys())[: MAX_RANKS - len(self.links)]:
                link = RankLink(address, self._config_digest, self._changed)
                self.links[address] = link
                self._runs[address] = tasks.create_task(link.run(self._network))
            self._changed()
            await asyncio.sleep(RESOLVE_SECONDS)

    def _listed(self) -> set[str]:
        return {address for found in self._found.values() for address in found}

    def _changed(self) -> None:
        listed = set() if self._closed else self._listed()
        ready = [link for link in self.links.values() if link.ready and link.address in listed]
        if ready == self.ready and self._closed is None:
            return
        self.ready = ready
        self.has_served = self.has_served or bool(ready)
        change = self._change
        self._change = asyncio.Event()
        asyncio.get_running_loop().call_later(0 if self._closed else GATHER_SECONDS, change.set)
        for watcher in self.watchers:
            watcher()
