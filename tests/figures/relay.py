"""The router alone, between real clients and a stand-in for a rank."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

from headway.client import AsyncClient
from headway.common.errors import HeadwayError
from headway.common.model import model_files
from headway.common.network.addresses import LOOPBACK, join_address
from headway.launcher.plan import Ports
from headway.models.loading.source import ModelConfig
from headway.models.spec import ModelSpec
from headway.terminal.scrape import Scraper
from tests.figures.report import Figure, Figures
from tests.figures.served import wait_ready

STREAMS, TOKENS = 256, 100
OFFERED = (6_000, 20_000)  # Tokens a second.

# Reads a whole stream with these fields, and gives the times of its messages.
Stream = Callable[[dict[str, Any]], Awaitable[list[float]]]


def relay(model: str, spec: ModelSpec) -> Figures:
    ports, digest = Ports(), ModelConfig(model_files.fetch(model, weights=False)).digest
    rank, grpc_port, http_port = ports.take(), ports.take(), ports.take()
    flags = ("--schedulers", join_address(LOOPBACK, rank), "--grpc-port", grpc_port)
    with (
        _running("tests.figures.stand_in", rank, digest, spec.context_length),
        _running("headway", "router", model, *flags, "--http-port", http_port),
    ):
        wait_ready(Scraper(join_address(LOOPBACK, http_port), None), 1)
        yield from asyncio.run(_measure(grpc_port, http_port))


async def _measure(grpc_port: int, http_port: int) -> list[Figure]:
    over_http = partial(_over_http, http_port)
    figures = []
    async with AsyncClient(join_address(LOOPBACK, grpc_port)) as client:
        streams: dict[str, Stream] = {"gRPC": partial(_over_grpc, client), "HTTP": over_http}
        for name, stream in streams.items():
            for offered in OFFERED:
                rates, joined = zip(*[await _rate(stream, offered) for _ in range(3)], strict=True)
                figures.append(
                    Figure(f"{STREAMS} {name} streams, {offered:,} offered", rates, "tokens/s", 0)
                )
                figures.append(Figure("  tokens in a message", joined, "", 2))
    for name, body in (
        ("a body of 5 MiB", " " * (5 << 20)),
        ("a prompt of 4 MB", json.dumps({"prompt": "Far too many words. " * 200_000})),
        ("500,000 token ids", json.dumps({"prompt": [7] * 500_000})),
    ):
        seconds, times = await asyncio.gather(_refusal(http_port, body), over_http(_round(1, 0.02)))
        figures.append(Figure(f"Refusing {name}", [1000 * seconds], "ms", 0))
        gap = max(after - before for before, after in pairwise(times))
        figures.append(Figure("  longest gap in a stream paced at 20 ms", [1000 * gap], "ms", 0))
    return figures


def _round(streams: int, step_seconds: float) -> dict[str, Any]:
    """The fields that tell the stand-in of a round. The router passes them on unchanged."""
    return {"max_tokens": TOKENS, "stop_token_ids": [streams], "seed": round(step_seconds * 1e6)}


async def _rate(stream: Stream, offered: int) -> tuple[float, float]:
    """From the first token that any client got to the last."""
    fields = _round(STREAMS, STREAMS / offered)
    times = [at for own in await asyncio.gather(*map(stream, [fields] * STREAMS)) for at in own]
    return STREAMS * TOKENS / (max(times) - min(times)), STREAMS * TOKENS / len(times)


async def _over_grpc(client: AsyncClient, fields: dict[str, Any]) -> list[float]:
    responses = client.generate("Hello", **fields)
    messages = [(time.perf_counter(), len(response.token_ids)) async for response in responses]
    if sum(tokens for _, tokens in messages) != TOKENS:
        raise HeadwayError("a stream ended early")
    return [at for at, _ in messages]


async def _over_http(port: int, fields: dict[str, Any]) -> list[float]:
    """A full HTTP client would cost more than the router."""
    body = {"prompt": "Hello", "stream": True} | fields
    reader, writer = await _post(port, json.dumps(body), "close")
    events = [(time.perf_counter(), line) async for line in reader if line.startswith(b"data: {")]
    writer.close()
    if not events or b'"length"' not in events[-1][1]:
        raise HeadwayError("a stream ended early")
    return [at for at, _ in events]


async def _refusal(port: int, body: str) -> float:
    await asyncio.sleep(0.3)
    sent = time.perf_counter()
    reader, writer = await _post(port, body, "keep-alive")
    status = await reader.readline()
    writer.transport.abort()
    if status.split()[1:2] not in ([b"400"], [b"413"]):
        raise HeadwayError(f"a request was not refused: {status!r}")
    return time.perf_counter() - sent


async def _post(
    port: int, body: str, connection: str
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    head = f"POST /v1/completions HTTP/1.1\r\nconnection: {connection}\r\n"
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
    return reader, writer


@contextmanager
def _running(*arguments: object) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)]) as process:
        try:
            yield
        finally:
            process.kill()
