"""Who goes first on the router's threads."""

import asyncio
import threading
from functools import partial

import pytest

from headway.router.requests import thread_pools
from headway.router.requests.thread_pools import INLINE_BYTES, LARGE_BYTES, PERMITS, ThreadPools


@pytest.mark.parametrize("size", [INLINE_BYTES + 1, LARGE_BYTES + 1])
def test_only_a_few_of_a_floods_jobs_stand_before_another_tenants(size, monkeypatch):
    monkeypatch.setattr(thread_pools, "THREADS", 1)  # So that they end in order.
    pools, all_sent, order = ThreadPools(), threading.Event(), []

    def work(tenant):
        all_sent.wait()
        order.append(tenant)

    async def run():
        tenants = ["flood"] * 500 + ["quiet"]
        jobs = asyncio.gather(*(pools.run(one, size, partial(work, one)) for one in tenants))
        await asyncio.sleep(0)
        all_sent.set()
        await jobs

    asyncio.run(run())
    assert order.index("quiet") == PERMITS == 4
