"""A stand-in for the model, for tests of the scheduling cores.

A KV slot holds a hash of the whole prefix that produced it, and every step reads all of a
sequence's slots. So a block that is shared wrongly, freed early or published before it is full
fails at once.
"""

from itertools import accumulate
from types import SimpleNamespace

from headway.engine.step import Step, header_of
from headway.scheduler.policy.core import Scheduler
from headway.scheduler.policy.request import Request
from headway.v1.batch_pb2 import Capacity
from headway.v1.exchange_pb2 import StepHeader
from headway.v1.sampling_pb2 import Sampling
from headway.v1.scheduler_pb2 import Counters, Submission
from headway.v1.worker_pb2 import WorkerInfo

LAYERS = 3


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def slots_of(tokens):
    """What each position's slot holds."""
    return [*accumulate(tokens, lambda before, token: hash((before, token)), initial=0)][1:]


def expected_output(prompt, max_tokens):
    tokens = list(prompt)
    for _ in range(max_tokens):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def request(id, prompt, max_tokens=1, *, scored=False, now=0.0, **fields):
    sampling = Sampling(prompt_logprobs=0 if scored else None)
    submission = Submission(
        prompt_token_ids=prompt, max_tokens=max_tokens, sampling=sampling, **fields
    )
    return Request.of(id, submission, now)


def scheduler(
    settings, blocks, block_size, counters=None, command=None, has_store=False, **capacity
):
    worker = WorkerInfo(
        capacity={
            "kv_blocks": blocks,
            "checks_drafts": True,
            "layers": LAYERS,
            "expert_share": 0.25,
            **capacity,
        },
        fingerprint={"block_size": block_size},
        has_store=has_store,
    )
    return Scheduler(settings, worker, counters or Counters(), command or (lambda command: None))


