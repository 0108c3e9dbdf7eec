"""Runs the engine in lockstep with the group, on the thread that has the batch."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from headway.common.service.process import DETAIL
from headway.engine.exchange.channels import GroupBrokenError, PeerChannels
from headway.engine.step import ProtocolError, Step
from headway.v1.batch_pb2 import Batch, ForwardComplete
from headway.worker.group.recent_load import RecentLoad
from headway.worker.group.shared import SharedMember
from headway.worker.group.traffic import Traffic
from headway.worker.metrics import WorkerMetrics
from headway.worker.watchdog import Watchdog

if TYPE_CHECKING:
    from headway.engine.emulated import EmulatedEngine
    from headway.engine.engine import Engine

log = logging.getLogger(__name__)


class Steps:
    def __init__(
        self,
        shared: SharedMember,
        traffic: Traffic,
        engine: "Engine | EmulatedEngine",
        watchdog: Watchdog,
        metrics: WorkerMetrics,
        load: RecentLoad | None,
    ) -> None:
        self._shared = shared
        self._traffic = traffic
        self._engine = engine
        self._watchdog = watchdog
        self._metrics = metrics
        self._load = load

    def run(self, batch: Batch, flush: Callable[[], None]) -> ForwardComplete | None:
        """Runs the batch in as many epochs as it takes, unless it is dropped with its session.
        `flush` sends its forward-complete, and whatever can wait comes after that."""
        shared, member, engine = self._shared, self._shared.member, self._engine

        def take_step() -> tuple[Step | None, PeerChannels] | None:
            if member.batch is not batch:
                return None, self._traffic.channels
            return (step, self._traffic.channels) if (step := member.take_step()) else None

        result = None
        while result is None:
            step, channels = shared.wait_for(take_step)  # Until every member has its batch.
            if step is None:
                return None
            cause = ""
            self._watchdog.note_progress()
            self._watchdog.channels = channels
            try:
                result = engine.run(step, channels, self._watchdog.note_progress)
            except (GroupBrokenError, ProtocolError) as error:
                cause = str(error)
                _log_break("a step broke off", error)
            finally:
                self._watchdog.channels = None
                with shared:
                    member.end_step(result, cause)
        flush()
        if step and step.tokens:
            self._metrics.note_step(batch, result, engine.exchange_seconds)
            if self._load is not None and step.counts_as_load:
                self._load.note_step(engine.tokens_by_expert)
        return result

    def stand_in(self) -> None:
        """Runs the next empty batch with which the worker serves its experts, for want of a
        scheduler."""
        member = self._shared.member
        batch = self._shared.wait_for(lambda: member.batch if member.must_stand_in else None)
        self.run(batch, flush=lambda: None)


def connect_next_epoch(
    shared: SharedMember, traffic: Traffic, connect: Callable[[PeerChannels], None]
) -> None:
    """For a transport that must connect before an epoch's first step."""
    channels = shared.wait_for(lambda: traffic.channels if shared.member.is_connecting else None)
    connected = True
    try:
        connect(channels)
    except (GroupBrokenError, ProtocolError) as error:
        connected = False
        _log_break("the collective group did not form", error)
    with shared as member:
        member.end_connecting(channels.epoch, connected=connected)


def _log_break(what: str, error: Exception) -> None:
    level = DETAIL if isinstance(error, GroupBrokenError) else logging.ERROR
    log.log(level, "%s: %s", what, error)
