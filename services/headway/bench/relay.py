"""The router alone, between real clients and a stand-in for a rank that needs no model."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import grpc
import psutil

from headway.bench.footprint import cpu_seconds
from headway.bench.report import show
from headway.bench.served import wait_ready
from headway.client import AsyncClient
from headway.common import model_files
from headway.common.errors import HeadwayError
from headway.common.net import LOOPBACK, join_address
from headway.common.process import until_first
from headway.launcher.plan import Ports
from headway.models.spec import ModelSpec
from headway.terminal.scrape import Scraper
from headway.v1.common_pb2 import FINISH_REASON_LENGTH
from headway.v1.scheduler_pb2 import Output, RankStatus, ServeRequest, ServeResponse
from headway.v1.scheduler_pb2_grpc import SchedulerServicer, add_SchedulerServicer_to_server

STREAMS, TOKENS = 256, 100
OFFERED = 20_000  # Tokens a second.


class StandIn(SchedulerServicer):
    """Gives every request a token each time that `step` is called."""

    def __init__(self, model: str, spec: ModelSpec) -> None:
        config = model_files.read_json(model_files.fetch(model, weights=False) / "config.json")
        self._status = RankStatus(ready=True, role="mixed", max_model_len=spec.context_length)
        self._status.fingerprint.model_config = model_files.config_digest(config)
        self._outbox = asyncio.Queue[list[Output]]()
        self.left: dict[int, int] = {}  # Tokens, by request.
        self.arrived = asyncio.Event()

    async def Serve(  # type: ignore[override]  # The stubs omit the `context.write` style.
        self, requests: AsyncIterator[ServeRequest], context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> None:
        async def read() -> None:
            async for request in requests:
                if request.HasField("submit"):
                    self.left[request.submit.id] = request.submit.max_tokens
                    self.arrived.set()

        async def write() -> None:
            outputs: list[Output] = []
            while True:
                await context.write(
                    ServeResponse(status=self._status, outputs=outputs, last_submission=2**63)
                )
                outputs = await self._outbox.get()

        await until_first(read(), write())

    def step(self) -> None:
        outputs = [Output(id=id, token_id=300 + left) for id, left in self.left.items()]
        for output in outputs:
            if self.left[output.id] == 1:
                output.finish_reason = FINISH_REASON_LENGTH
        self.left = {id: left - 1 for id, left in self.left.items() if left > 1}
        self._outbox.put_nowait(outputs)


def relay(model: str, spec: ModelSpec) -> None:
    asyncio.run(_measure(model, spec))


async def _measure(model: str, spec: ModelSpec) -> None:
    rank, server, ports = StandIn(model, spec), grpc.aio.server(), Ports()
    own, grpc_port, http_port = ports.take(), ports.take(), ports.take()
    add_SchedulerServicer_to_server(rank, server)
    server.add_insecure_port(join_address(LOOPBACK, own))
    await server.start()
    with _router(model, own, grpc_port, http_port) as router:
        async with AsyncClient(join_address(LOOPBACK, grpc_port)) as client:

            async def over_grpc() -> AsyncIterator[object]:
                async for response in client.generate("Hello", max_tokens=TOKENS):
                    yield response

            def over_http() -> AsyncIterator[object]:
                return _events(
                    http_port, json.dumps({"prompt": "Hello", "max_tokens": TOKENS, "stream": True})
                )

            await asyncio.to_thread(wait_ready, Scraper(f"{LOOPBACK}:{http_port}", None), 1)
            for name, stream in (("gRPC", over_grpc), ("HTTP", over_http)):
                for pace, label in ((None, "a message a token"), (OFFERED, f"{OFFERED} offered")):
                    rounds = [await _rate(rank, router, stream, pace) for _ in range(3)]
                    show(
                        f"{STREAMS} {name} streams, {label}", [a for a, _ in rounds], "tokens/s", 0
                    )
                    show("  the router's CPU time for a token", [b for _, b in rounds], "us", 0)
            await _refusals(rank, http_port, over_http)
    await server.stop(1)


async def _rate(
    rank: StandIn,
    router: psutil.Process,
    stream: Callable[[], AsyncIterator[object]],
    offered: int | None,
) -> tuple[float, float]:
    """A router that falls behind its rank joins a stream's tokens into one message. With no rate
    `offered`, the rank waits for the clients, and only messages count."""
    received, progress = 0, asyncio.Event()

    async def read() -> None:
        nonlocal received
        async for _ in stream():
            received += 1
            if received % 32 == 0:
                progress.set()

    readers = asyncio.gather(*(read() for _ in range(STREAMS)))
    while len(rank.left) < STREAMS:
        rank.arrived.clear()
        await rank.arrived.wait()
    started, used = time.perf_counter(), cpu_seconds([router])
    for step in range(TOKENS):
        rank.step()
        if offered is not None:
            await asyncio.sleep(started + (step + 1) * STREAMS / offered - time.perf_counter())
            continue
        with suppress(TimeoutError):
            async with asyncio.timeout(0.1):
                while received < (step + 0.5) * STREAMS:
                    progress.clear()
                    await progress.wait()
    await readers
    seconds, used = time.perf_counter() - started, cpu_seconds([router]) - used
    tokens = STREAMS * TOKENS if offered else min(received, STREAMS * TOKENS)
    return tokens / seconds, 1e6 * used / tokens


async def _refusals(rank: StandIn, port: int, stream: Callable[[], AsyncIterator[object]]) -> None:
    """Meanwhile another stream gets a token every 20 ms."""
    for name, body in (
        ("a body of 5 MiB", " " * (5 << 20)),
        ("a prompt of 4 MB", json.dumps({"prompt": "Far too many words. " * 200_000})),
        ("500,000 token ids", json.dumps({"prompt": [7] * 500_000})),
    ):
        times: list[float] = []

        async def refuse(body: str = body) -> float:
            await asyncio.sleep(0.3)
            sent = time.perf_counter()
            reader, writer = await _send(port, body, "keep-alive")
            status = await reader.readline()
            writer.transport.abort()
            if status.split()[1:2] not in ([b"400"], [b"413"]):
                raise HeadwayError(f"a request was not refused: {status!r}")
            return time.perf_counter() - sent

        async def pace() -> None:
            while True:
                rank.step()
                await asyncio.sleep(0.02)

        async def read(times: list[float] = times) -> None:
            async for _ in stream():
                times.append(time.perf_counter())

        pacing = asyncio.create_task(pace())
        seconds, _ = await asyncio.gather(refuse(), read())
        pacing.cancel()
        show(f"Refusing {name}", [1000 * seconds], "ms", 0)
        show(
            "  another stream's longest gap",
            [1000 * max(b - a for a, b in pairwise(times))],
            "ms",
            0,
        )


async def _events(port: int, body: str) -> AsyncIterator[bytes]:
    """A full HTTP client would cost more than the router."""
    reader, writer = await _send(port, body, "close")
    last = b""
    async for line in reader:
        if line.startswith(b"data: {"):
            yield (last := line)
    writer.close()
    if b'"length"' not in last:
        raise HeadwayError(f"a stream ended early: {last!r}")


async def _send(
    port: int, body: str, connection: str
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    head = f"POST /v1/completions HTTP/1.1\r\nconnection: {connection}\r\n"
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
    return reader, writer


@contextmanager
def _router(model: str, scheduler: int, grpc_port: int, http_port: int) -> Iterator[psutil.Process]:
    command = [sys.executable, "-m", "headway", "router", model]
    command += ["--schedulers", join_address(LOOPBACK, scheduler)]
    command += ["--grpc-port", str(grpc_port), "--http-port", str(http_port)]
    with subprocess.Popen(command) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()
