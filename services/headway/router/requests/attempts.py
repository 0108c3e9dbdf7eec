"""Runs one request on as many ranks as it takes: the first, a hand-off, and replays."""

import asyncio
import logging
from array import array
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import AsyncExitStack
from copy import deepcopy
from dataclasses import dataclass, field

from grpc import StatusCode

from headway.common.errors import RequestError
from headway.common.service.logs import Fields, log_request
from headway.common.service.tracing import Span
from headway.router.memory import Account
from headway.router.metrics import RequestMetrics
from headway.router.ranks.admission import with_context, with_role, with_tokenizer
from headway.router.ranks.balancer import Balancer, Choice
from headway.router.ranks.discovery import Mesh
from headway.router.ranks.link import Attempt, RankLink, RankLostError, Strike
from headway.router.requests.quarantine import (
    BAN_SECONDS,
    MAX_STRIKES,
    QUARANTINE_STRIKES,
    Quarantine,
)
from headway.router.requests.validation import check_length
from headway.v1.inference_pb2 import GenerateResponse
from headway.v1.scheduler_pb2 import Output, Resumption, Routing, Submission
from headway.v1.transfer_pb2 import Lease

MAX_LOSSES = 32  # Ranks lost in a row with no token in between, whoever is to blame.
QUARANTINE_LOSSES = MAX_LOSSES // 2  # So that a culprit that gets no strike ends alone.


@dataclass
class RoutingState:
    """What all the requests of a router share."""

    mesh: Mesh
    balancer: Balancer
    metrics: RequestMetrics
    hold_seconds: float
    tokenizer_digest: str = ""
    quarantine: Quarantine = field(default_factory=Quarantine)


