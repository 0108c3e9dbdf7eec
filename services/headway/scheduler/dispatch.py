"""When a batch is sealed. No I/O, clock or tensor."""

from collections.abc import Callable

from headway.scheduler.core import Scheduler
from headway.scheduler.request import Progress, Request
from headway.v1.worker_pb2 import Batch, ForwardComplete, Wake


class Dispatcher:
    """Keeps at most one batch in flight, and seals the next on forward-complete, on an arrival
    while the worker is idle, or when a peer opens a step. Only that last batch can be empty.

    Under `eager`, the new requests of step n + 1 are fixed when step n begins, or at the first
    arrival after that if none was waiting. Later ones are held until step n + 1 has been sealed.
    """

    def __init__(
        self, scheduler: Scheduler, epoch: int, send: Callable[[Batch], None], *, eager: bool
    ) -> None:
        self.scheduler, self._epoch, self._send, self._eager = scheduler, epoch, send, eager
        self._sealed = 0  # The last step sealed.
        self._in_flight = False
        self._chosen = False  # Whether `eager` has fixed the next step's new requests.
        self._held: dict[int, Request] = {}

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting) + len(self._held)

    def submit(self, request: Request, now: float) -> None:
        request.arrival_step = self._sealed
        if self._chosen:
            self._held[request.id] = request
            return
        self.scheduler.add(request)
        if self._in_flight:
            self._chosen = self._eager
        else:
            self._seal(now)

    def cancel(self, request_id: int) -> None:
        self._held.pop(request_id, None)
        self.scheduler.cancel(request_id)

    def wake(self, wake: Wake, now: float) -> None:
        if wake.epoch == self._epoch and wake.step > self._sealed and not self._in_flight:
            self._seal(now)

    def complete(self, result: ForwardComplete, now: float) -> list[Progress]:
        if (result.epoch, result.step) != (self._epoch, self._sealed) or not self._in_flight:
            return []
        self._in_flight = False
        progress = self.scheduler.complete(result)
        if not self._has_work():
            self._let_held_in()
        if self._has_work():
            self._seal(now)
        return progress

    def _has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def _seal(self, now: float) -> None:
        self._sealed += 1
        self._in_flight = True
        batch = self.scheduler.seal(self._sealed, now)
        batch.epoch = self._epoch
        self._send(batch)
        self._let_held_in()
        self._chosen = self._eager and bool(self.scheduler.waiting)

    def _let_held_in(self) -> None:
        for request in self._held.values():
            self.scheduler.add(request)
        self._held.clear()
        self._chosen = False
