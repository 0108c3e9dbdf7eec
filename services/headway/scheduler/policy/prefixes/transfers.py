"""Requests whose blocks are on their way to or from another rank, or the disk."""

from collections.abc import Callable

from headway.scheduler.policy.cache.block_manager import BlockManager
from headway.scheduler.policy.cost.fetch_costs import FetchCosts
from headway.scheduler.policy.request import Request
from headway.v1.scheduler_pb2 import Counters
from headway.v1.transfer_pb2 import Lease
from headway.v1.worker_pb2 import CommandRequest, Offer, Pull, TransferEnded


class Transfers:
    """Their blocks stay pinned until the worker confirms that it has stopped touching them, even
    after an abort: a late chunk would land in another request's block."""

    def __init__(
        self,
        blocks: BlockManager,
        command: Callable[[CommandRequest], None],
        costs: FetchCosts,
        counters: Counters,
    ) -> None:
        self._blocks = blocks
        self._command = command
        self._costs = costs
        self._counters = counters
        self.pinned: dict[int, Request] = {}
        self.arriving: dict[int, Pull] = {}  # Those being pulled, and not aborted.

    def offer(self, request: Request, lease: Lease) -> None:
        self._command(CommandRequest(offer=self._pin(request, lease.key, [])))

    def lend(self, holder: Request, key: bytes) -> None:
        self._command(CommandRequest(offer=self._pin(holder, key, holder.hashes)))

    def save(self, holder: Request) -> None:
        self._command(CommandRequest(save=self._pin(holder, b"", holder.hashes)))

    def pull(self, request: Request) -> None:
        """Brings its blocks up to `pull_end`, from its lease or from where they were found."""
        size = self._blocks.block_size
        start, end = request.computed // size, -(-request.pull_end // size)
        pull = Pull(
            id=request.id,
            lease=request.lease,
            skipped_blocks=start,
            block_ids=request.blocks[start:end],
            window_block_ids=request.window_blocks[: end - request.passed_blocks],
        )
        if request.state_targets:
            [pull.state_slot] = request.state_targets.values()
        if request.found is not None:
            pull.lease.address = request.found.address
            pull.hashes.extend(request.hashes[:end])
            pull.limit_seconds = self._costs.limit_seconds(request.pull_end - request.computed)
        self.pinned[request.id] = request
        self.arriving[request.id] = pull
        self._command(CommandRequest(pull=pull))

    def abort(self, request_id: int) -> None:
        if request_id in self.pinned:
            self.arriving.pop(request_id, None)
            self._command(CommandRequest(abort=request_id))

    def end(self, ended: TransferEnded, now: float) -> Request | None:
        """Returns a request that is to run here, with `computed` as far as its pull has come. Any
        other gives its blocks back."""
        request = self.pinned.pop(ended.id)
        pull = self.arriving.pop(ended.id, None)
        if pull is None:
            self._blocks.release(request)
            return None
        start = request.computed
        if ended.whole:
            request.computed = request.pull_end
        elif self._blocks.keeps_every_position:
            request.computed += ended.blocks * self._blocks.block_size
        if request.computed > start:
            self._blocks.advance(request, 0)  # Its window may begin among the skipped blocks.
        if pull.hashes:
            self._count_fetch(request, pull, ended, request.computed - start)
            self._costs.observe_fetch(pull, ended, now)
        else:
            self._count_hand_off(ended)
        return request

    def _pin(self, request: Request, key: bytes, hashes: list[bytes]) -> Offer:
        self.pinned[request.id] = request
        return Offer(
            id=request.id,
            key=key,
            block_ids=request.blocks,
            window_block_ids=request.window_blocks,
            state_slot=request.state_slot,
            hashes=hashes,
        )

    def _count_hand_off(self, ended: TransferEnded) -> None:
        self._counters.kv_transfers += 1
        self._counters.kv_transfer_bytes += ended.received_bytes
        if not ended.whole:
            self._counters.kv_transfer_failures += 1

    def _count_fetch(self, request: Request, pull: Pull, ended: TransferEnded, tokens: int) -> None:
        if pull.lease.address:
            self._counters.peer_fetched_tokens += tokens
        else:
            self._counters.disk_fetched_tokens += tokens
        if not ended.whole:
            self._counters.prefix_fetch_failures += 1
        if tokens and request.first_admission is not None:
            request.first_admission.cached_tokens = min(request.computed, request.prompt_length)
