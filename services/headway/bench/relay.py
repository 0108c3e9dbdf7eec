"""The router alone, between real clients and a stand-in for a rank that needs no model."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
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


class StandIn(SchedulerServicer):
    """Gives every request a token each time that `step` is called."""

    def __init__(self, model: str, spec: ModelSpec) -> None:
        config = model_files.read_json(model_files.fetch(model, weights=False) / "config.json")
        self._status = RankStatus(ready=True, role="mixed", max_model_len=spec.context_length)
        self._status.fingerprint.model_config = model_files.config_digest(config)
        self._outbox = asyncio.Queue[list[Output]]()
        self.left: dict[int, int] = {}

    async def Serve(  # type: ignore[override]  # The stubs omit the `context.write` style.
        self, requests: AsyncIterator[ServeRequest], context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> None:
        async def read() -> None:
            async for request in requests:
                if request.HasField("submit"):
                    self.left[request.submit.id] = request.submit.max_tokens

        async def write() -> None:
            outputs: list[Output] = []
            while True:
                await context.write(
                    ServeResponse(status=self._status, outputs=outputs, last_submission=2**63)
                )
                outputs = await self._outbox.get()

        await until_first(read(), write())

    def step(self) -> None:
        outputs = [
            Output(
                id=id,
                token_id=300 + left,
                finish_reason=FINISH_REASON_LENGTH if left == 1 else None,
            )
            for id, left in self.left.items()
        ]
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
                return _post(
                    http_port, json.dumps({"prompt": "Hello", "max_tokens": TOKENS, "stream": True})
                )

            await asyncio.to_thread(wait_ready, Scraper(f"{LOOPBACK}:{http_port}", None), 1)
            for name, stream in (("gRPC", over_grpc), ("HTTP", over_http)):
                rounds = [await _rate(rank, router, stream) for _ in range(3)]
                show(f"One router, {STREAMS} {name} streams", [a for a, _ in rounds], "tokens/s", 0)
                show("  the router's CPU time for a token", [b for _, b in rounds], "us", 0)
            await _refusals(rank, http_port, over_http)
    await server.stop(1)


async def _rate(
    rank: StandIn, router: psutil.Process, stream: Callable[[], AsyncIterator[object]]
) -> tuple[float, float]:
    """The rank stays at most two steps ahead of the clients. Only messages count as tokens, so
    a router that falls behind and joins two gains nothing."""
    received, progress = 0, asyncio.Event()

    async def read() -> None:
        nonlocal received
        async for _ in stream():
            received += 1
            if received % 32 == 0:
                progress.set()

    readers = asyncio.gather(*(read() for _ in range(STREAMS)))
    while len(rank.left) < STREAMS:
        await asyncio.sleep(0.05)
    started, used = time.perf_counter(), cpu_seconds([router])
    for step in range(TOKENS):
        rank.step()
        with suppress(TimeoutError):
            async with asyncio.timeout(0.1):
                while received < (step + 0.5) * STREAMS:
                    progress.clear()
                    await progress.wait()
    await readers
    seconds, used = time.perf_counter() - started, cpu_seconds([router]) - used
    return min(received, STREAMS * TOKENS) / seconds, 1e6 * used / (STREAMS * TOKENS)


async def _refusals(rank: StandIn, port: int, stream: Callable[[], AsyncIterator[object]]) -> None:
    """Meanwhile another stream gets a token every 20 ms."""
    for name, body in (
        ("a body of 64 MiB", " " * (64 << 20)),
        ("a prompt of 4 MB", json.dumps({"prompt": "Far too many words. " * 200_000})),
        ("500,000 token ids", json.dumps({"prompt": [7] * 500_000})),
    ):
        times: list[float] = []

        async def refuse(body: str = body) -> float:
            await asyncio.sleep(0.3)
            sent = time.perf_counter()
            async with aclosing(_post(port, body)) as lines:
                line = await anext(lines)
            if b'"error"' not in line:
                raise HeadwayError(f"a request was not refused: {line[:200]!r}")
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


async def _post(port: int, body: str) -> AsyncGenerator[bytes]:
    """Each line of JSON that comes back. A full HTTP client would cost more than the router."""
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    head = (
        f"POST /v1/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    writer.write((head + body[: 4 << 20]).encode())
    try:
        with suppress(ConnectionError):
            async for line in reader:
                if line.startswith((b"data: {", b"{")):
                    yield line
    finally:
        writer.close()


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
