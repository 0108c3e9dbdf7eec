"""The router's one request path. Every front end is an adapter over `Router.generate`."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress

from grpc import StatusCode

from headway.common import rpc
from headway.common.errors import RequestError
from headway.router import validation
from headway.router.balancer import Balancer
from headway.router.completion import Completion
from headway.router.journey import Journey, Roads
from headway.router.mesh import Mesh
from headway.router.metrics import RequestMetrics
from headway.router.settings import Routing
from headway.router.vocabulary import Vocabulary
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse

# A larger request is tokenised on another thread, so that it does not hold up running streams.
INLINE_BYTES = 4096

SHUTTING_DOWN = "the router is shutting down"


class Router:
    def __init__(self, vocabulary: Vocabulary, routing: Routing, network: rpc.Network) -> None:
        self.vocabulary = vocabulary
        self.metrics = RequestMetrics()
        self.mesh = Mesh(vocabulary.config_digest, network)
        balancer = Balancer(round_robin=routing.routing == "round-robin")
        self._roads = Roads(self.mesh, balancer, self.metrics, routing.hold_seconds)
        self._tokenising = ThreadPoolExecutor(2)
        self._active = 0
        self._drained: asyncio.Event | None = None

    @property
    def cause(self) -> str:
        """Why a request would not be served now; empty if it would."""
        if self._drained is not None:
            return SHUTTING_DOWN
        return "" if self.mesh.ready else self.mesh.cause

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse]:
        """Raises RequestError. Closing the generator cancels the request."""
        if self._drained is not None:
            raise RequestError(StatusCode.UNAVAILABLE, SHUTTING_DOWN)
        self._active += 1
        try:
            async with aclosing(self._generate(request)) as responses:
                async for response in responses:
                    yield response
        finally:
            self._active -= 1
            if self._drained is not None and not self._active:
                self._drained.set()

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the running ones this long."""
        self._drained = asyncio.Event()
        for watcher in self.mesh.watchers:
            watcher()
        if self._active:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), seconds)
        late = f"{SHUTTING_DOWN}, and the request outlasted {seconds:g} s (--drain-seconds)"
        self.mesh.close(RequestError(StatusCode.UNAVAILABLE, late))

    async def _generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse]:
        arrived = time.monotonic()
        if request.ByteSize() <= INLINE_BYTES:
            submission = validation.prepare(request, self.vocabulary)
        else:
            submission = await asyncio.get_running_loop().run_in_executor(
                self._tokenising, validation.prepare, request, self.vocabulary
            )
        request.request_id = request.request_id or secrets.token_hex(8)
        completion = Completion(request, submission, self.vocabulary, self.metrics, arrived)
        with closing(Journey(self._roads, submission, request.request_id)) as journey:
            while not (response := completion.respond(await journey.outputs())).finish_reason:
                journey.advance(response)
                yield response
        yield response
