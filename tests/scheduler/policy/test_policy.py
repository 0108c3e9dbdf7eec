import pytest

from headway.router.ranks.view import RankView
from headway.scheduler.policy.cache.blocks import BlockPool
from headway.scheduler.policy.cache.feed import CacheFeed
from headway.scheduler.policy.dispatch import Dispatcher
from headway.scheduler.settings import Scheduling
from headway.v1.batch_pb2 import ForwardComplete
from headway.v1.scheduler_pb2 import Counters
from headway.v1.transfer_pb2 import TransferEnded
from tests.support.fake_worker import FakeWorker, expected_output, request, scheduler, slots_of


class Rank:
    def __init__(self, blocks=4096, **settings):
        self.core = scheduler(Scheduling(**settings), blocks, 4, Counters())
        self.worker = FakeWorker(4)
        self.now = 0.0

    def add(self, *arguments, **fields):
        new = request(*arguments, now=self.now, **fields)
        self.core.add(new)
        return new

    def step(self):
        """The batch, as {request: tokens}."""
        batch = self.core.form_batch(1, self.now)
        self.core.complete(self.worker.run(batch))
        return dict(zip(batch.sequence_ids, batch.token_counts, strict=True))


def test_priority_goes_first_and_then_the_shortest():
    rank = Rank(max_step_tokens=64)
    for id, (length, priority) in enumerate([(9, 0), (3, 1), (5, 0), (30, -1), (5, 0)]):
        rank.add(id, [id] * length, priority=priority)
    assert list(rank.step()) == [3, 2, 4, 0, 1]


def test_a_short_prompt_overtakes_a_long_one_that_has_begun_and_decoding_never_waits():
    rank = Rank(max_step_tokens=10)
    rank.add(0, [0] * 100)
    assert rank.step() == {0: 10}
    rank.add(1, [1] * 4, 5)
    assert rank.step() == {1: 4, 0: 6}
    assert rank.step() == {1: 1, 0: 9}


@pytest.mark.parametrize(
    ("dispatch", "committed"), [("forward-complete", [8, 8, 0]), ("eager", [8, 18, 10])]
)
def test_committed_tokens_are_those_a_new_request_cannot_join(dispatch, committed):
    dispatcher = Dispatcher(Rank(max_step_tokens=10, dispatch=dispatch).core, 1, lambda batch: None)
    dispatcher.submit(request(0, [0] * 8), 0.0)
    seen = [dispatcher.load().committed_tokens]
    dispatcher.submit(request(1, [1] * 30), 0.0)
    seen.append(dispatcher.load().committed_tokens)
    dispatcher.cancel(0, 0.0)
    assert [*seen, dispatcher.load().committed_tokens] == committed
    assert dispatcher.load().backlog_tokens == 30


def test_a_cached_prefix_counts_as_done():
    rank = Rank(max_step_tokens=64)
    rank.add(0, [0] * 40)
    rank.step()
    rank.add(1, [1] * 10)
    rank.add(2, [0] * 42)
    assert list(rank.step().items()) == [(2, 2), (1, 10)]


@pytest.mark.parametrize(("length", "priority", "turns"), [(200, 0, 13), (16, 1, 1)])
def test_an_endless_supply_of_better_requests_starves_nobody(length, priority, turns):
    rank = Rank(max_step_tokens=16, no_prefix_cache=True)
    patient = rank.add(0, [0] * length, priority=priority)
    while not patient.drawn:
        rank.now += 1
        rank.add(2 * int(rank.now), [1] * 8)
        rank.add(2 * int(rank.now) + 1, [1] * 8)
        rank.step()
        assert rank.now <= 10 * turns
    assert rank.now > 5 * turns


@pytest.mark.parametrize("output", [1, 3, 12])
def test_small_requests_pass_one_that_waits_for_blocks_and_do_not_delay_it(output):
    def batches(with_small):
        rank = Rank(blocks=16, max_step_tokens=64, no_prefix_cache=True)
        rank.add(0, [0] * 8, 6)
        rank.step()
        rank.add(1, [1] * 62, priority=-1)
        for id in range(2, 8):
            if with_small:
                rank.add(id, [id] * 3, output)
            yield list(rank.step())

    assert list(batches(with_small=False)) == [[0]] * 5 + [[1]]
    crowded = list(batches(with_small=True))
    assert [id in batch for id, batch in enumerate(crowded[:5], start=2)] == [True] * 5
    assert crowded[5] == [1]


