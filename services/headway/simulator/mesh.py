"""A whole mesh and its clients. The router's part is here, around the real balancer."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from headway.bench.samples import Sample
from headway.bench.workload import Request
from headway.common.errors import HeadwayError
from headway.common.options import Role
from headway.router.ranks.balancer import Balancer, Choice
from headway.router.ranks.view import RankView
from headway.scheduler.policy.request import Progress
from headway.scheduler.settings import Scheduling
from headway.simulator.clock import Clock
from headway.simulator.group import SimulatedGroup
from headway.simulator.rank import SimulatedRank
from headway.simulator.settings import Simulating
from headway.simulator.transfers import Surroundings
from headway.v1.scheduler_pb2 import Resumption, Routing, ServeResponse, Submission
from headway.v1.transfer_pb2 import Lease

MAX_OUTPUT_TOKENS = 10_000_000  # Of one run. Samples keep the time of each.


def run(
    requests: Sequence[Request],
    simulating: Simulating,
    scheduling: Scheduling,
    on_end: Callable[[], None] = lambda: None,
) -> list[Sample]:
    """One sample for each request, in order. `on_end` is called as each ends."""
    if sum(request.max_tokens for request in requests) > MAX_OUTPUT_TOKENS:
        raise HeadwayError(f"the outputs of one simulated run exceed {MAX_OUTPUT_TOKENS:,} tokens")
    return SimulatedMesh(simulating, scheduling).serve(requests, on_end)


class SimulatedMesh:
    """It serves one run. A request's id is its index in that run."""

    def __init__(self, simulating: Simulating, scheduling: Scheduling) -> None:
        self._clock = Clock()
        self._delay = simulating.message_ms / 1e3
        self._balancer = Balancer(round_robin=simulating.routing == "round-robin")
        pool = simulating.kv_blocks * simulating.block_size
        self._context = min(pool, scheduling.max_model_len or pool)
        self._submission_ids = itertools.count(1)
        self._simulating = simulating
        self._scheduling = scheduling
        self._around = Surroundings(simulating.disk_blocks)
        self._prefillers: list[RankView] = []  # Of new requests.
        self._decoders: list[RankView] = []
        self._choices: dict[int, Choice[RankView]] = {}  # Of each request that is under way.
        self.ranks: dict[RankView, SimulatedRank] = {}
        for number, (role, size) in enumerate(simulating.shape):
            group = SimulatedGroup(number, self._clock, simulating, size)
            for index in range(size):
                view = self._start_rank(group, index, role)
        self._clock.run()  # The groups form.
        self._clock.now = 0.0
        if simulating.lose_at is not None:
            self._clock.after(simulating.lose_at, self._lose_rank, group, index, view)
        if simulating.return_at is not None:
            self._clock.after(simulating.return_at, self._start_rank, group, index, role)

    def _start_rank(self, group: SimulatedGroup, index: int, role: Role) -> RankView:
        rank = SimulatedRank(self._clock, self._simulating, self._scheduling, self._around)
        view = RankView()
        self.ranks[view] = rank
        (self._decoders if role == "decode" else self._prefillers).append(view)
        rank.to_worker = partial(group.on_batch, index)
        rank.to_router = partial(self._on_response, view)
        rank.refuse = partial(self._on_refusal, view)
        group.start(index, rank.on_worker_message)
        return view

    def _lose_rank(self, group: SimulatedGroup, index: int, view: RankView) -> None:
        group.kill(index)
        self._prefillers.remove(view)
        self.ranks.pop(view).transfers.die()
        for request, choice in self._choices.items():
            if choice.rank is view:
                self._balancer.settle(choice)
                self._clock.after(self._delay, self._submit, request)

    def serve(
        self,
        requests: Sequence[Request],
        on_end: Callable[[], None] = lambda: None,
        until: Callable[[list[Sample]], bool] = lambda samples: False,
    ) -> list[Sample]:
        """`until` can cut the run short."""
        self._requests = requests
        self._on_end = on_end
        self._samples = [
            Sample(0.0, 0.0, r.prompt_tokens, r.max_tokens, follows=r.follows, pause=r.pause)
            for r in requests
        ]
        self._followers: dict[int, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            if request.follows is None:
                self._clock.after(request.arrival, self._arrive, index)
            else:
                self._followers[request.follows].append(index)
        self._clock.run(partial(until, self._samples))
        return self._samples

    def _arrive(self, index: int) -> None:
        sample = self._samples[index]
        sample.planned = self._clock.now
        sample.sent = sample.planned
        if not sample.prompt_tokens:
            self._end(index, "the prompt has no words")
        elif sample.prompt_tokens + sample.max_tokens > self._context:
            self._end(index, f"over the context of {self._context} tokens (see --kv-blocks)")
        elif self._decoders and all(not view.room for view in self._decoders):
            self._end(index, "the queue of every decode rank is full (--max-queue)")
        else:
            self._clock.after(self._delay, self._submit, index)

    def _submit(self, index: int, lease: Lease | None = None) -> None:
        request, delivered = self._requests[index], len(self._samples[index].chunks)
        resumption = Resumption(output_token_ids=[0] * delivered)
        hand_off = bool(self._decoders) and lease is None
        routing = Routing(accepted=index in self._choices, hand_off=hand_off, lease=lease)
        submission = Submission(
            id=next(self._submission_ids),
            prompt_token_ids=_token_ids(request),
            max_tokens=request.max_tokens,
            resumed=resumption if index in self._choices else None,
            routing=routing,
        )
        # Ranks that are loading experts get requests only if all are, and then keep them waiting.
        known = [v for v in (self._decoders if lease else self._prefillers) if v.info.max_queue]
        ready = [view for view in known if not view.status.cause]
        lenders = [view for view in self.ranks if view.prefix_address and not view.status.cause]
        choice = self._balancer.choose(ready or known, submission, lenders)
        self._choices[index] = choice
        choice.rank.sent(submission.id, choice.tokens)
        if choice.hint is not None:
            submission.routing.hint.CopyFrom(choice.hint)
        self._clock.after(self._delay, self.ranks[choice.rank].submit, index, submission)

    def _on_response(
        self, view: RankView, response: ServeResponse | None, progress: list[Progress]
    ) -> None:
        if view not in self.ranks:
            return
        if response is not None:
            view.update(response)
        for one in progress:
            request = one.request
            sample = self._samples[one.request.id]
            if not sample.chunks and request.first_admission is not None:
                sample.cached_tokens = request.first_admission.cached_tokens
            sample.chunks.append((self._clock.now + self._delay, 1))
            if one.first:
                self._balancer.settle(self._choices[request.id])
            if one.handed_off:
                self._submit(request.id, request.lease)
            elif one.finish:
                del self._choices[request.id]
                self._clock.after(self._delay, self._end, request.id, None)

    def _on_refusal(self, view: RankView, index: int, error: str) -> None:
        if view in self.ranks:
            self._balancer.settle(self._choices.pop(index))
            self._end(index, error)

    def _end(self, index: int, error: str | None) -> None:
        self._samples[index].ended = self._clock.now
        self._samples[index].error = error
        self._on_end()
        for follower in self._followers.pop(index, ()):
            self._clock.after(self._requests[follower].pause, self._arrive, follower)


def _token_ids(request: Request) -> Sequence[int]:
    """There is no tokenizer: a word stands for a token."""
    if isinstance(request.prompt, str):
        return [zlib.crc32(word.encode()) >> 1 for word in request.prompt.split()]
    return request.prompt
