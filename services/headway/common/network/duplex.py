"""The dialling end of a long-lived two-way stream, for asyncio."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from headway.common.network.refusals import refusal

Sent = TypeVar("Sent")
Received = TypeVar("Received")


async def write_from(outbox: asyncio.Queue[Sent], write: Callable[[Sent], Awaitable[None]]) -> None:
    while True:
        await write(await outbox.get())


async def run_stream(
    call: "grpc.aio.StreamStreamCall[Sent, Received]",
    outbox: asyncio.Queue[Sent],
    on_message: Callable[[Received], None],
) -> str:
    """Writes `outbox` and reads replies until the stream ends. Returns why it did."""
    writer = asyncio.create_task(write_from(outbox, call.write))
    try:
        async for message in call:
            on_message(message)
        return "it closed the stream"
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return "another kind of service answers there"
        if fault := refusal(error):
            return fault
        details = error.details() or error.code().name
        return "nothing answers there" if "failed to connect" in details else details
    finally:
        writer.cancel()
        call.cancel()
        await asyncio.gather(writer, return_exceptions=True)
