"""`headway bench`: warms a server up, runs each rate of the sweep, and reports."""

import asyncio
import re
import signal

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from headway.bench import report, workload
from headway.bench.load import MAX_IN_FLIGHT, run
from headway.bench.samples import Run, Sample
from headway.bench.servers import Server, connect
from headway.bench.settings import Reporting, Target, Traffic
from headway.common.errors import HeadwayError
from headway.common.host.resources import raise_file_limit
from headway.terminal.addresses import grpc_hint, http_hint

_BAD_ID = re.compile("token id|invalid token|vocab", re.IGNORECASE)


def bench(traffic: Traffic, target: Target, reporting: Reporting) -> None:
    report.check(reporting, traffic.trace)
    raise_file_limit(2 * MAX_IN_FLIGHT)  # A request over HTTP holds a socket.
    stop = asyncio.Event()

    async def until_interrupted() -> list[Run]:
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop.set)
        return await sweep(traffic, target, stop)

    if runs := asyncio.run(until_interrupted()):
        report.report(runs, reporting, {"traffic": traffic, "target": target})
    if stop.is_set():
        raise SystemExit(128 + signal.SIGINT)
    if all(sample.error is not None for each in runs for sample in each.samples):
        raise HeadwayError("every request failed")


async def sweep(traffic: Traffic, target: Target, stop: asyncio.Event | None = None) -> list[Run]:
    """A run for each rate. Raises HeadwayError if the server fails the warm-up request."""
    stop = stop or asyncio.Event()
    runs = list[Run]()
    rates = workload.rates(traffic)
    requests = workload.plan(traffic, rates[0])  # Bad settings are named before anything is sent.
    async with connect(target) as server:
        for sample in await run([workload.warm_up(traffic)], server, stop):
            if sample.error is not None and not stop.is_set():
                hint = "; see --token-ids" if _BAD_ID.search(sample.error) else ""
                cause = (http_hint if target.url else grpc_hint)(sample.error) or sample.error
                raise HeadwayError(f"{server.name} failed the warm-up: {cause}{hint}")
        for rate in rates:
            if stop.is_set():
                break
            requests = workload.plan(traffic, rate) if runs else requests
            samples = await _watch(f"{rate:g} requests/s", requests, server, stop)
            runs.append(Run(server.name, rate, samples, interrupted=stop.is_set()))
    return runs


async def _watch(
    title: str, requests: list[workload.Request], server: Server, stop: asyncio.Event
) -> list[Sample]:
    counts = (MofNCompleteColumn(), "{task.fields[failed]} failed", TimeElapsedColumn())
    # Drawing holds the interpreter's lock, and so delays the reading of tokens.
    bar = Progress(title, BarColumn(), *counts, console=Console(stderr=True), refresh_per_second=2)
    task = bar.add_task("", total=len(requests), failed=0)
    failed = 0

    def count(sample: Sample) -> None:
        nonlocal failed
        failed += sample.error is not None
        bar.update(task, advance=1, failed=failed)

    with bar:
        return await run(requests, server, stop, count)
