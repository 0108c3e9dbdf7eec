"""A simulated group's workers, given batches by hand."""

import pytest

from headway.simulator.clock import Clock
from headway.simulator.group import SimulatedGroup
from headway.simulator.settings import Simulating
from headway.v1.batch_pb2 import Admission, Batch, Demand, Slice

COSTS = {"step_ms": 100, "token_us": 1000, "context_ns": 1e5, "message_ms": 0}


class Pair:
    """Two ranks of a model with 4 layers, whose tokens each choose 2 experts."""

    def __init__(self):
        self.clock, self.told = Clock(), ([], [])
        simulating = Simulating(layers=4, experts=8, expert_share=0.25, **COSTS)
        self.group = SimulatedGroup(0, self.clock, simulating, 2)
        for rank, told in enumerate(self.told):
            self.group.start(rank, told.append)
        self.clock.run()
        self.sessions = [max(message.session_began for message in told) for told in self.told]
        self.steps = 0

    def step(self, first, second):
        """Gives the first rank's result. The second sends its batch once it is woken."""
        self.steps += 1
        for rank, batch in enumerate((first, second)):
            batch.session, batch.step = self.sessions[rank], self.steps
            self.group.on_batch(rank, batch)
            self.clock.run()
            assert rank or self.told[1][-1].wake == self.steps
        assert {told[-1].forward_complete.step for told in self.told} == {self.steps}
        return self.told[0][-1].forward_complete


def sliced(first, end, **more):
    part = Slice(sequences=1, tokens=40, context=800, first_layer=first, end_layer=end, yields=True)
    return Batch(sequence_ids=[1], token_counts=[40], slice=part, **more)


def test_a_chunks_slices_add_up_to_one_step_in_time_and_in_the_experts_load():
    pair, admitted = Pair(), [Admission(id=1, token_ids=range(40))]
    first = pair.step(sliced(0, 1, admitted=admitted), Batch())
    short = Batch(sequence_ids=[1], token_counts=[40], admitted=admitted, cuts_in=True)
    assert pair.step(sliced(1, 4), short).slice_put_off
    last = pair.step(sliced(1, 4), Batch())
    assert [first.seconds, last.seconds] == pytest.approx([0.055, 0.165])
    assert [len(first.outcomes), len(last.outcomes)] == [0, 1]
    loads = [worker.load for worker in pair.group._workers.values()]
    assert [(load.steps, load.choices) for load in loads] == [(2, 80), (2, 80)]


def test_a_rank_whose_chunk_waits_opens_a_step_that_may_turn_out_empty():
    pair = Pair()
    assert not pair.step(Batch(demand=Demand(prefill_tokens=40)), Batch()).seconds
    assert pair.step(sliced(0, 4, admitted=[Admission(id=1, token_ids=range(40))]), Batch()).seconds
