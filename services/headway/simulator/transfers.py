"""What a simulated worker does to move KV blocks: leases, peers' prefixes and the disk."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence

from headway.simulator.clock import Clock
from headway.simulator.settings import Simulating
from headway.v1.transfer_pb2 import (
    FetchRequest,
    Find,
    FindRequest,
    Found,
    Inquiry,
    Source,
    StartTransfer,
    TransferEnded,
)
from headway.v1.worker_pb2 import AttachResponse, CommandRequest


class Surroundings:
    """What all workers can reach: each other, and one store on disk."""

    def __init__(self, disk_blocks: int) -> None:
        self.workers: dict[str, SimulatedTransfers] = {}  # By address.
        self.leases: dict[int, SimulatedTransfers] = {}  # By request: who keeps its blocks.
        self.numbers = itertools.count()  # For addresses and inquiries.
        self._disk_blocks = disk_blocks
        self._disk: OrderedDict[bytes, None] = OrderedDict()

    def on_disk(self, hashes: Sequence[bytes], skipped: int) -> int:
        """How many blocks after the skipped ones."""
        return len([*itertools.takewhile(self._disk.__contains__, hashes[skipped:])])

    def save(self, hashes: Sequence[bytes]) -> None:
        for digest in reversed(hashes):
            self._disk[digest] = None
            self._disk.move_to_end(digest)
        while len(self._disk) > self._disk_blocks:
            self._disk.popitem(last=False)


class SimulatedTransfers:
    """A worker's fetches share one link. Writing to the disk takes no time."""

    def __init__(
        self,
        clock: Clock,
        simulating: Simulating,
        around: Surroundings,
        lease_seconds: float,
        to_scheduler: Callable[[AttachResponse], None],
    ) -> None:
        self._clock = clock
        self._simulating = simulating
        self._around = around
        self._lease_seconds = lease_seconds
        self._to_scheduler = to_scheduler
        self._delay = simulating.message_ms / 1e3
        self._link_free = 0.0  # When the fetches so far will have ended.
        self._inquiries: dict[int, Callable[[int], None]] = {}  # Each gets a count of blocks.
        self.address = str(next(around.numbers))
        around.workers[self.address] = self

    def on_command(self, command: CommandRequest) -> None:
        """An abort is passed over, since a prefix that is lent or saved is let go at once."""
        match command.WhichOneof("kind"):
            case "find":
                self._find(command.find)
            case "answer":
                self._answer(command.answer.id, command.answer.blocks)
            case "start_transfer":
                self._start(command.start_transfer)

    def end_lease(self, request_id: int) -> None:
        if (holder := self._around.leases.pop(request_id, None)) is not None:
            holder._end(request_id)

    def die(self) -> None:
        del self._around.workers[self.address]
        for id in [*self._inquiries]:
            self._answer(id, 0)

    def _start(self, order: StartTransfer) -> None:
        match order.WhichOneof("kind"):
            case "fetch":
                self._fetch(order)
            case "lease":
                self._around.leases[order.id] = self
                self._clock.after(self._lease_seconds, self.end_lease, order.id)
            case "lend":
                self._answer(order.lend, len(order.blocks.ids))
                self._clock.after(0, self._end, order.id)
            case "save":
                self._around.save(order.hashes)
                self._clock.after(0, self._end, order.id)

    def _find(self, find: Find) -> None:
        stored = self._around.on_disk(find.hashes, find.skipped_blocks) if find.disk else 0
        on_disk = find.skipped_blocks + stored if stored else 0

        def report(at_peer: int) -> None:
            source = Source(peer=find.hint.address) if at_peer > on_disk else Source(disk=True)
            found = Found(id=find.id, blocks=max(at_peer, on_disk), source=source)
            self._clock.after(2 * self._delay, self._to_scheduler, AttachResponse(found=found))

        hint = find.hint
        if (hinted := hint.tokens // self._simulating.block_size) > on_disk:
            hashes = find.hashes[:hinted] if hint.computing else find.hashes
            request = FindRequest(hashes=hashes, wait=hint.computing)
            self._ask(hint.address, Inquiry(find=request), report)
        else:
            report(0)

    def _fetch(self, order: StartTransfer) -> None:
        source, skipped = order.fetch.source, order.fetch.skipped_blocks
        match source.WhichOneof("kind"):
            case "lease":
                self._copy(order, len(order.blocks.ids) if order.id in self._around.leases else 0)
            case "peer":
                inquiry = Inquiry(fetch=FetchRequest(hashes=order.hashes))
                self._ask(source.peer, inquiry, lambda n: self._copy(order, max(0, n - skipped)))
            case "disk":
                self._copy(order, self._around.on_disk(order.hashes, skipped))

    def _copy(self, order: StartTransfer, blocks: int) -> None:
        simulating = self._simulating
        token_us = simulating.disk_us if order.fetch.source.disk else simulating.transfer_us
        seconds = 0.0
        if blocks:
            seconds = max(0, self._link_free - self._clock.now)
            seconds += blocks * simulating.block_size * token_us / 1e6
            self._link_free = self._clock.now + seconds
        # The command, the request to the other worker, its answer, and the report.
        seconds += 4 * self._delay
        self._clock.after(seconds, self._copied, order, blocks, seconds)

    def _copied(self, order: StartTransfer, blocks: int, seconds: float) -> None:
        if order.fetch.source.HasField("lease") and order.id not in self._around.leases:
            blocks = 0
        ended = TransferEnded(id=order.id, leading_blocks=blocks, seconds=seconds)
        if blocks == len(order.blocks.ids):
            ended.whole = True
        self._to_scheduler(AttachResponse(transfer_ended=ended))
        self.end_lease(order.id)

    def _ask(self, address: str, inquiry: Inquiry, then: Callable[[int], None]) -> None:
        if (peer := self._around.workers.get(address)) is None:
            then(0)
            return
        inquiry.id = next(self._around.numbers)
        peer._inquiries[inquiry.id] = then
        self._clock.after(2 * self._delay, peer._to_scheduler, AttachResponse(inquiry=inquiry))

    def _answer(self, id: int, blocks: int) -> None:
        if (then := self._inquiries.pop(id, None)) is not None:
            self._clock.after(2 * self._delay, then, blocks)

    def _end(self, id: int) -> None:
        self._to_scheduler(AttachResponse(transfer_ended=TransferEnded(id=id)))