@pytest.mark.parametrize("crowd", ["preempted choices", "long prompts"])
def test_a_small_request_passes_any_number_that_wait_for_blocks(crowd):
    rank = Rank(blocks=512, max_step_tokens=1024)
    if crowd == "preempted choices":
        for id in range(1, 129):
            rank.add(id, [id], 400)
    else:
        rank.add(1, [1] * 1000, 400)
        rank.step()
        for id in range(2, 129):
            rank.add(id, [id] * 1500, priority=-1)
    rank.step()
    while len(rank.core.waiting) < 96:
        rank.step()
    small = [rank.add(id, [0]) for id in range(200, 240)]
    for _ in small:  # The crowd's next turn is hundreds of steps away.
        rank.step()
    assert [one.drawn for one in small] == [1] * 40
    assert len(rank.core.waiting) >= 96


def test_a_request_that_passes_a_long_queue_gives_way_and_then_goes_on_as_a_stream():
    def first_steps(with_small):
        rank = Rank(blocks=64, max_step_tokens=256, no_prefix_cache=True)
        rank.add(0, [0] * 160, 4)
        rank.step()
        # The last four are the first to need the blocks that the small one takes.
        lengths = [160] * 64 + [256] * 4
        large = [rank.add(id, [id] * n, priority=-1) for id, n in enumerate(lengths, start=1)]
        small = rank.add(100, [100] * 3, 100) if with_small else None
        steps = []
        while not all(one.drawn for one in large):
            steps.append(set(rank.step()) - {100})
        return steps, small

    steps, small = first_steps(with_small=True)
    assert small.drawn > 64
    alone, _ = first_steps(with_small=False)
    assert steps[:68] == alone[:68] and 65 in steps[67]
    assert (small.drawn, [step for step in steps if step]) == (100, alone)


def test_a_request_gives_way_only_to_those_that_it_passed():
    rank = Rank(blocks=16, max_step_tokens=64, no_prefix_cache=True)
    rank.add(0, [0] * 17, 3)
    rank.step()
    rank.add(1, [1] * 64, priority=-1)
    rank.add(2, [2] * 29, 3)
    assert list(rank.step()) == [0, 2]
    rank.add(3, [3] * 20, priority=-2)
    assert list(rank.step()) == [0, 2]


def test_an_urgent_request_gives_way_to_an_overdue_one_that_it_passed():
    rank = Rank(blocks=16, max_step_tokens=64, no_prefix_cache=True)
    rank.add(0, [0] * 8, 3)
    rank.step()
    rank.add(1, [1] * 64, priority=1)
    rank.now = 60
    rank.add(2, [2] * 4, 20)
    assert [list(rank.step()) for _ in range(3)] == [[0, 2], [0, 2], [1]]


@pytest.mark.parametrize("seconds", [0.0, 60.0])
@pytest.mark.parametrize("crowd", [1, 40])
def test_passers_whose_fetches_overlap_starve_nobody(crowd, seconds):
    """Each step takes `seconds`, so either nobody is overdue or everyone who waits is."""
    commands, worker = [], FakeWorker(4)
    settings = Scheduling(max_step_tokens=256, no_prefix_cache=True)
    core = scheduler(settings, 64, 4, Counters(), commands.append)
    begun = {"resumed": {"output_token_ids": [1]}}  # As all are, at a rank that only decodes.
    large = [request(id, [5] * 249, 2, priority=-1, **begun) for id in range(1, crowd + 1)]
    core.add(request(0, [5] * 99, 21, priority=-2, **begun))
    for one in large:
        core.add(one)
    handed_off = {**begun, "routing": {"lease": {"key": b"k"}}}
    due, fetches = [], 0
    for step in range(1, 30 + 3 * crowd):
        now = step * seconds
        core.add(request(100 + step, [5] * 7, 2, now=now, **handed_off))
        if batch := core.form_batch(step, now):
            core.complete(worker.run(batch))
        for fetch in due:
            slots = slots_of(core.transfers.pinned[fetch.id].tokens)
            for index, block in enumerate(fetch.blocks.ids):
                worker.write(block, slots[4 * index : 4 * index + 4])
            core.transfer_ended(TransferEnded(id=fetch.id, whole=True), now)
            fetches += 1
        due = [command.start_transfer for command in commands]
        commands.clear()
    assert fetches >= 10
    assert [one.drawn for one in large] == [1] * crowd


def busy_clients_and_one_more(steps, length=8, **settings):
    """Eight clients keep sending at priority -1. Gives the second at which another gets a token."""
    rank = Rank(max_running=4, **settings)
    for id in range(1, 9):
        rank.add(id, [id], 20, priority=-1)
    patient = rank.add(0, [0] * length)
    for _ in range(steps):
        rank.now += 0.1
        rank.step()
        if patient.drawn:
            return rank.now
        while len(rank.core.running) + len(rank.core.waiting) < 9:
            id += 1
            rank.add(id, [id], 20, priority=-1)


