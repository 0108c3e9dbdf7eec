"""The `shm` expert exchange: shared memory between the ranks of a host, and links to the others.

kernels/cpu/carriers/segment.h does a layer's work. This plans each step, and shows the segment as
tensors. For a model with no experts, a segment only lets the ranks lend one another their cores.
"""

import logging
import mmap
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from headway.common.errors import HeadwayError
from headway.common.host.resources import cpu_quota
from headway.common.steps.limits import SEGMENT_ROWS
from headway.engine.exchange.channels import GroupBrokenError, PeerChannels
from headway.engine.exchange.linked import LinkedExchange
from headway.engine.exchange.meeting import Meeting, meet
from headway.engine.step import Step
from headway.models.exchange import Exchange, Tokens
from headway.models.spec import ModelSpec
from headway.ops.native import NativeOps
from headway.ops.weights import Packed
from headway.v1.exchange_pb2 import SegmentOffer, StepId

log = logging.getLogger(__name__)

VIEWS_KEPT = 64

# Paddle lets go of a tensor's memory under a lock of its own. If that ended the mapping, which
# releases the GIL, a thread that took the GIL and then wanted the lock would wait for ever.
_mappings: set[mmap.mmap] = set()


class SharedExchange:
    """Its turns are those through the segment, and then that of the peers on other hosts.

    A segment passes to the next epoch only if the same ranks have all completed the same step. So
    its counters agree, and a rank that wakes up in an old one can harm nobody.
    """

    def __init__(self, spec: ModelSpec, rank: int, ops: NativeOps, threads: int) -> None:
        self._spec = spec
        self._rank = rank
        self._ops = ops
        self._threads = threads
        self._epoch = 0
        self._ranks: list[int] = []  # Of that epoch.
        self._members = [rank]  # Those of them that share its segment.
        self._step = 0  # The last that it began.
        self._completed: StepId | None = None  # That step, unless it broke or outlived its epoch.
        self._segment: Any = None  # If a peer shares it.
        self._rows: Any = None  # Gives a range of its rows as `Tokens`.
        self._channels: PeerChannels | None = None  # Only in a step, once the ranks have met.
        self._remote = LinkedExchange(spec, rank)
        self._said = ""
        self.turns = range(0)
        self.pools_cores = False  # Whether this rank can borrow the cores of all its peers.

    def begin(self, step: Step, channels: PeerChannels) -> Exchange:
        if channels.epoch != self._epoch:
            self._meet(channels, list(step.headers))
            _close_unused_mappings()
        self._channels, self._step = channels, step.number
        if self._segment is None:
            return self._remote.begin(step, channels)
        channels.check()
        remote = [rank for rank in step.headers if rank not in self._members]
        self._remote.begin(step, channels, remote)
        self._local_turns = 0
        return self

    def enter(self, token_counts: Mapping[int, int]) -> None:
        if not self._spec.sparse_layers:
            self._segment.begin(first_row=0, rows=0, senders=0)
            return
        if self._local_turns:
            self._wait_until_unused()
        self._remote.enter(token_counts)
        counts = [token_counts[rank] for rank in self._members]
        room = SEGMENT_ROWS - len(counts)  # Each member's share of a turn is rounded up.
        self._local_turns = -(-sum(counts) // room)
        self.turns = range(self._local_turns + len(self._remote.turns))
        shares = [-(-count // max(self._local_turns, 1)) for count in counts]
        self._first_row = sum(shares[: self._member])
        self._share = shares[self._member]
        self._batch: Tokens | None = self._rows(0, sum(shares)) if self._local_turns else None
        senders = sum(1 << member for member, share in enumerate(shares) if share)
        self._segment.begin(first_row=self._first_row, rows=self._share, senders=senders)

    def end(self, *, completed: bool) -> None:
        channels, self._channels = self._channels, None  # First, so that no abort comes unnoticed.
        self._completed = None
        if completed and channels is not None and not channels.ended.done():
            self._completed = StepId(epoch=channels.epoch, number=self._step)
        if self._segment is not None:
            self._segment.end()

    def send(self, reader: Packed, own: Tokens) -> None:
        self._segment.send(x=own.x, ids=own.ids, turn=0)
        self._remote.send(reader, own)

    def gather(self, reader: Packed, turn: int, own: Tokens | None) -> Tokens | None:
        if turn >= self._local_turns:
            return self._remote.gather(reader, turn - self._local_turns, None)
        if own is not None and turn:
            self._wait(self._segment.collect)
            self._segment.copy_results(out=own.out, turn=turn - 1)
            self._segment.send(x=own.x, ids=own.ids, turn=turn)
        self._wait(self._segment.gather)
        return self._batch

    def give_back(self, turn: int) -> None:
        if turn >= self._local_turns:
            self._remote.give_back(turn - self._local_turns)
        else:
            self._segment.give_back()

    def collect(self, own: Tokens) -> Tensor:
        self._wait(self._segment.collect)
        if self._local_turns == 1:  # The results can stay where they are.
            own = self._rows(self._first_row, self._first_row + len(own.x))
        else:
            self._segment.copy_results(out=own.out, turn=self._local_turns - 1)
        return self._remote.collect(own)

    def _wait_until_unused(self) -> None:
        """Rows may change hands only when no member reads them. Between steps, the headers see to
        that. Within one, every member sends no rows, and waits for all the others to."""
        self._segment.begin(first_row=0, rows=0, senders=(1 << len(self._members)) - 1)
        unsent = self._rows(0, 1)
        self._segment.send(x=unsent.x, ids=unsent.ids, turn=0)
        self._wait(self._segment.gather)

    def _wait(self, wait: Callable[[], bool]) -> None:
        assert self._channels is not None
        self._channels.waits_elsewhere = True
        has_arrived = wait()
        self._channels.waits_elsewhere = False
        if not has_arrived:
            raise GroupBrokenError("a rank of this host has left the step")

    def _abort_if_running(self, ended: object) -> None:
        """Between steps it leaves the segment alone: the others may be finishing the last one."""
        if self._channels is not None and self._segment is not None:
            self._segment.abort()

    def _meet(self, channels: PeerChannels, ranks: list[int]) -> None:
        spec, module = self._spec, self._ops.module
        rows = SEGMENT_ROWS if spec.sparse_layers else 0
        shape = module.SegmentShape(rows=rows, width=spec.hidden_size, top_k=spec.top_k)
        completed = self._completed if ranks == self._ranks else None
        offer = SegmentOffer(threads=self._threads, completed=completed)
        with meet(channels, self._rank, ranks, shape.bytes, offer) as meeting:
            if meeting is not None:
                self._replace_segment(meeting, ranks, shape)
        channels.ended.add_done_callback(self._abort_if_running)
        self._epoch, self._ranks = channels.epoch, ranks

    def _replace_segment(self, meeting: Meeting, ranks: list[int], shape: Any) -> None:
        # Dropping a segment ends its waits, so the old one has stayed until all have left it.
        self._segment = self._batch = self._rows = None
        self._members = meeting.members
        cause = meeting.cause or "they did not open this rank's segment"
        if len(self._members) > (most := self._ops.module.MAX_MEMBERS):
            cause = f"at most {most} ranks can share a segment"
            self._members = [self._rank]
        if len(self._members) > 1:
            self._open(meeting, shape)
        self.pools_cores = self._members == ranks and self._threads < _all_threads(meeting)
        self._log_choice(ranks, cause)

    def _open(self, meeting: Meeting, shape: Any) -> None:
        self._member = meeting.members.index(self._rank)
        self._segment = self._ops.module.Segment(
            fd=meeting.fd,
            shape=shape,
            member=self._member,
            members=len(meeting.members),
            own_threads=self._threads,
            total_threads=_all_threads(meeting),
            pool=self._ops.kernels.pool,
        )
        if not shape.rows:
            return
        tensors = _map_tensors(meeting.fd, shape)
        self._rows = lru_cache(VIEWS_KEPT)(
            lambda start, stop: Tokens(*(tensor[start:stop] for tensor in tensors))
        )

    def _log_choice(self, ranks: list[int], cause: str) -> None:
        local = [peer for peer in self._members if peer != self._rank]
        remote = [peer for peer in ranks if peer not in self._members]
        parts = [f"shm with ranks {local}, which are on this host"] if local else []
        parts += [f"its links with ranks {remote}, because {cause}"] if remote else []
        choice = "; ".join(parts)
        if choice and choice != self._said:
            log.info("the expert exchange uses %s", choice)
            self._said = choice


def _all_threads(meeting: Meeting) -> int:
    return min(meeting.threads, cpu_quota())


def _close_unused_mappings() -> None:
    for memory in _mappings.copy():
        with suppress(BufferError):
            memory.close()
            _mappings.discard(memory)


def _map_tensors(fd: int, shape: Any) -> Tokens:
    memory = mmap.mmap(fd, shape.bytes)
    whole = np.frombuffer(memory, np.uint8)  # While this lives, the mapping cannot be closed.
    _mappings.add(memory)

    def tensor(offset: int, dtype: type, *axes: int) -> Tensor:
        array = np.ndarray((shape.rows, *axes), dtype, whole, offset)
        view = paddle.from_dlpack(array)
        if view.data_ptr() != array.ctypes.data:
            raise HeadwayError("this Paddle copies shared memory: use --exchange network")
        return view

    return Tokens(
        x=tensor(shape.x, np.float32, shape.width),
        ids=tensor(shape.ids, np.int32, shape.top_k),
        out=tensor(shape.out, np.float32, shape.top_k, shape.width),
    )
