"""What the prefix cache keeps of the layers that have a window, when their pool is small."""

from itertools import count

from headway.scheduler.settings import Scheduling
from tests.support.fake_worker import FakeWorker, request, scheduler

WINDOW, BLOCK_SIZE = 8, 4


class Rank:
    def __init__(self):
        settings = Scheduling(max_step_tokens=16)
        self.core = scheduler(settings, 1000, BLOCK_SIZE, window=WINDOW, window_blocks=32)
        self.worker, self.ids = FakeWorker(BLOCK_SIZE, WINDOW), count()
        self.in_use = []  # After each step.

    def cached_tokens(self, prompt, max_tokens=20):
        self.core.add(new := request(next(self.ids), prompt, max_tokens))
        while batch := self.core.form_batch(1, 0.0):
            self.core.complete(self.worker.run(batch))
            self.in_use.append(self.core.blocks.windows.pool.in_use)
        return new.first_admission.cached_tokens


def test_a_window_stops_growing():
    rank = Rank()
    rank.cached_tokens([5] * 300, max_tokens=300)
    assert max(rank.in_use) == 3
    assert rank.in_use[-1] == 0


def test_the_next_turn_of_a_chat_hits_after_a_long_prompt_of_another():
    rank, turn = Rank(), [5] * 202
    rank.cached_tokens(turn)
    rank.cached_tokens([6] * 1000)
    assert rank.cached_tokens(turn + [7] * 50) == 200


def test_a_shared_start_is_computed_twice_and_then_hits():
    rank, system = Rank(), [5] * 200
    rank.cached_tokens([4] * 400)  # The pool has no free block left.
    assert [rank.cached_tokens(system + [user] * 100) for user in (6, 7, 8, 9)] == [0, 0, 200, 200]
