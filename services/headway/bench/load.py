"""Sends each request when it is due, whatever became of those before it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from headway.bench.samples import Sample
from headway.bench.servers import Failure, Server
from headway.bench.workload import Request
from headway.common.errors import printable
from headway.common.service.process import until_first

MAX_IN_FLIGHT = 10_000
MAX_ERROR_CHARACTERS = 300


async def run(
    requests: Sequence[Request],
    server: Server,
    stop: asyncio.Event | None = None,
    on_end: Callable[[Sample], None] = lambda _: None,
) -> list[Sample]:
    """A sample for each request, in their order. After `stop`, only for those that were sent."""
    samples: dict[int, Sample] = {}
    followers = defaultdict[int | None, list[int]](list)
    for index, request in enumerate(requests):
        followers[request.follows].append(index)
    firsts = sorted(followers[None], key=lambda index: requests[index].arrival)
    in_flight = 0
    start = time.perf_counter()

    def now() -> float:
        return time.perf_counter() - start

    async def wait(until: float) -> None:
        while (left := until - now()) > 0:  # noqa: ASYNC110 (A timer may ring early.)
            await asyncio.sleep(left)

    async def send(index: int, planned: float, tasks: asyncio.TaskGroup) -> None:
        nonlocal in_flight
        await wait(planned)
        request = requests[index]
        sample = Sample(
            planned, now(), request.prompt_tokens, request.max_tokens, pause=request.pause
        )
        samples[index] = sample
        in_flight += 1
        try:
            if in_flight > MAX_IN_FLIGHT:  # To wait would close the loop.
                raise Failure(f"not sent: {MAX_IN_FLIGHT} requests were in flight")
            async with asyncio.timeout(server.timeout):
                await server.stream(request, sample, now)
            if not sample.chunks:
                raise Failure("the stream held no token")
        except Failure as error:
            sample.error = printable(str(error)[:MAX_ERROR_CHARACTERS])
        except TimeoutError:
            sample.error = f"not finished within --timeout {server.timeout:g} s"
        except asyncio.CancelledError:
            sample.error = "interrupted"
            raise
        finally:
            in_flight -= 1
            sample.ended = now()
        on_end(sample)
        for later in followers.get(index, ()):
            tasks.create_task(send(later, sample.ended + requests[later].pause, tasks))

    async def send_all() -> None:
        async with asyncio.TaskGroup() as tasks:
            for index in firsts:
                await wait(requests[index].arrival)
                tasks.create_task(send(index, requests[index].arrival, tasks))

    await until_first(send_all(), (stop or asyncio.Event()).wait())
    places = {index: place for place, index in enumerate(sorted(samples))}
    for index, sample in samples.items():
        if (follows := requests[index].follows) is not None:
            sample.follows = places[follows]
    return [samples[index] for index in places]
