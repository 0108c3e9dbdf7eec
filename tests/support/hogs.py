"""Clients that take much of a test's own router and give nothing back."""

import asyncio
import json
import resource
import socket
from collections import Counter
from contextlib import ExitStack, suppress

import grpc
import httpx

from headway.v1.inference_pb2 import GenerateRequest
from headway.v1.inference_pb2_grpc import InferenceStub
from tests.support.cluster import PATIENCE

GENERATE = "/headway.v1.Inference/Generate"
UPLOAD = b" " * 4_000_000


def with_file_limit(files):
    """A prefix for a service's command."""
    return ("sh", "-c", f'ulimit -n {files} && exec "$@"', "sh")


class Hogs(ExitStack):
    """Their connections stay open until it is closed."""

    def __init__(self, front):
        super().__init__()
        self._front = front
        self.http_port = httpx.URL(front.url).port
        self.grpc_port = int(front.address.rpartition(":")[2])
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def connect(self, port):
        link = self.enter_context(socket.socket())
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
        link.settimeout(PATIENCE)
        link.connect(("127.0.0.1", port))
        return link

    def idle(self, port, count):
        return [self.connect(port) for _ in range(count)]

    def post(self, path, data, missing=0):
        link = self.connect(self.http_port)
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\n"
        head += f"content-length: {len(data) + missing}\r\n\r\n"
        with suppress(ConnectionError):
            link.sendall(head.encode())
            link.sendall(data)
        return link

    def upload(self):
        """4 MB of a body that lacks its last byte."""
        return self.post("/v1/completions", UPLOAD, missing=1)

    def unread(self, path, body):
        return self.post(path, json.dumps(body).encode())

    def channel(self):
        options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
        return self.enter_context(grpc.insecure_channel(self._front.address, options))

    def unread_grpc(self, **fields):
        return InferenceStub(self.channel()).Generate(GenerateRequest(**fields), timeout=PATIENCE)


def status(link):
    """That of the reply on a connection; None if none has come."""
    link.setblocking(False)
    try:
        return int(link.recv(12, socket.MSG_PEEK)[9:] or 0)
    except BlockingIOError:
        return None
    except ConnectionError:
        return 0
    finally:
        link.settimeout(PATIENCE)


def at_once(front, requests, sent=lambda: None):
    """Sends them all on one gRPC channel, and counts how they end."""

    async def finish(call):
        with suppress(grpc.RpcError):
            async for _ in call:
                pass
        code = await call.code()
        return "OK" if code == grpc.StatusCode.OK else f"{code.name}: {await call.details()}"

    async def send():
        async with grpc.aio.insecure_channel(front.address) as channel:
            await channel.channel_ready()
            calls = [InferenceStub(channel).Generate(one, timeout=PATIENCE) for one in requests]
            await asyncio.to_thread(sent)
            return Counter(await asyncio.gather(*map(finish, calls)))

    return asyncio.run(send())
