"""The HTTP port over real sockets, with an app that sends a request's path and body back."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
import uvloop
from starlette.responses import Response

from headway import RequestError
from headway.router.api import http_server, upload
from headway.router.api.connections import Connections
from headway.router.api.http_server import MAX_PIPELINED, HttpServer
from headway.router.memory import MemoryBudget
from headway.router.settings import Listening
from headway.router.tenants import Tenants


async def echo(scope, receive, send):
    try:
        response = Response(scope["raw_path"] + b"=" + await scope["state"]["upload"].take())
    except RequestError as error:
        response = Response(error.message, error.status)
    await response(scope, receive, send)


def run(test):
    async def within_time():
        async with asyncio.timeout(20), port() as one:
            await test(one)

    uvloop.run(within_time())


@asynccontextmanager
async def port():
    async def connect(data):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        writer.write(data)
        return reader, writer

    budget, writers = MemoryBudget(16 << 20), []
    router = SimpleNamespace(budget=budget, tenants=Tenants(Listening()))
    server = HttpServer(echo, router, Connections(8), None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve(sockets=[]))
        accepting = asyncio.create_task(server.accept(listener))
        yield SimpleNamespace(connect=connect, budget=budget)
        for writer in writers:
            writer.close()
        await until(lambda: not budget.accounts)
        accepting.cancel()
        server.should_exit = True
        await serving


async def until(holds):
    while not holds():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def post(path, body, *headers):
    lines = [b"POST %s HTTP/1.1" % path, b"content-length: %d" % len(body), *headers]
    return b"\r\n".join([*lines, b"", body])


def test_requests_that_are_sent_ahead_are_answered_in_order_each_with_its_own_body():
    async def test(port):
        chunked = b"POST /b HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\n2\r\n0\r\n\r\n"
        last = post(b"/c", b"3", b"connection: close")
        reader, _ = await port.connect(post(b"/a", b"1") + chunked + last + post(b"/d", b"4"))
        replies = (await reader.read()).split(b"HTTP/1.1 200")[1:]
        assert [reply[-4:] for reply in replies] == [b"/a=1", b"/b=2", b"/c=3"]

    run(test)


@pytest.mark.parametrize("before", [b"", post(b"/a", b"1")], ids=["alone", "sent ahead"])
@pytest.mark.parametrize(
    "last",
    [post(b"/b", b"2", b"connection: close"), post(b"/b", b"2").replace(b"1.1", b"1.0")],
    ids=["close", "HTTP/1.0"],
)
def test_the_last_reply_on_a_connection_says_so(before, last):
    async def test(port):
        reader, _ = await port.connect(before + last)
        *earlier, reply = (await reader.read()).split(b"HTTP/1.1 200")
        assert b"connection: close" in reply and reply.endswith(b"/b=2")
        assert b"connection: close" not in b"".join(earlier)

    run(test)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (post(b"/", b"") * (MAX_PIPELINED + 2), b"sent ahead"),
        (post(b"/", b"", *[b"x: y"] * 256), b"over 256 headers"),
        (post(b"/", b"", b"transfer-encoding: chunked"), b"not valid HTTP"),
        (b"\x16\x03\x01", b"not valid HTTP"),
    ],
    ids=["pipeline", "headers", "two lengths", "TLS"],
)
def test_a_request_that_cannot_be_read_ends_its_connection_with_the_cause(data, cause):
    async def test(port):
        reader, _ = await port.connect(data)
        reply = await reader.read()
        assert reply.startswith(b"HTTP/1.1 400") and cause in reply

    run(test)


@pytest.mark.thorough
@pytest.mark.parametrize("before", [b"", post(b"/a", b"1")], ids=["first", "after a reply"])
def test_a_head_that_trickles_in_is_charged_and_then_cut_off(monkeypatch, before):
    async def test(port):
        reader, writer = await port.connect(before)
        if before:
            await reader.readuntil(b"/a=1")
        writer.write(b"GET / HTTP/1.1\r\nx: " + b"y" * 1000)
        await until(lambda: port.budget.used > 1000)
        with suppress(ConnectionError):
            while not reader.at_eof() and not writer.is_closing():
                writer.write(b"y")
                await asyncio.sleep(0.05)
        await until(lambda: not port.budget.used)

    monkeypatch.setattr(http_server, "HEAD_SECONDS", 1)
    run(test)


def test_a_body_that_stalls_gets_408_and_gives_its_memory_back(monkeypatch):
    async def test(port):
        reader, _ = await port.connect(post(b"/", b"x" * 1000)[:-1])
        await until(lambda: port.budget.used == 999)
        assert (await reader.readline()).startswith(b"HTTP/1.1 408")
        await until(lambda: not port.budget.used)

    monkeypatch.setattr(upload, "UPLOAD_SECONDS", 1)
    run(test)