class Attempts:
    """The next attempt starts only when the client reads. So a request never runs on two ranks,
    and the next rank starts from exactly the output that has been delivered."""

    def __init__(
        self, routing: RoutingState, submission: Submission, span: Span, account: Account
    ) -> None:
        """`submission` is never changed. Each attempt sends a copy, with the progress so far."""
        self._routing = routing
        self._original = submission
        self._span = span
        self._account = account
        self._prompt_length = len(submission.prompt_token_ids)
        self._scoring = submission.sampling.HasField("prompt_logprobs")

        self._max_tokens = submission.max_tokens  # If 0, the first attempt sets it.
        self._output = array("i")  # The tokens that have been delivered.
        self._scored = 0  # Prompt log-probabilities that have been delivered.
        self._resumed = False  # Whether some rank has accepted the request before.
        self._was_held = False

        self._attempt: Attempt | None = None
        self._choice: Choice[RankLink] | None = None  # Of its rank, until the first output there.
        self._leased: Attempt | None = None  # The prefill rank's, until the decode rank answers.
        self._has_output = False  # From then on, it needs ranks that give the same bits.
        self.fingerprint = b""  # Serialised, of the rank that it was last sent to.

        self._strikes: list[Strike] = []
        self._losses = 0
        self._lost_epoch = 0
        self._reporters: set[RankLink | None] = set()  # Of the last fault.
        self._last_loss = ""

    async def outputs(self) -> deque[Output]:
        """Waits for outputs, of which the caller takes at least one. Raises RequestError."""
        while True:
            try:
                attempt = self._attempt or await self._start()
                await attempt.wait()
            except RankLostError as loss:
                self._note_loss(loss)
                continue
            self._settle_choice()
            self._end_lease()
            self._has_output = True
            self._lost_epoch = 0
            if attempt.lease is None:  # Otherwise the decode rank has yet to survive it.
                self._strikes.clear()
                self._losses = 0
            return attempt.unread

    def advance(self, response: GenerateResponse) -> None:
        """Notes what is being delivered of an unfinished request, and hands it off if it is due."""
        self._output.extend(response.token_ids)
        if self._scoring:
            self._scored += len(response.prompt_logprobs)
        attempt = self._attempt
        if attempt is not None and attempt.lease is not None and not attempt.unread:
            self._hand_off(attempt)

    def close(self) -> None:
        self._settle_choice()
        self._end_lease()
        if self._attempt is not None:
            self._attempt.close()

    @property
    def _standing_strikes(self) -> int:
        return sum(not strike.withdrawn for strike in self._strikes)

    @property
    def _is_suspect(self) -> bool:
        return self._standing_strikes >= QUARANTINE_STRIKES or self._losses >= QUARANTINE_LOSSES

    def _hand_off(self, prefill: Attempt) -> None:
        self._attempt = None
        self._leased = prefill
        self._resumed = True
        usable = self._usable()
        if ranks := with_role(usable, "decode") or with_role(usable, "mixed"):
            self._attempt = self._submit(ranks, lease=prefill.lease)
        elif prefill.open:  # The prefill rank goes on, from its prefix cache.
            self._end_lease()
            self._attempt = self._submit([prefill.link])

    async def _start(self) -> Attempt:
        quarantine = self._routing.quarantine
        if quarantine.is_banned(self._original):
            raise RequestError(
                StatusCode.ABORTED,
                f"the same prompt has brought its rank down in the last {BAN_SECONDS:g} s",
            )
        while True:
            ranks = await self._wait_for_ranks()
            if not self._is_suspect:
                self._attempt = self._submit_for_prefill(ranks)
                return self._attempt
            async with AsyncExitStack() as turn:  # Never kept while there is no rank to run on.
                with self._routing.mesh.held.place(self._original):
                    await turn.enter_async_context(quarantine.turn(self._original.tenant))
                if ranks := self._usable():
                    self._attempt = self._submit_for_prefill(ranks)
                    await self._attempt.wait()
                    return self._attempt

    def _submit_for_prefill(self, ranks: list[RankLink]) -> Attempt:
        if self._original.grammar:
            ranks = with_tokenizer(ranks, self._routing.tokenizer_digest)
        if not ranks:
            raise RequestError(
                StatusCode.UNAVAILABLE,
                "the output cannot be constrained, since no ready rank has this router's "
                "tokenizer: give the router and the workers the same model and the same "
                "--tokenizer",
            )
        if not self._resumed:
            ranks = self._fit_context(ranks)
        # The lost rank's group may have to load its experts, or be unable to go on.
        ranks = [rank for rank in ranks if rank.epoch != self._lost_epoch] or ranks
        return self._submit(
            with_role(ranks, "prefill", "mixed") or ranks,
            decoders=with_role(ranks, "decode") or with_role(ranks, "mixed"),
        )

    def _submit(
        self,
        ranks: list[RankLink],
        *,
        decoders: Sequence[RankLink] = (),
        lease: Lease | None = None,
    ) -> Attempt:
        """`decoders` are the ranks that a prefill rank could hand the request off to."""
        work = deepcopy(self._original)
        work.traceparent = self._span.traceparent
        work.routing.MergeFrom(Routing(accepted=self._resumed or self._was_held, lease=lease))
        if self._resumed:
            work.resumed.CopyFrom(Resumption(output_token_ids=self._output, scored=self._scored))
        self._settle_choice()
        choice = self._routing.balancer.choose(ranks, work, self._routing.mesh.ready)
        self._choice = choice
        rank = choice.rank
        if not self._original.max_tokens:  # A rank can come back with a smaller KV pool.
            room = rank.info.max_model_len - self._prompt_length
            self._max_tokens = min(self._max_tokens, room)
        self.fingerprint = rank.fingerprint
        hand_off = (
            rank.info.role == "prefill"
            and not self._is_suspect
            and any(decoder.fingerprint == rank.fingerprint for decoder in decoders)
        )
        self._span.event("sent", {"group": rank.info.group, "rank": rank.info.rank})
        work.routing.MergeFrom(Routing(hand_off=hand_off, hint=choice.hint))
        work.max_tokens = self._max_tokens
        return rank.submit(work, choice.tokens, self._account)

    async def _wait_for_ranks(self) -> list[RankLink]:
        mesh, seconds = self._routing.mesh, self._routing.hold_seconds
        if ranks := self._usable():
            return ranks
        if not mesh.has_served:
            raise RequestError(StatusCode.UNAVAILABLE, mesh.cause)
        self._was_held = True
        can_give_way = not (self._resumed or self._original.routing.accepted)
        try:
            with mesh.held.place(self._original, self._account if can_give_way else None):
                async with asyncio.timeout(seconds):
                    while not (ranks := self._usable()):
                        await mesh.wait_for_change()
        except TimeoutError:
            unlike = "no ready rank has the fingerprint and the context that the request began with"
            if self._is_suspect:
                unlike += ", in a group that has more than half of its ranks"
            causes = filter(None, [self._last_loss, unlike if mesh.ready else mesh.cause])
            waited = f"waited {seconds:g} s for a rank (--hold-seconds): {'; '.join(causes)}"
            raise RequestError(StatusCode.UNAVAILABLE, waited) from None
        return ranks

    def _usable(self) -> list[RankLink]:
        ready = self._routing.mesh.ready
        if not self._resumed:
            return ready
        if self._is_suspect:  # It must not take the rest of a group down.
            links = self._routing.mesh.links.values()
            lost = Counter(link.info.group for link in links if not link.status.membership.ranks)
            ready = [rank for rank in ready if not _is_depleted(rank, lost[rank.info.group])]
        if self._has_output:
            ready = [rank for rank in ready if rank.fingerprint == self.fingerprint]
        ranks = with_context(ready, self._prompt_length + self._max_tokens)
        if not ranks and not self._original.max_tokens:
            return with_context(ready, self._prompt_length + len(self._output) + 1)
        return ranks

    def _fit_context(self, ranks: list[RankLink]) -> list[RankLink]:
        """The ranks whose context holds the request. An unset max_tokens is taken from the
        smallest of them, so that it does not depend on which one is chosen."""
        roomy = with_context(ranks, self._prompt_length + max(self._max_tokens, 1))
        contexts = [rank.info.max_model_len for rank in roomy or ranks]
        context = min(contexts) if roomy else max(contexts)
        check_length(self._prompt_length, self._max_tokens, context)
        if not self._max_tokens:
            self._max_tokens = context - self._prompt_length
        return roomy

    def _note_loss(self, loss: RankLostError) -> None:
        self._end_lease()
        link = self._attempt.link if self._attempt else None
        epoch = link.last_epoch if link else 0
        # Each rank of a group that stops reports that once. A lost scheduler ends no epoch.
        same_fault = epoch == self._lost_epoch and link not in self._reporters
        if not same_fault:
            self._reporters.clear()
        self._reporters.add(link)
        self._attempt = None
        self._resumed = True
        self._lost_epoch = epoch
        self._last_loss = str(loss)
        self._losses += 1
        if self._losses >= MAX_LOSSES:
            lost = f"lost its rank {self._losses} times with no progress; the last time: {loss}"
            raise RequestError(StatusCode.UNAVAILABLE, f"the request {lost}")
        if same_fault:
            return
        if loss.strike is not None:
            self._strikes.append(loss.strike)
        fields: Fields = {"request_id": self._original.request_id}
        if self._standing_strikes >= MAX_STRIKES:
            self._routing.quarantine.ban(self._original)
            log_request("gave up on a request that may kill workers", fields, logging.ERROR)
            raise RequestError(
                StatusCode.ABORTED,
                f"the request's rank failed {MAX_STRIKES} times in a row while running it, so it "
                f"may be the cause; the last time: {loss}",
            )
        self._routing.metrics.replays.inc()
        self._span.event("replay", {"cause": str(loss)})
        log_request("replaying", fields | {"cause": str(loss)})

    def _settle_choice(self) -> None:
        if self._choice is not None:
            self._routing.balancer.settle(self._choice)
            self._choice = None

    def _end_lease(self) -> None:
        if self._leased is not None:
            self._leased.close()
            self._leased = None


def _is_depleted(rank: RankLink, known_losses: int) -> bool:
    """Whether its group has lost half of its ranks. The router may know of a loss before it."""
    whole = rank.status.membership.configured_ranks
    return 0 < whole <= 2 * max(known_losses, whole - rank.status.membership.ranks)
