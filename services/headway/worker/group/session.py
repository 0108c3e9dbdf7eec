"""A worker's dealings with its scheduler. No I/O, clock or thread.

Sequences and KV blocks belong to a *session*. It outlasts epochs, and ends only when the scheduler
is lost or the group cannot go on.
"""

from collections.abc import Callable

from headway.engine.step import ProtocolError
from headway.v1.batch_pb2 import Batch, ForwardComplete
from headway.v1.worker_pb2 import AttachResponse, Membership


class Session:
    def __init__(self, to_scheduler: Callable[[AttachResponse], None]) -> None:
        self._to_scheduler = to_scheduler
        self.attached = False
        self._told: Membership | None = None
        self._become(0)

    def _become(self, id: int) -> None:
        self.id = id  # 0 while there is none.
        self._step = 1  # Of the batch that the worker has, or needs next.
        self._woken = False
        self._asks_to_drain = False  # Whether its own scheduler does.
        self.drains_group = False  # Whether it asks that of every rank.
        self._draining = False
        self._answered = False  # Whether the scheduler has said that it is drained.

    @property
    def drained(self) -> bool:
        return not self.id or self._answered

    def attach(self) -> None:
        self.attached = True
        self._told = None

    def detach(self) -> None:
        self.attached = False
        self._become(0)

    def begin(self, id: int) -> None:
        self._become(id)
        self._to_scheduler(AttachResponse(session_began=id))

    def end(self, cause: str) -> None:
        if self.id:
            self._become(0)
            self._to_scheduler(AttachResponse(session_ended=cause))

    def describe(self, membership: Membership) -> None:
        """Tells the scheduler, if that is news to it."""
        if not self.attached or membership == self._told:
            return
        self._told = membership
        self._to_scheduler(AttachResponse(membership=membership))
        if membership.cause and not self.id:
            self._to_scheduler(AttachResponse(session_ended=membership.cause))

    def accepts(self, batch: Batch) -> bool:
        """A batch of a session that has ended is dropped."""
        if not self.id or batch.session != self.id:
            return False
        if batch.step != self._step:
            raise ProtocolError(f"a batch for step {batch.step} came during step {self._step}")
        return True

    def wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._to_scheduler(AttachResponse(wake=self._step))

    def complete(self, result: ForwardComplete) -> None:
        if self.id and result.session == self.id:
            self._step += 1
            self._woken = False
            self._to_scheduler(AttachResponse(forward_complete=result))

    def ask_to_drain(self, id: int, *, whole_group: bool) -> None:
        if id and id == self.id:
            self._asks_to_drain = True
            self.drains_group |= whole_group

    def follow_draining(self, *, with_group: bool) -> None:
        draining = with_group or self._asks_to_drain
        if not self.id or draining == self._draining:
            return
        self._draining = draining
        self._answered = False
        self._to_scheduler(AttachResponse(draining=draining))

    def on_drained(self, id: int) -> None:
        if id == self.id and self._draining:
            self._answered = True