def test_an_overdue_request_takes_the_next_place_that_is_free():
    assert 10 <= busy_clients_and_one_more(1000) <= 10 + 20 * 0.1 + 0.2


def test_an_overdue_request_is_not_held_up_by_an_older_one_that_waits_for_blocks():
    rank = Rank(blocks=512, max_running=4)
    rank.add(100_001, [0] * 300, 1500)
    rank.step()
    rank.add(100_002, [1] * 2000)
    patient = rank.add(0, [2] * 8)
    id = 0
    while not patient.drawn:
        while len(rank.core.running) + len(rank.core.waiting) < 11:
            id += 1
            rank.add(id, [id], 20, priority=-1)
        rank.now += 0.1
        rank.step()
    assert 10 <= rank.now <= 10 + 20 * 0.1 + 0.2


def test_an_operator_can_clamp_priorities():
    assert busy_clients_and_one_more(1000, 1, min_priority=0) < 10
    assert busy_clients_and_one_more(1000, 1) >= 10


def test_an_overdue_prefill_gets_a_step_among_urgent_ones():
    rank = Rank(max_step_tokens=8)
    rank.add(0, [0] * 100, priority=100)
    joined = []
    for second in range(31):
        rank.now = second
        if second:
            rank.add(second, [second] * 8)
        if 0 in rank.step():
            joined.append(second)
    assert joined == [0, 10, 20, 30]


def test_urgent_requests_keep_every_second_admission_when_all_others_are_overdue():
    rank = Rank(max_running=1)
    for id in range(10):
        rank.add(id, [id], 2)
    rank.now = 60
    for id in range(10, 13):
        rank.add(id, [id], 2, priority=-1)
    assert [list(rank.step()) for _ in range(12)][::2] == [[0], [10], [1], [11], [2], [12]]


@pytest.mark.parametrize(
    ("first", "second", "min_priority", "survivor"),
    [(1, 0, -100, 1), (0, 1, -100, 0), (0, 0, -100, 0), (0, -1, 0, 0)],
)
def test_the_least_urgent_request_is_preempted_and_of_equals_the_newest(
    first, second, min_priority, survivor
):
    rank = Rank(blocks=4, max_step_tokens=64, min_priority=min_priority)
    rank.add(0, [0] * 7, 4, priority=first)
    rank.step()
    rank.add(1, [1] * 8, 4, priority=second)
    assert [list(rank.step()) for _ in range(2)] == [[0, 1], [survivor]]


def test_salts_keep_caches_apart():
    rank = Rank(max_step_tokens=64)
    computed = []
    for id, salt in enumerate(["", "a", "b", "a", ""]):
        rank.add(id, [0] * 9, cache_salt=salt)
        computed.append(rank.step()[id])
    assert computed == [9, 9, 9, 1, 1]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    pool = BlockPool(4)
    for chain in ([b"a1", b"a2"], [b"b1", b"b2"]):
        blocks = pool.take([], 2)
        for block, digest in zip(blocks, chain, strict=True):
            pool.publish(block, digest)
        pool.release(blocks)
    pool.release(pool.take(pool.lookup([b"a1", b"a2"]), 0))
    pool.take_one()
    assert (len(pool.lookup([b"a1", b"a2"])), len(pool.lookup([b"b1", b"b2"]))) == (2, 1)


@pytest.mark.parametrize("pinned", [None, 500])
def test_no_batch_exceeds_what_the_worker_has_room_for(pinned):
    core = scheduler(Scheduling(max_step_tokens=pinned), 1000, 4, Counters(), max_step_tokens=8)
    worker, sizes = FakeWorker(4), []
    for id in range(20):
        core.add(request(id, [id] * 5, max_tokens=30))
    while batch := core.form_batch(1, 0.0):
        sizes.append(sum(batch.token_counts))
        core.complete(worker.run(batch))
    assert max(sizes) == 8
    assert sum(sizes) == 20 * (5 + 29)


def test_a_request_that_has_been_preempted_passes_nobody():
    rank = Rank(blocks=8, max_step_tokens=64, no_prefix_cache=True)
    rank.add(0, [0] * 8, 6)
    rank.step()
    rank.add(1, [1] * 30, priority=-1)
    preempted = request(2, [2])
    preempted.preempted = True
    rank.core.add(preempted)
    rank.add(3, [3])
    assert list(rank.step()) == [0, 3]


