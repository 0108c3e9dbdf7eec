"""The router's one request path. Every front end is an adapter over `Router.generate`."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Mapping
from contextlib import ExitStack, aclosing, asynccontextmanager, closing, suppress
from copy import deepcopy
from functools import partial

from grpc import StatusCode

from headway.common.errors import RequestError, invalid
from headway.common.network import rpc
from headway.common.service.logs import call_fields
from headway.common.service.tracing import Tracer
from headway.router.memory import MemoryBudget
from headway.router.metrics import RequestMetrics
from headway.router.ranks.admission import make_room
from headway.router.ranks.balancer import Balancer
from headway.router.ranks.discovery import Mesh
from headway.router.requests import footprint
from headway.router.requests.attempts import Attempts, RoutingState
from headway.router.requests.call import INTERRUPTIONS, Call, as_request_error, open_call
from headway.router.requests.completion import Completion
from headway.router.requests.merge import merge
from headway.router.requests.quotas import Quotas
from headway.router.requests.thread_pools import ThreadPools
from headway.router.requests.validation import Prepared, prepare
from headway.router.settings import Listening, Routing
from headway.router.system_fingerprint import SystemFingerprint
from headway.router.tenants import Tenants, party_of
from headway.router.text.constraints.grammar import build_grammar
from headway.router.text.constraints.grammar_check import GrammarChecker
from headway.router.text.vocabulary import Vocabulary
from headway.v1.common_pb2 import FinishReason
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse

MAX_COMPLETIONS = 128  # Of one call: its prompts times n.

SHUTTING_DOWN = "the router is shutting down"

Part = tuple[int, GenerateResponse]  # Of completion number prompt * n + sample.
_ChargedPart = tuple[int, GenerateResponse, int]  # With the bytes charged while it is on its way.


class Router:
    def __init__(
        self,
        vocabulary: Vocabulary,
        names: list[str],
        listening: Listening,
        routing: Routing,
        network: rpc.Network,
        tracer: Tracer,
        tenants: Tenants,
    ) -> None:
        self.tenants = tenants
        self.vocabulary = vocabulary
        self.names = names
        self._tracer = tracer
        self.budget = MemoryBudget(listening.request_memory_mib << 20)
        self.unread_seconds = listening.unread_seconds
        self.thread_pools = ThreadPools()
        self.metrics = RequestMetrics(tenants.names)
        self.metrics.watch(self.budget)
        self.mesh = Mesh(vocabulary.config_digest, network)
        balancer = Balancer(round_robin=routing.routing == "round-robin")
        self._routing = RoutingState(
            self.mesh, balancer, self.metrics, routing.hold_seconds, vocabulary.digest
        )
        self._quotas = Quotas()
        self._grammars = GrammarChecker()
        self._fingerprints = SystemFingerprint(vocabulary)
        self.calls = 0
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

    @asynccontextmanager
    async def call(self, headers: Mapping[str, str | bytes]) -> AsyncGenerator[Call]:
        """A front end does all of a call's work in this block. See `open_call`."""
        async with open_call(self.budget, self.metrics, headers) as call:
            call.tenant = self.tenants.identify(headers)
            call.account.belong_to(call.tenant.name, call.tenant.weight)
            call_fields.set(call_fields.get({}) | {"tenant": call.tenant.name})
            call.account.admit(footprint.CALL_BYTES + sum(map(len, headers.values())))
            yield call

    async def generate(
        self, requests: list[GenerateRequest], call: Call, n: int = 1
    ) -> AsyncGenerator[Part]:
        """Streams n completions of each request; sample i has the request's seed plus i.

        Raises RequestError: for any invalid request or a full queue, before the first part. Closing
        the generator cancels them all.
        """
        self.calls += 1
        streams: list[AsyncGenerator[_ChargedPart]] = []
        account = call.account
        holds: list[ExitStack] = []  # Each keeps a completion's place, until that sets out.
        places: list[ExitStack] = []  # Each counts toward max_requests, until its completion ends.
        try:
            self._check_call(requests, call, n)
            places = self._quotas.take(call.tenant, n * len(requests))
            batch = await self._prepare(requests, call)
            account.admit(n * sum(footprint.of_completion(one.submission) for one in batch))
            make_room(self.mesh, [one.submission for one in batch], n, self.vocabulary.digest)
            call.started = True
            for prepared in batch:
                # A scheduler knows of other routers' requests, so it may still refuse a lone one.
                prepared.submission.routing.accepted = n * len(batch) > 1
                for sample in range(n):
                    seeded = _for_sample(prepared, sample)
                    holds.append(hold := self.mesh.held.place(seeded.submission))
                    streams.append(self._complete(len(streams), seeded, sample, call, hold))
            async with aclosing(streams[0] if len(streams) == 1 else merge(streams)) as parts:
                async for index, response, size in parts:
                    account.answered = True
                    if response.finish_reason:
                        places[index].close()
                    yield index, response
                    account.release(size)
        finally:
            for place in holds + places:
                place.close()
            self.calls -= 1
            if self._drained is not None and not self.calls:
                self._drained.set()

    def unread_error(self) -> RequestError:
        stalled = f"the client read nothing for {self.unread_seconds:g} s (--unread-seconds)"
        return RequestError(StatusCode.RESOURCE_EXHAUSTED, stalled)

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the running ones this long."""
        self._drained = asyncio.Event()
        for watcher in self.mesh.watchers:
            watcher()
        if self.calls:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), seconds)
        late = f"{SHUTTING_DOWN}, and the request outlasted {seconds:g} s (--drain-seconds)"
        self.mesh.close(late)

    def _check_call(self, requests: list[GenerateRequest], call: Call, n: int) -> None:
        for request in requests:
            request.request_id = request.request_id or secrets.token_hex(8)
            call.request_id = request.request_id
        if self._drained is not None:
            raise RequestError(StatusCode.UNAVAILABLE, SHUTTING_DOWN)
        if not 0 < len(requests) * n <= MAX_COMPLETIONS:
            raise invalid(
                f"{len(requests)} prompts with n of {n} were asked for; "
                f"a call has 1 to {MAX_COMPLETIONS} completions"
            )

    async def _prepare(self, requests: list[GenerateRequest], call: Call) -> list[Prepared]:
        context, tenant = self.context, call.tenant.name
        size = sum(map(footprint.of_request, requests))
        call.account.admit(size)
        salts = [
            self.tenants.cache_salt(tenant, one.user, one.cache_salt, call.fairness_id)
            for one in requests
        ]
        for request, salt in zip(requests, salts, strict=True):
            if request.WhichOneof("constraint") == "grammar":
                request.grammar = await self._grammars.as_lark(request.grammar, salt, tenant)

        def work() -> list[Prepared]:
            return [prepare(request, self.vocabulary, context) for request in requests]

        constrained = any(request.WhichOneof("constraint") or request.tools for request in requests)
        batch = await self.thread_pools.run(tenant, size, work, inline=not constrained)
        if constrained:  # Schemas are kept parsed, and the wait for a check can be long.
            call.account.admit(sum(map(footprint.of_constraint, batch)))
        for prepared, salt in zip(batch, salts, strict=True):
            prepared.submission.tenant = tenant
            prepared.submission.weight = call.tenant.weight
            prepared.submission.party = party_of(call.fairness_id, prepared.request.user)
            prepared.submission.cache_salt = salt
            if prepared.submission.grammar:
                await self._check_grammar(prepared)
        return batch

    async def _check_grammar(self, prepared: Prepared) -> None:
        request, submission, tools, thinking = prepared
        simpler = partial(build_grammar, request, tools, thinking, self.vocabulary, outline=True)
        submission.grammar, submission.grammar_bytes = await self._grammars.usable(
            submission.grammar, simpler, submission.cache_salt, submission.tenant
        )

    async def _complete(
        self, index: int, prepared: Prepared, sample: int, call: Call, hold: ExitStack
    ) -> AsyncGenerator[_ChargedPart]:
        hold.close()
        account = call.account
        completion = Completion(prepared, self.vocabulary, self.metrics, call.arrived)
        span = self._tracer.start("generate", call.traceparent, call.arrived)
        outcome = ""
        chat = bool(prepared.request.messages)
        fingerprint = ""
        try:
            with closing(Attempts(self._routing, prepared.submission, span, account)) as attempts:
                while True:
                    response = completion.respond(await attempts.outputs())
                    if not fingerprint:  # All its ranks have the same, once one has answered.
                        fingerprint = self._fingerprints.of(attempts.fingerprint, chat=chat)
                    response.system_fingerprint = fingerprint
                    if size := footprint.of_response(response):
                        account.buffer(size)
                    if response.finish_reason:
                        break
                    attempts.advance(response)
                    yield index, response, size
            outcome = FinishReason.Name(response.finish_reason).removeprefix("FINISH_REASON_")
        except INTERRUPTIONS:
            outcome = account.error.code.name if account.error else "cancelled"
            raise
        except BaseException as caught:
            error = as_request_error(caught, prepared.request.request_id)
            outcome = error.code.name
            raise error from None
        finally:
            completion.close(outcome.lower(), span)
            self.metrics.ended(outcome.lower(), call.tenant.name)
            self.metrics.used(call.tenant.name, completion.usage, with_prompt=not sample)
        yield index, response, size


def _for_sample(prepared: Prepared, sample: int) -> Prepared:
    """Adds `sample` to the seed, which wraps around as an int64."""
    if not sample:
        return prepared
    submission = deepcopy(prepared.submission)
    submission.sampling.seed = (submission.sampling.seed + sample + 2**63) % 2**64 - 2**63
    return prepared._replace(submission=submission)