def windows(window, spare_blocks, block_size):
    """The capacity for a pool with so many blocks more than one request needs."""
    least = -(-(window - 1) // block_size) + 1
    return {"window": window, "window_blocks": least + spare_blocks}


def check_pools(core):
    """What is in use is what requests and transfers hold."""
    holders = [*core.running.values(), *core.in_flight, *core.transfers.pinned.values()]
    held = {block for one in holders for block in one.blocks}
    assert core.pool.in_use == len(held) and all(0 <= block < core.pool.size for block in held)
    if (states := core.blocks.states) is not None:
        slots = {slot for r in holders for slot in (r.state_slot, *r.state_targets.values())}
        assert states.pool.in_use == len(slots - {None})
    if (pool := core.blocks.windows and core.blocks.windows.pool) is not None:
        assert pool.in_use == len({block for r in holders for block in r.window_blocks})


class FakeWorker:
    """With a `window`, it has a second layer, which reads only so many positions. If it is
    `recurrent`, it has one whose state is the whole prefix."""

    def __init__(self, block_size, window=0, recurrent=False):
        self._size, self._blocks, self.sequences = block_size, {}, {}
        self._window = window
        self.states = {-1: []} if recurrent else None

    def run(self, batch, without_mask=(), put_off=False):
        """With `put_off`, a peer cuts in."""
        for id in batch.released:
            del self.sequences[id]
        for admission in batch.admitted:
            assert admission.id not in self.sequences
            self.sequences[admission.id] = _sequence(admission)
        for new in batch.new_blocks:
            sequence = self.sequences[new.sequence_id]
            (sequence.window_block_ids if new.windowed else sequence.block_ids).append(new.block_id)
        headers = {0: header_of(batch)} | (
            {1: StepHeader(tokens=1, cuts_in=True)} if put_off else {}
        )
        result = Step(batch, headers).new_result(Capacity(layers=LAYERS, expert_share=0.25))
        in_flight = [
            (self.sequences[i], n)
            for i, n in zip(batch.sequence_ids, batch.token_counts, strict=True)
        ]
        drafts = {draft.sequence_id: [*draft.token_ids] for draft in batch.drafts}
        scores = {id: [] for id in batch.sequence_ids}
        for id, draft in drafts.items():
            self.sequences[id].token_ids.extend(draft)
        unfinished = self._run_slice(batch, in_flight, result.slice_put_off)
        if self.states is not None:
            self._run_recurrent(batch, in_flight, unfinished)
        del in_flight[len(in_flight) - unfinished :]
        for sequence, count in in_flight:
            assert 0 < count <= len(sequence.token_ids) - sequence.computed
            for token in sequence.token_ids[len(sequence.slots) :]:
                sequence.slots.append(hash((sequence.slots[-1] if sequence.slots else 0, token)))
            for at in range(sequence.computed, sequence.computed + count):
                index, offset = divmod(at, self._size)
                self._block(sequence.block_ids[index])[offset] = sequence.slots[at]
                if self._window:
                    self._window_block(sequence, index)[offset] = sequence.slots[at]
                if sequence.is_scored and sequence.scored <= at < sequence.prompt_length - 1:
                    scores[sequence.id].append({"token_id": at + 1})
            sequence.computed += count
        for sequence, count in in_flight:
            seen = range(max(0, sequence.computed - count - self._window + 1), sequence.computed)
            for at in seen if self._window else ():
                index, offset = divmod(at, self._size)
                assert self._window_block(sequence, index)[offset] == sequence.slots[at]
            slots = [slot for block in sequence.block_ids for slot in self._block(block)]
            assert slots[: sequence.computed] == sequence.slots[: sequence.computed]
            if draft := drafts.get(sequence.id, []):
                del sequence.token_ids[-len(draft) :], sequence.slots[-len(draft) :]
                sequence.computed -= len(draft)
            kinds = [{}] if scores[sequence.id] else []
            if sequence.computed == len(sequence.token_ids) and sequence.id in without_mask:
                sequence.computed -= 1
                kinds = [{"deferred": True}]
            elif sequence.computed == len(sequence.token_ids):
                kinds = [{"token_id": token} for token in self._draw(sequence, draft)]
            for kind in kinds:
                scored = scores.pop(sequence.id, None)
                result.outcomes.add(sequence_id=sequence.id, prompt_logprobs=scored, **kind)
        return result

    def _run_slice(self, batch, in_flight, put_off):
        """Returns how many sequences have yet to reach the last layer. Their slots are spoilt."""
        one, first = batch.slice, len(in_flight) - batch.slice.sequences
        assert not any(sequence.parked for sequence, _ in in_flight[:first])
        assert one.tokens == sum(count for _, count in in_flight[first:])
        for sequence, count in [] if put_off else in_flight[first:]:
            assert one.first_layer < one.end_layer <= LAYERS
            assert sequence.parked == ((one.first_layer, count) if one.first_layer else None)
            sequence.parked = (one.end_layer, count) if one.end_layer < LAYERS else None
            for at in range(sequence.computed, sequence.computed + count):
                index, offset = divmod(at, self._size)
                self._block(sequence.block_ids[index])[offset] = "unfinished"
                if self._window:
                    self._window_block(sequence, index)[offset] = "unfinished"
        return one.sequences if put_off or one.end_layer < LAYERS else 0

    def _draw(self, sequence, draft):
        for guess in [*draft, None]:
            sequence.token_ids.append(next_token(sequence.token_ids))
            yield sequence.token_ids[-1]
            if guess != sequence.token_ids[-1]:
                return
            sequence.computed += 1

    def _run_recurrent(self, batch, in_flight, unfinished):
        targets = dict(zip(batch.states.target_rows, batch.states.targets, strict=True))
        assert len(set(targets.values())) == len(batch.states.targets)
        assert not {*batch.states.sources} & {*targets.values()}, "the step could not be run again"
        states = []
        for (sequence, count), source in zip(in_flight, batch.states.sources, strict=True):
            start = sequence.computed
            assert self.states[source] == sequence.token_ids[:start]
            states += [sequence.token_ids[: start + 1 + row] for row in range(count)]
        finished = sum(count for _, count in in_flight[: len(in_flight) - unfinished])
        first_sliced = len(states) - batch.slice.tokens
        for row, slot in targets.items():
            if row >= first_sliced and batch.slice.first_layer:
                assert self.states[slot] == ("unfinished", states[row]), "it lacks the first layers"
            self.states[slot] = states[row] if row < finished else ("unfinished", states[row])

    def read(self, block):
        return [*self._block(block)]

    def write(self, block, slots):
        self._block(block)[: len(slots)] = slots

    def read_tail(self, blocks):
        """The window and the state of a transfer's `Blocks`."""
        window = [self.read(("window", block)) for block in blocks.window_ids]
        return window, self.states and self.states[blocks.state_slot]

    def write_tail(self, blocks, tail):
        window, state = tail
        for block, slots in zip(blocks.window_ids, window, strict=True):
            self.write(("window", block), slots)
        if self.states is not None:
            self.states[blocks.state_slot] = state

    def _block(self, block):
        return self._blocks.get(block) or self._blocks.setdefault(block, [None] * self._size)

    def _window_block(self, sequence, index):
        assert index >= sequence.passed_blocks
        return self._block(("window", sequence.window_block_ids[index - sequence.passed_blocks]))


def _sequence(admission):
    numbers = "id", "prompt_length", "computed", "scored", "passed_blocks"
    lists = "token_ids", "block_ids", "window_block_ids"
    return SimpleNamespace(
        **{name: getattr(admission, name) for name in numbers},
        **{name: [*getattr(admission, name)] for name in lists},
        is_scored=admission.sampling.HasField("prompt_logprobs"),
        slots=slots_of(admission.token_ids),
        parked=None,  # The layer at which its chunk goes on, and its tokens.
    )
