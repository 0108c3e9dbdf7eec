"""Blocks that are on their way to or from another rank, or the disk."""

import itertools
from collections import deque
from collections.abc import Callable

from headway.common.steps.block_hash import MIN_SHARED_TOKENS
from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.cache.states import LOOSE_END
from headway.scheduler.policy.cost.fetch_costs import FetchCosts
from headway.scheduler.policy.request import Holder, Request
from headway.v1.scheduler_pb2 import Counters
from headway.v1.transfer_pb2 import Blocks, Fetch, StartTransfer, TransferEnded
from headway.v1.worker_pb2 import CommandRequest

FIRST_PREFIX_ID = 1 << 62  # Above every request's.
MAX_UNSAVED = 256  # Prefixes that wait for the disk. The oldest give way.


class Transfers:
    """Their blocks stay pinned until the worker confirms that it has stopped touching them, even
    after an abort: a late chunk would land in another request's block.

    A cached prefix that is being lent or saved gives way to any request that needs its blocks.
    """

    def __init__(
        self,
        blocks: BlockManager,
        command: Callable[[CommandRequest], None],
        costs: FetchCosts,
        counters: Counters,
        saves: bool,
    ) -> None:
        self._blocks = blocks
        self._command = command
        self._costs = costs
        self._counters = counters
        self._prefix_ids = itertools.count(FIRST_PREFIX_ID)
        self.pinned: dict[int, Holder] = {}
        # Those of them that have not been aborted: requests being fetched, and cached prefixes.
        self.arriving: dict[int, Request] = {}
        self._yielding: set[int] = set()
        # A request's own list of hashes, and how many of them. They hold no blocks while they wait.
        self._unsaved = deque[tuple[list[bytes], int]](maxlen=MAX_UNSAVED if saves else 0)
        self._latest_save = 0

    def fetch(self, request: Request) -> None:
        """Brings its blocks up to `fetch_end`, from its source."""
        size = self._blocks.block_size
        start, end = request.computed // size, -(-request.fetch_end // size)
        blocks = Blocks(
            ids=request.blocks[start:end],
            window_ids=request.window_blocks[: end - request.passed_blocks],
            state_slot=request.state_targets.get(request.fetch_end),
        )
        fetch = Fetch(source=request.source, skipped_blocks=start)
        order = StartTransfer(blocks=blocks, fetch=fetch)
        request.fetched_lease = request.is_taken_over
        if not request.is_taken_over:
            order.hashes.extend(request.hashes[:end])
            order.fetch.limit_seconds = self._costs.limit_seconds(start * size, end * size)
        self.arriving[request.id] = request
        self._start(request, order)

    def lease(self, request: Request, key: bytes) -> None:
        self._start(request, StartTransfer(blocks=_blocks_of(request), lease=key))

    def lend(self, hashes: list[bytes], inquiry_id: int) -> bool:
        """The prefix, or its start if the peer can go on from there. Returns whether it does."""
        hit = self._blocks.longest_hit(hashes)
        is_useful = hit > 0 and (hit == len(hashes) or self._blocks.keeps_every_position)
        if not is_useful or not self._blocks.can_hold:
            return False
        self._hold(hashes[:hit], StartTransfer(lend=inquiry_id))
        return True

    def save_prompt(self, request: Request) -> None:
        """A window or a state is saved where later prompts are likely to part from this one."""
        size, length = self._blocks.block_size, request.computed
        forks = sorted({*request.forks, (length - LOOSE_END) // size})
        ends = [length // size] if self._blocks.keeps_every_position else forks
        self._unsaved.extend(
            (request.hashes, end) for end in ends if end * size >= MIN_SHARED_TOKENS
        )

    def save_output(self, request: Request) -> None:
        size = self._blocks.block_size
        end = request.computed // size
        if end > request.prompt_length // size and end * size >= MIN_SHARED_TOKENS:
            self._unsaved.append((request.hashes, end))

    def start_save(self) -> None:
        """One at a time. Whatever has been evicted of a prefix by its turn is not saved."""
        while self._unsaved and self._latest_save not in self.pinned and self._blocks.can_hold:
            hashes, blocks = self._unsaved.popleft()
            if hashes := hashes[: self._blocks.longest_hit(hashes[:blocks])]:
                self._latest_save = self._hold(hashes, StartTransfer(hashes=hashes, save=True))

    def abort(self, id: int) -> None:
        if id in self.pinned:
            self.arriving.pop(id, None)
            self._yielding.discard(id)
            self._command(CommandRequest(abort_transfer=id))

    def give_way_to(self, request: Request) -> bool:
        """Returns whether that will make room for it."""
        prefixes = [one for id, one in self.pinned.items() if id >= FIRST_PREFIX_ID]
        return bool(prefixes) and self._blocks.would_admit(request, prefixes) and self.give_way()

    def give_way(self) -> bool:
        """Returns whether any prefix has yet to give its blocks back."""
        for id in sorted(self._yielding):
            self.abort(id)
        return any(id >= FIRST_PREFIX_ID for id in self.pinned)

    def end(self, ended: TransferEnded, now: float) -> Request | None:
        """Returns a request that is to run here, with `computed` as far as its fetch has come. Any
        other holder gives its blocks back."""
        holder = self.pinned.pop(ended.id)
        if (request := self.arriving.pop(ended.id, None)) is None:
            self._blocks.release(holder)
            if ended.id in self._yielding:  # If it has given way, a request waits for the room.
                self._yielding.remove(ended.id)
                self.start_save()
            return None
        arrived = ended.leading_blocks * self._blocks.block_size
        if ended.whole:
            arrived = request.fetch_end - request.computed
        usable = arrived if ended.whole or self._blocks.keeps_every_position else 0
        if usable:
            request.computed += usable
            self._blocks.advance(request, 0)  # Its window may begin among the skipped blocks.
        if request.is_taken_over:
            self._counters.kv_transfers += 1
            self._counters.kv_transfer_bytes += ended.received_bytes
            self._counters.kv_transfer_failures += not ended.whole
        else:
            source = "disk" if request.source and request.source.disk else "peer"
            self._costs.observe_fetch(source, arrived, ended.seconds, now)
            self._counters.peer_fetched_tokens += usable if source == "peer" else 0
            self._counters.disk_fetched_tokens += usable if source == "disk" else 0
            self._counters.prefix_fetch_failures += not ended.whole
            if usable and request.first_admission is not None:
                request.first_admission.cached_tokens = min(request.computed, request.prompt_length)
        request.source = None
        return request

    def _hold(self, hashes: list[bytes], order: StartTransfer) -> int:
        """Starts a transfer of a whole hit, and returns its id."""
        holder = self._blocks.hold(next(self._prefix_ids), hashes)
        self._yielding.add(holder.id)
        order.blocks.CopyFrom(_blocks_of(holder))
        self._start(holder, order)
        return holder.id

    def _start(self, holder: Holder, order: StartTransfer) -> None:
        self.pinned[holder.id] = holder
        order.id = holder.id
        self._command(CommandRequest(start_transfer=order))


def _blocks_of(holder: Holder) -> Blocks:
    return Blocks(ids=holder.blocks, window_ids=holder.window_blocks, state_slot=holder.state_slot)
