"""The slots of the layers that keep one recurrent state, and nothing for each position."""

from collections.abc import Collection

from headway.common.steps.limits import SLOTS_PER_REQUEST
from headway.scheduler.policy.cache.blocks import BlockPool
from headway.scheduler.policy.request import Holder, Request
from headway.v1.batch_pb2 import Batch

# The next turn of a chat may not repeat a prompt's last tokens, such as those that open a thought.
LOOSE_END = 8


class States:
    """A slot holds the state of all those layers after some number of tokens, and is written once.

    A step reads a request's `state_slot` and writes its `state_targets`. When the step has ended,
    the target at `computed` takes over. A state at a block boundary is *saved*: it stays in the
    pool under that block's hash, and any number of requests can start from it.

    Each holder has a claim to some slots, so that a step always finds those that it needs.
    """

    def __init__(self, slots: int, block_size: int, *, caching: bool) -> None:
        self.pool = BlockPool(slots, watched=False)
        self._block_size = block_size
        self._caching = caching
        self._claims: dict[int, int] = {}  # By holder.

    @property
    def _unclaimed(self) -> int:
        return self.pool.size - sum(self._claims.values())

    def longest_hit(self, hashes: list[bytes], cached: int) -> int:
        """The most blocks, up to `cached`, after which a state is saved."""
        published = self.pool.published
        return next((end for end in range(cached, 0, -1) if hashes[end - 1] in published), 0)

    def would_admit(self, preempted: Collection[Holder]) -> bool:
        """During a step, the states that it saves may take every free slot."""
        has_place = (
            self._unclaimed + sum(self._claims[one.id] for one in preempted) >= SLOTS_PER_REQUEST
        )
        return has_place and self.pool.available > 0

    def admit(self, request: Request) -> None:
        """It starts from the state saved at `computed`, or fetches the one at `fetch_end`."""
        self._claims[request.id] = SLOTS_PER_REQUEST
        if request.fetch_end:
            request.state_targets = {request.fetch_end: self.pool.take_one()}
        elif request.computed:
            self.hold(request, self._hash_at(request, request.computed))

    def hold(self, holder: Holder, digest: bytes) -> None:
        """Keeps the state that is saved under this hash."""
        self._claims[holder.id] = SLOTS_PER_REQUEST
        [holder.state_slot] = self.pool.take(self.pool.lookup([digest]), 0)

    def plan(self, counts: dict[Request, int], batch: Batch) -> None:
        """Gives each request the slots that its step writes, and tells the worker. A chunk keeps
        its slots from slice to slice, so it must claim them."""
        fresh = {request: count for request, count in counts.items() if not request.state_targets}
        for request, count in fresh.items():
            for position in self._may_stand(request, count):
                request.state_targets[position] = self.pool.take_one()
        first_sliced = len(counts) - batch.slice.sequences
        first_row = 0
        for index, (request, count) in enumerate(counts.items()):
            for position in self._worth_saving(request, count) if request in fresh else ():
                claims = (
                    index >= first_sliced and len(request.state_targets) + 1 >= SLOTS_PER_REQUEST
                )
                has_room = self.pool.available and (not claims or self._unclaimed)
                if position not in request.state_targets and has_room:
                    request.state_targets[position] = self.pool.take_one()
                    self._claims[request.id] += claims
            batch.states.sources.append(-1 if request.state_slot is None else request.state_slot)
            for position, slot in request.state_targets.items():
                batch.states.target_rows.append(first_row + position - request.computed - 1)
                batch.states.targets.append(slot)
            first_row += count

    def advance(self, request: Request) -> None:
        """Its targets have been written, and `computed` says how many of its tokens stand."""
        self._claims[request.id] = SLOTS_PER_REQUEST
        targets = request.state_targets
        request.state_targets = {}
        written = sorted(targets.items())
        if request.computed in targets:
            self._release_state(request)
            request.state_slot = targets[request.computed]
        for position, slot in written:
            if self._caching and position <= request.computed and not position % self._block_size:
                self._save(request, position, slot)
            if position != request.computed:
                self.pool.release([slot])

    def release(self, holder: Holder) -> None:
        self._claims.pop(holder.id, None)
        self._release_state(holder)
        self.pool.release([*holder.state_targets.values()])
        holder.state_targets = {}

    def _release_state(self, holder: Holder) -> None:
        if holder.state_slot is not None:
            self.pool.release([holder.state_slot])
            holder.state_slot = None

    def _may_stand(self, request: Request, count: int) -> range:
        """Where `computed` can be after the step, if it moves. A draw can be deferred, and the last
        token then counts as not computed. Any draft can be the first that is wrong."""
        end = request.computed + count
        if request.draft:
            return range(len(request.tokens), end + 1)
        can_fall_short = count > 1 and end == len(request.tokens)
        return range(end - can_fall_short, end + 1)

    def _worth_saving(self, request: Request, count: int) -> list[int]:
        """The step's forks and its last block boundary, unless they are saved already."""
        start, end = request.computed, request.computed + count
        if not self._caching or request.remaining == 1 or count == 1:
            return []
        return [
            position
            for position in (*self._forks(request), end - end % self._block_size)
            if start < position <= end
            and self._hash_at(request, position) not in self.pool.published
        ]

    def _forks(self, request: Request) -> list[int]:
        """The block boundaries at which later prompts are likely to part from this one: where
        others do, and near its end."""
        size, length = self._block_size, request.prompt_length
        blocks = *request.forks, (length - 1) // size, (length - LOOSE_END) // size
        return [count * size for count in blocks]

    def _save(self, request: Request, position: int, slot: int) -> None:
        """Besides its forks, a request's latest state is enough, to go on after a preemption or in
        the next turn. Keeping all would let one long request evict every other's."""
        digest = self._hash_at(request, position)
        if digest in self.pool.published:
            return
        self.pool.publish(slot, digest)
        self.pool.evict_first(request.latest_saved)
        request.latest_saved = b"" if position in self._forks(request) else digest

    def _hash_at(self, request: Request, position: int) -> bytes:
        return request.hashes[position // self._block_size - 1]
