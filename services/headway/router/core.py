"""The router's one request path. Every front end is an adapter over `Router.generate`."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor

from grpc import StatusCode

from headway.common.errors import RequestError
from headway.router import validation
from headway.router.balancer import Balancer
from headway.router.completion import Completion
from headway.router.link import RankLink
from headway.router.metrics import RequestMetrics
from headway.router.vocabulary import Vocabulary
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse
from headway.v1.scheduler_pb2 import Submission

# A larger request is tokenised on another thread, so that it does not hold up running streams.
INLINE_BYTES = 4096


class Router:
    def __init__(self, vocabulary: Vocabulary, schedulers: list[str]) -> None:
        self._vocabulary = vocabulary
        self._balancer = Balancer()
        self._tokenising = ThreadPoolExecutor(2)
        self.metrics = RequestMetrics()
        self.watchers: list[Callable[[], None]] = []  # Called when a rank's readiness changes.
        self.links = [RankLink(a, vocabulary.config_digest, self._changed) for a in schedulers]

    @property
    def ready(self) -> bool:
        return any(link.ready for link in self.links)

    @property
    def cause(self) -> str:
        """Why no rank is ready."""
        causes = (f"scheduler at {link.address}: {link.cause}" for link in self.links[:4])
        return f"no rank is ready ({'; '.join(causes)})"

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse]:
        """Raises RequestError. Closing the generator cancels the request."""
        arrived = time.monotonic()
        if request.ByteSize() <= INLINE_BYTES:
            submission = validation.prepare(request, self._vocabulary)
        else:
            submission = await asyncio.get_running_loop().run_in_executor(
                self._tokenising, validation.prepare, request, self._vocabulary
            )
        request.request_id = request.request_id or secrets.token_hex(8)
        link = self._choose(submission)
        ticket = link.submit(submission)
        try:
            completion = Completion(request, submission, self._vocabulary, self.metrics, arrived)
            while True:
                await ticket.wait()
                response = completion.respond(ticket.unread)
                if response.finish_reason:
                    break
                yield response
        finally:
            link.cancel(ticket)
        yield response

    def _choose(self, submission: Submission) -> RankLink:
        contexts = {
            link: link.status.max_model_len for link in self.links if link.ready and link.status
        }
        if not contexts:
            raise RequestError(StatusCode.UNAVAILABLE, self.cause)
        # An unset max_tokens must not depend on the rank, so it goes by the smallest that will do.
        needed = len(submission.prompt_token_ids) + max(submission.max_tokens, 1)
        roomy = [link for link, context in contexts.items() if context >= needed]
        validation.fit(
            submission, min((contexts[link] for link in roomy), default=max(contexts.values()))
        )
        return roomy[self._balancer.choose([link.load for link in roomy])]

    def _changed(self) -> None:
        for watcher in self.watchers:
            watcher()
