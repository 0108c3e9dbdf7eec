"""One rank's real scheduler, between a simulated router and a simulated worker."""

import math
from collections.abc import Callable

from headway.common.errors import RequestError
from headway.scheduler import limits
from headway.scheduler.policy.cache.feed import CacheFeed
from headway.scheduler.policy.core import Scheduler
from headway.scheduler.policy.dispatch import Dispatcher
from headway.scheduler.policy.request import Progress, Request
from headway.scheduler.settings import Scheduling
from headway.simulator.clock import Clock
from headway.simulator.settings import Simulating
from headway.simulator.transfers import SimulatedTransfers, Surroundings
from headway.v1.batch_pb2 import Batch
from headway.v1.fingerprint_pb2 import Fingerprint
from headway.v1.scheduler_pb2 import Counters, RankInfo, RankStatus, ServeResponse, Submission
from headway.v1.transfer_pb2 import Lease
from headway.v1.worker_pb2 import AttachResponse, Membership, WorkerInfo


class SimulatedRank:
    """A request keeps its id from rank to rank. The mesh sets the three ends below."""

    to_worker: Callable[[Batch], None]
    to_router: Callable[[ServeResponse | None, list[Progress]], None]
    refuse: Callable[[int, str], None]

    def __init__(
        self, clock: Clock, simulating: Simulating, scheduling: Scheduling, around: Surroundings
    ) -> None:
        self._clock = clock
        self._delay = simulating.message_ms / 1e3
        self.counters = Counters()
        self.transfers = SimulatedTransfers(
            clock, simulating, around, scheduling.lease_seconds, self.on_worker_message
        )
        worker = WorkerInfo(
            fingerprint=Fingerprint(block_size=simulating.block_size),
            capacity=simulating.capacity,
            address=self.transfers.address,
            has_store=simulating.disk_blocks > 0,
        )
        self.scheduler = Scheduler(scheduling, worker, self.counters, self.transfers.on_command)
        self._dispatcher = Dispatcher(self.scheduler, 0, self._send)
        self._info = RankInfo(max_queue=scheduling.max_queue, lends_prefixes=True, worker=worker)
        self._feed = CacheFeed(self.scheduler.pool)
        self._last_submission = 0
        self._alarm = math.inf
        self._membership = Membership()
        self._told: object = None  # What the last status was made from.

    def submit(self, request_id: int, submission: Submission) -> None:
        self._last_submission = submission.id
        try:
            limits.displaced_by(submission, self._dispatcher, self._info)  # Of one tenant, none.
        except RequestError as error:
            self._clock.after(self._delay, self.refuse, request_id, error.message)
        else:
            request = Request.of(request_id, submission, self._clock.now)
            if submission.routing.hand_off:
                request.lease = Lease()
            self._dispatcher.submit(request, self._clock.now)
        self._tell([])

    def on_worker_message(self, message: AttachResponse) -> None:
        match message.WhichOneof("kind"):
            case "membership":
                self._membership = message.membership
                self._tell([])
            case "session_began":
                self._dispatcher.session = message.session_began
                self._tell([])
            case "wake":
                self._dispatcher.wake(message.wake, self._clock.now)
            case "forward_complete":
                progress = self._dispatcher.complete(message.forward_complete, self._clock.now)
                self._tell(progress)
                for one in progress:
                    if one.first and not one.handed_off:  # It may have had no block to fetch.
                        self._clock.after(2 * self._delay, self.transfers.end_lease, one.request.id)
            case _:
                self._dispatcher.hear(message, self._clock.now)
                self._tell([])

    def _send(self, batch: Batch) -> None:
        self._clock.after(self._delay, self.to_worker, batch)

    def _ring(self) -> None:
        self._alarm = math.inf
        self._dispatcher.advance(self._clock.now)
        self._tell([])

    def _tell(self, progress: list[Progress]) -> None:
        if not self._dispatcher.session:
            return
        if (alarm := max(self._dispatcher.alarm, self._clock.now)) < self._alarm:
            self._alarm = alarm
            self._clock.after(alarm - self._clock.now, self._ring)
        response = self._news()
        if response is not None or progress:
            self._clock.after(self._delay, self.to_router, response, progress)

    def _news(self) -> ServeResponse | None:
        """Most steps change nothing that the balancer reads."""
        load, cache = self._dispatcher.load(), self._feed.take(self)
        load.ClearField("step_gap_seconds")
        state = self._last_submission, self._membership, load
        if cache is None and state == self._told:
            return None
        self._told = state
        status = RankStatus(
            cause=self._membership.cause, info=self._info, membership=self._membership, load=load
        )
        return ServeResponse(status=status, last_submission=self._last_submission, cache=cache)
