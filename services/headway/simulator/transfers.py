"""What a simulated worker does to move KV blocks: leases, peers' prefixes and the disk."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence

from headway.simulator.clock import Clock
from headway.simulator.settings import Simulating
from headway.v1.worker_pb2 import (
    AttachResponse,
    CommandRequest,
    Find,
    Found,
    Inquiry,
    Offer,
    Pull,
    TransferEnded,
)


class Surroundings:
    """What all workers can reach: each other, and one store on disk."""

    def __init__(self, disk_blocks: int) -> None:
        self.workers: dict[str, SimulatedTransfers] = {}  # By address.
        self.leases: dict[int, SimulatedTransfers] = {}  # By request: who keeps its blocks.
        self.numbers = itertools.count()  # For addresses and keys.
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
    """A worker's pulls share one link. Writing to the disk takes no time."""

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
        self._link_free = 0.0  # When the pulls so far will have ended.
        self._inquiries: dict[bytes, Callable[[int], None]] = {}  # Each gets a count of blocks.
        self.session = 0
        self.address = str(next(around.numbers))
        around.workers[self.address] = self

    def on_command(self, command: CommandRequest) -> None:
        """An abort is passed over, since every hold has ended by the time that it is made."""
        kind = command.WhichOneof("kind")
        if kind == "offer":
            self._on_offer(command.offer)
        elif kind == "answer":
            self._answer(command.answer.key, command.answer.blocks)
        elif kind == "find":
            self._find(command.find)
        elif kind == "pull":
            self._on_pull(command.pull)
        elif kind == "save":
            self._around.save(command.save.hashes)
            self._clock.after(0, self._end, command.save.id)

    def end_lease(self, request_id: int) -> None:
        if (holder := self._around.leases.pop(request_id, None)) is not None:
            holder._end(request_id)

    def die(self) -> None:
        del self._around.workers[self.address]
        for key in [*self._inquiries]:
            self._answer(key, 0)

    def _on_offer(self, offer: Offer) -> None:
        if offer.hashes:
            self._answer(offer.key, len(offer.hashes))
            self._clock.after(0, self._end, offer.id)
        else:
            self._around.leases[offer.id] = self
            self._clock.after(self._lease_seconds, self.end_lease, offer.id)

    def _find(self, find: Find) -> None:
        stored = self._around.on_disk(find.hashes, find.skipped_blocks) if find.disk else 0
        on_disk = find.skipped_blocks + stored if stored else 0

        def report(at_peer: int) -> None:
            address = find.hint.address if at_peer > on_disk else ""
            blocks = max(at_peer, on_disk)
            found = Found(session=self.session, id=find.id, blocks=blocks, address=address)
            self._clock.after(2 * self._delay, self._to_scheduler, AttachResponse(found=found))

        hint = find.hint
        if (hinted := hint.tokens // self._simulating.block_size) > on_disk:
            hashes = find.hashes[:hinted] if hint.computing else find.hashes
            self._ask(hint.address, Inquiry(hashes=hashes, wait=hint.computing), report)
        else:
            report(0)

    def _on_pull(self, pull: Pull) -> None:
        if not pull.hashes:
            self._copy(pull, len(pull.block_ids) if pull.id in self._around.leases else 0)
        elif pull.lease.address:
            inquiry = Inquiry(hashes=pull.hashes, lend=True)
            skipped = pull.skipped_blocks
            self._ask(pull.lease.address, inquiry, lambda n: self._copy(pull, max(0, n - skipped)))
        else:
            self._copy(pull, self._around.on_disk(pull.hashes, pull.skipped_blocks))

    def _copy(self, pull: Pull, blocks: int) -> None:
        simulating = self._simulating
        from_disk = pull.hashes and not pull.lease.address
        token_us = simulating.disk_us if from_disk else simulating.transfer_us
        seconds = 0.0
        if blocks:
            seconds = max(0, self._link_free - self._clock.now)
            seconds += blocks * simulating.block_size * token_us / 1e6
            self._link_free = self._clock.now + seconds
        # The command, the request to the other worker, its answer, and the report.
        seconds += 4 * self._delay
        self._clock.after(seconds, self._copied, pull, blocks, seconds)

    def _copied(self, pull: Pull, blocks: int, seconds: float) -> None:
        if not pull.hashes and pull.id not in self._around.leases:
            blocks = 0
        whole = blocks == len(pull.block_ids)
        ended = TransferEnded(
            session=self.session, id=pull.id, whole=whole, blocks=blocks, seconds=seconds
        )
        self._to_scheduler(AttachResponse(transfer_ended=ended))
        self.end_lease(pull.id)

    def _ask(self, address: str, inquiry: Inquiry, then: Callable[[int], None]) -> None:
        if (peer := self._around.workers.get(address)) is None:
            then(0)
            return
        inquiry.session = peer.session
        inquiry.key = str(next(self._around.numbers)).encode()
        peer._inquiries[inquiry.key] = then
        self._clock.after(2 * self._delay, peer._to_scheduler, AttachResponse(inquiry=inquiry))

    def _answer(self, key: bytes, blocks: int) -> None:
        if (then := self._inquiries.pop(key, None)) is not None:
            self._clock.after(2 * self._delay, then, blocks)

    def _end(self, id: int) -> None:
        self._to_scheduler(
            AttachResponse(transfer_ended=TransferEnded(session=self.session, id=id))
        )