def test_a_stop_token_ends_a_request():
    rank = Rank()
    stopped = rank.add(0, [0], 9, stop_token_ids=expected_output([0], 1))
    rank.step()
    assert stopped.drawn == 1 and not rank.core.running


@pytest.mark.parametrize("kind", ["error", "grammar_error"])
def test_a_request_that_fails_in_a_step_ends_alone(kind):
    rank = Rank()
    failing, other = rank.add(0, [0], 9), rank.add(1, [1], 9)
    result = rank.worker.run(rank.core.form_batch(1, 0.0))
    setattr(result.outcomes[0], kind, "a cause")
    progress = rank.core.complete(result)
    assert [(one.request, one.failed) for one in progress] == [(failing, True), (other, False)]
    assert (list(rank.core.running), rank.core.pool.in_use) == ([1], 1)


def test_no_draft_is_checked_beside_a_prompt():
    rank = Rank(max_step_tokens=64)
    rank.core._drafts.choose = lambda requests, most: {requests[0]: [1]}
    rank.add(0, [0], 9)
    rank.step()
    rank.add(1, [1] * 4)
    assert [rank.step() for _ in range(2)] == [{0: 1, 1: 4}, {0: 2}]


def test_a_hand_off_is_fetched_during_the_step_in_flight_and_is_no_new_prompt():
    commands, batches, worker = [], [], FakeWorker(4)
    core = scheduler(Scheduling(), 64, 4, Counters(), commands.append)
    dispatcher = Dispatcher(core, 1, batches.append)
    dispatcher.submit(request(0, [0], 9), 0.0)
    dispatcher.submit(request(1, [1] * 8, routing={"lease": {"key": b"key"}}), 1.0)
    assert [command.start_transfer.id for command in commands] == [1]
    dispatcher.submit(prompt := request(2, [2] * 5, now=1.0), 1.0)
    dispatcher.complete(worker.run(batches.pop()), 3.0)
    assert batches.pop().demand.arrival_tokens == [5]
    assert prompt.first_admission.step_wait_seconds == 2


def test_a_wake_for_a_step_that_has_had_its_batch_is_ignored():
    rank, batches = Rank(), []
    dispatcher = Dispatcher(rank.core, 1, batches.append)
    dispatcher.submit(request(0, [0]), 0.0)
    dispatcher.complete(rank.worker.run(batches.pop()), 0.0)
    dispatcher.wake(1, 0.0)
    assert not batches
    dispatcher.wake(2, 0.0)
    assert [(batch.step, batch.sequence_ids) for batch in batches] == [(2, [])]


def test_a_router_that_is_more_than_a_pool_behind_gets_the_whole_cache():
    rank, slow, quick = Rank(blocks=4), RankView(), RankView()
    feed = CacheFeed(rank.core.pool)
    feed.take(slow)
    for id in range(3):
        rank.add(id, [id] * 16)
        rank.step()
        feed.take(quick)
    changes = feed.take(slow)
    assert (changes.cleared, len(changes.stored), len(changes.evicted)) == (True, 4, 0)


@pytest.mark.parametrize(("peers_go_on", "steps"), [(0, 1), (1, 2)])
def test_an_idle_rank_forms_its_empty_batch_unasked_while_a_peer_goes_on(peers_go_on, steps):
    sent = []
    dispatcher = Dispatcher(Rank().core, 1, sent.append)
    dispatcher.wake(1, 0.0)
    demand = {"decoding": 1, "continuing_ranks": peers_go_on}
    dispatcher.complete(ForwardComplete(session=1, step=1, ranks=2, group_demand=demand), 0.0)
    assert [batch.follows for batch in sent] == [False, True][:steps]


def test_a_rank_says_that_it_goes_on_until_the_step_of_its_last_token():
    rank, said = Rank(max_step_tokens=10), []
    rank.add(0, [0] * 15, 2)
    while batch := rank.core.form_batch(1, 0.0):
        said.append(batch.demand.continuing_ranks)
        rank.core.complete(rank.worker.run(batch))
    assert said == [1, 1, 0]


def test_a_batch_offers_its_largest_prompt_that_is_not_scored():
    rank = Rank(max_step_tokens=64)
    rank.add(0, [0] * 3, 9)
    rank.step()
    for id, length in (1, 5), (2, 12), (3, 20):
        last = rank.add(id, [id] * length)
    last.sampling.prompt_logprobs = 0
    batch = rank.core.form_batch(1, 0.0)
    assert (batch.sequence_ids[batch.offer.sequence], batch.offer.tokens) == (2, 12)
