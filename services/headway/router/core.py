"""The router's one request path. Every front end is an adapter over `Router.generate`."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress
from copy import deepcopy

from grpc import StatusCode

from headway.common import rpc
from headway.common.errors import RequestError, invalid
from headway.common.tracing import Tracer
from headway.router.arrival import Arrival
from headway.router.balancer import Balancer
from headway.router.completion import Completion
from headway.router.journey import Journey, Roads
from headway.router.merge import merge
from headway.router.mesh import Mesh
from headway.router.metrics import RequestMetrics
from headway.router.settings import Routing
from headway.router.validation import Prepared, prepare
from headway.router.vocabulary import Vocabulary
from headway.v1.common_pb2 import FinishReason
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse

# A larger request is prepared on another thread, so that it does not hold up running streams.
INLINE_BYTES = 4096
PREPARING_THREADS = 4
MAX_PREPARING = 256
MAX_COMPLETIONS = 128  # Of one call: its prompts times n.
SHARED_PROMPT_TOKENS = 64  # From here on, the n - 1 others wait to find the prompt cached.

SHUTTING_DOWN = "the router is shutting down"

Part = tuple[int, GenerateResponse]  # Of completion number prompt * n + sample.


class Router:
    def __init__(
        self,
        vocabulary: Vocabulary,
        names: list[str],
        routing: Routing,
        network: rpc.Network,
        tracer: Tracer,
    ) -> None:
        self.vocabulary, self.names, self._tracer = vocabulary, names, tracer
        self.metrics = RequestMetrics()
        self.mesh = Mesh(vocabulary.config_digest, network)
        balancer = Balancer(round_robin=routing.routing == "round-robin")
        self._roads = Roads(self.mesh, balancer, self.metrics, routing.hold_seconds)
        self._threads = ThreadPoolExecutor(PREPARING_THREADS)
        self._preparing = self.calls = 0
        self._drained: asyncio.Event | None = None

    @property
    def cause(self) -> str:
        """Why a request would not be served now; empty if it would."""
        if self._drained is not None:
            return SHUTTING_DOWN
        return "" if self.mesh.ready else self.mesh.cause

    @property
    def context(self) -> int:
        return self.mesh.context or int(self.vocabulary.config["max_position_embeddings"])

    async def generate(
        self, requests: list[GenerateRequest], arrival: Arrival, n: int = 1
    ) -> AsyncGenerator[Part]:
        """Streams n completions of each request; sample i has the request's seed plus i.

        Raises RequestError: for any invalid request, before the first part. Closing the generator
        cancels them all.
        """
        self.calls += 1
        streams: list[AsyncGenerator[Part]] = []
        try:
            for prepared in await self._prepare(requests, n):
                cached = asyncio.Event() if n > 1 and _worth_sharing(prepared) else None
                for sample in range(n):
                    streams.append(self._complete(len(streams), prepared, sample, arrival, cached))
                    prepared = _next_sample(prepared) if sample + 1 < n else prepared
            async with aclosing(streams[0] if len(streams) == 1 else merge(streams)) as parts:
                async for part in parts:
                    yield part
        except RequestError as error:
            if not streams:  # Otherwise each completion has counted itself.
                self.metrics.ended(error.code.name.lower())
            raise
        finally:
            self.calls -= 1
            if self._drained is not None and not self.calls:
                self._drained.set()

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the running ones this long."""
        self._drained = asyncio.Event()
        for watcher in self.mesh.watchers:
            watcher()
        if self.calls:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), seconds)
        late = f"{SHUTTING_DOWN}, and the request outlasted {seconds:g} s (--drain-seconds)"
        self.mesh.close(RequestError(StatusCode.UNAVAILABLE, late))

    async def _prepare(self, requests: list[GenerateRequest], n: int) -> list[Prepared]:
        if self._drained is not None:
            raise RequestError(StatusCode.UNAVAILABLE, SHUTTING_DOWN)
        if not 0 < len(requests) * n <= MAX_COMPLETIONS:
            raise invalid(
                f"{len(requests)} prompts with n of {n} were asked for; "
                f"a call has 1 to {MAX_COMPLETIONS} completions"
            )
        context = self.context

        def work() -> list[Prepared]:
            for request in requests:
                request.request_id = request.request_id or secrets.token_hex(8)
            return [prepare(request, self.vocabulary, context) for request in requests]

        guided = any(request.WhichOneof("constraint") or request.tools for request in requests)
        if not guided and sum(request.ByteSize() for request in requests) <= INLINE_BYTES:
            return work()
        if self._preparing >= MAX_PREPARING:
            full = f"{MAX_PREPARING} large requests are waiting to be read already"
            raise RequestError(StatusCode.RESOURCE_EXHAUSTED, full)
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._preparing -= 1

    async def _complete(
        self,
        index: int,
        prepared: Prepared,
        sample: int,
        arrival: Arrival,
        cached: asyncio.Event | None,
    ) -> AsyncGenerator[Part]:
        if cached is not None and sample:
            await cached.wait()
        completion = Completion(prepared, self.vocabulary, self.metrics, arrival.at)
        span, outcome = self._tracer.start("generate", arrival.traceparent, arrival.at), "cancelled"
        try:
            with closing(Journey(self._roads, prepared.submission, span)) as journey:
                while True:
                    response = completion.respond(await journey.outputs())
                    if cached is not None:
                        cached.set()
                    if response.finish_reason:
                        break
                    journey.advance(response)
                    yield index, response
            outcome = FinishReason.Name(response.finish_reason).removeprefix("FINISH_REASON_")
        except RequestError as error:
            outcome = error.code.name
            raise
        finally:
            completion.close(outcome.lower(), span)
        yield index, response


def _worth_sharing(prepared: Prepared) -> bool:
    long = len(prepared.submission.prompt_token_ids) >= SHARED_PROMPT_TOKENS
    return long and not prepared.request.HasField("prompt_logprobs")


def _next_sample(prepared: Prepared) -> Prepared:
    submission = deepcopy(prepared.submission)
    seed = submission.sampling.seed
    submission.sampling.seed = seed + 1 if seed < 2**63 - 1 else -(2**63)
    return prepared._replace(submission=submission)
