"""Threads for work that would hold up running streams: parsing, tokenising and rendering."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

INLINE_BYTES = 4096  # Up to here, a thread would cost more than the work.
LARGE_BYTES = 128 << 10
THREADS = 2  # Of each pool. They bound the working memory, which the budget does not count.
PERMITS = 2 * THREADS  # Of each tenant, at each pool.


class ThreadPools:
    """Large work has a pool of its own, so that ordinary work never waits behind it. A tenant
    has only a few jobs in a pool's queue, so that its flood does not stand before others."""

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(THREADS)
        self._large = ThreadPoolExecutor(THREADS)
        # The rest wait for a permit, since an executor's queue would keep what has been cancelled.
        self._permits = WeakValueDictionary[tuple[str, ThreadPoolExecutor], asyncio.Semaphore]()

    async def run(self, tenant: str, size: int, work: Callable[[], T], *, inline: bool = True) -> T:
        """`size` is that of the work's input. With `inline`, tiny work takes no thread."""
        if inline and size <= INLINE_BYTES:
            return work()
        threads = self._large if size > LARGE_BYTES else self._ordinary
        async with self._permits.setdefault((tenant, threads), asyncio.Semaphore(PERMITS)):
            return await asyncio.get_running_loop().run_in_executor(threads, work)
