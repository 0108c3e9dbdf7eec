"""Three ranks, two routers and a disk, with late messages, faults and cancellations. The stand-in
workers check every slot that a step reads, so a block fetched to the wrong place fails at once."""

import itertools
import random
from collections import Counter, deque

import pytest

from headway.router.ranks import prefixes as router_prefixes
from headway.router.ranks.balancer import Balancer
from headway.router.ranks.view import RankView
from headway.scheduler.policy.cache.blocks import BlockPool
from headway.scheduler.policy.cache.feed import CacheFeed
from headway.scheduler.policy.core import Scheduler
from headway.scheduler.policy.dispatch import Dispatcher
from headway.scheduler.policy.prefixes import holds, leaders
from headway.scheduler.policy.prefixes import search as prefixes
from headway.scheduler.policy.prefixes.search import Sources
from headway.scheduler.settings import Scheduling
from headway.v1.scheduler_pb2 import Counters, RankStatus, ServeResponse, Submission
from headway.v1.worker_pb2 import Found, Inquiry, TransferEnded
from tests.support.fake_worker import (
    FakeWorker,
    check_other_pools,
    expected_output,
    request,
    windows,
)

KINDS = {"plain": (0, 0), "windows": (5, 0), "states": (0, 12), "both": (5, 12)}


@pytest.fixture(autouse=True)
def short_prefixes_count(monkeypatch):
    for module in (router_prefixes, holds, leaders, prefixes):
        monkeypatch.setattr(module, "MIN_SHARED_TOKENS", 4)


class Rank:
    def __init__(self, mesh, address, tokens, settings):
        self.mesh, self.address, size = mesh, address, mesh.block_size
        self.commands, self.batches, self.counters = deque(), deque(), Counters()
        self.core = Scheduler(
            settings,
            tokens // size,
            size,
            self.counters,
            self.commands.append,
            windows(mesh.window, mesh.spare, size),
            mesh.slots,
            Sources(peers=True, disk=True),
        )
        eager = settings.dispatch == "eager"
        self.dispatcher = Dispatcher(self.core, 1, self.batches.append, eager=eager)
        self.worker = FakeWorker(size, mesh.window, mesh.slots > 0)
        self.open, self.inquiries, self.feed = set(), {}, CacheFeed()
        self.feed.follow(self.core.pool)

    def report_to(self, router, view):
        worker = {
            "address": self.address,
            "capacity": {"kv_blocks": self.core.pool.size},
            "fingerprint": {"block_size": self.mesh.block_size},
        }
        info = {"max_queue": 1000, "lends_prefixes": True, "worker": worker}
        status = RankStatus(info=info, membership={"epoch": 1}, load=self.dispatcher.load())
        view.update(ServeResponse(status=status, last_submission=1, cache=self.feed.take(router)))

    def hear_command(self):
        command = self.commands.popleft()
        kind = command.WhichOneof("kind")
        getattr(self, f"on_{kind}")(getattr(command, kind))

    def on_abort(self, id):
        self.mesh.seen["holds that gave way"] += id >= holds.FIRST_ID and id in self.open
        self.close(id)

    def on_answer(self, answer):
        self.inquiries.pop(answer.key)(answer.blocks)

    def on_offer(self, offer):
        self.open.add(offer.id)
        self.mesh.later(lambda: self.inquiries.pop(offer.key)(self.take(offer)))

    def on_save(self, offer):
        def write():
            if contents := self.take(offer):
                blocks, tail = contents
                self.mesh.disk |= dict(zip(offer.hashes, blocks, strict=True))
                self.mesh.disk["tail", offer.hashes[-1]] = tail

        self.open.add(offer.id)
        self.mesh.later(write)

    def on_find(self, find):
        def found(blocks, address=""):
            answer = Found(session=1, id=find.id, blocks=blocks, address=address)
            self.mesh.later(lambda: self.dispatcher.found(answer, 0.0))

        stored = len(self.mesh.read_disk(find.hashes)[0])
        if (hinted := find.hint.tokens // self.mesh.block_size) > stored:
            hashes = find.hashes[:hinted] if find.hint.computing else find.hashes
            inquiry = Inquiry(hashes=hashes, wait=find.hint.computing)
            self.mesh.ask(find.hint.address, inquiry, lambda n: found(n, find.hint.address))
        else:
            found(stored)

    def on_pull(self, pull):
        self.open.add(pull.id)
        if pull.lease.address:
            inquiry = Inquiry(hashes=pull.hashes, lend=True)
            self.mesh.ask(pull.lease.address, inquiry, lambda got: self.fill(pull, got))
        else:
            self.mesh.later(lambda: self.fill(pull, self.mesh.read_disk(pull.hashes)))

    def take(self, offer):
        """Its blocks and its tail, unless it has been aborted."""
        if offer.id not in self.open:
            return None
        read = self.worker.read
        window = [read(("window", block)) for block in offer.window_block_ids]
        state = self.worker.states[offer.state_slot] if self.mesh.slots else None
        self.close(offer.id)
        return [read(block) for block in offer.block_ids], (window, state)

    def fill(self, pull, contents):
        if pull.id not in self.open:
            return
        blocks, tail = contents or ([], None)
        blocks = blocks[pull.skipped_blocks :]
        if self.mesh.rng.random() < self.mesh.faults:
            blocks = blocks[: len(blocks) // 2]
        for block, slots in zip(pull.block_ids, blocks, strict=False):
            self.worker.write(block, slots)
        whole = len(blocks) == len(pull.block_ids)
        if whole and not self.core.blocks.keeps_every_position:
            window, state = tail
            for block, slots in zip(pull.window_block_ids, window, strict=True):
                self.worker.write(("window", block), slots)
            if self.mesh.slots:
                self.worker.states[pull.state_slot] = state
        self.close(pull.id, whole=whole, blocks=len(blocks))

    def close(self, id, **fields):
        if id in self.open:
            self.open.remove(id)
            ended = TransferEnded(session=1, id=id, **fields)
            self.mesh.later(lambda: self.dispatcher.transfer_ended(ended, 0.0))

    def step(self):
        batch = self.batches.popleft()
        assert batch.sequence_ids, "a step without work"
        for progress in self.dispatcher.complete(self.worker.run(batch), 0.0):
            expected, settle, _ = self.mesh.live[progress.request.id]
            assert progress.outcome.token_id == expected.pop(0)
            settle()
            if progress.finish:
                assert not self.mesh.live.pop(progress.request.id)[0]


class Mesh:
    def __init__(self, rng, kind, *, roomy=False):
        self.rng, self.seen = rng, Counter()
        self.block_size = rng.randint(1, 4)
        self.window, slots = KINDS[kind]
        self.slots = slots * (20 if roomy else rng.choice([1, 4]))
        self.spare = 500 if roomy else rng.choice([2, 8, 50])
        self.faults = 0 if roomy else 0.15
        settings = Scheduling(
            max_step_tokens=rng.choice([6, 12]),
            dispatch="forward-complete" if roomy else rng.choice(["forward-complete", "eager"]),
        )
        tokens = 2000 if roomy else rng.choice([48, 100])
        self.ranks = {name: Rank(self, name, tokens, settings) for name in "abc"}
        self.routers = [(Balancer(), {RankView(): r for r in self.ranks.values()}) for _ in "12"]
        self.disk, self.live, self.messages, self.ids = {}, {}, [], itertools.count()
        self.update_routers()

    def later(self, event):
        self.messages.append(event)

    def ask(self, address, inquiry, then):
        peer = self.ranks[address]
        inquiry.session = 1
        inquiry.key = str(next(self.ids)).encode()
        peer.inquiries[inquiry.key] = then
        self.later(lambda: peer.dispatcher.inquiry(inquiry))

    def read_disk(self, hashes):
        blocks = [*map(self.disk.get, itertools.takewhile(self.disk.__contains__, hashes))]
        while (self.window or self.slots) and blocks:
            if tail := self.disk.get(("tail", hashes[len(blocks) - 1])):
                return blocks, tail
            blocks.pop()
        return blocks, None

    def update_routers(self):
        for router, views in self.routers:
            for view, rank in views.items():
                rank.report_to(router, view)

    def send(self, prompt, max_tokens, router, salt=""):
        balancer, views = router
        choice = balancer.choose([*views], Submission(prompt_token_ids=prompt, cache_salt=salt))
        choice.rank.sent(1, choice.tokens)
        new, rank = (
            request(next(self.ids), prompt, max_tokens, hint=choice.hint, cache_salt=salt),
            views[choice.rank],
        )
        self.live[new.id] = (
            expected_output(prompt, max_tokens),
            lambda: balancer.settle(choice),
            rank,
        )
        rank.dispatcher.submit(new, 0.0)
        self.seen["followers"] += any(p.lead for p in rank.core.prefixes.pending.values())
        self.seen["waits for a peer"] += bool(choice.hint and choice.hint.computing)

    def cancel(self, id):
        _, settle, rank = self.live.pop(id)
        settle()
        rank.dispatcher.cancel(id, 0.0)

    def run(self, count, *, steps_last=False):
        for _ in range(count):
            events = [lambda: self.messages.pop(self.rng.randrange(len(self.messages)))()]
            events *= len(self.messages)
            events += [rank.hear_command for rank in self.ranks.values() if rank.commands]
            if not (steps_last and events):
                events += [rank.step for rank in self.ranks.values() if rank.batches]
            if not events:
                return
            self.rng.choice(events)()

    def check_pools(self):
        for core in (rank.core for rank in self.ranks.values()):
            holders = [*core.running.values(), *core.in_flight, *core.transfers.pinned.values()]
            assert core.pool.in_use == len({block for one in holders for block in one.blocks})
            check_other_pools(core, holders)

    def finish(self, **options):
        self.run(100_000, **options)
        assert not self.live, "deadlock"
        self.check_pools()
        for rank in self.ranks.values():
            assert rank.dispatcher.empty and not rank.dispatcher.backlog and not rank.inquiries
            assert not rank.core.prefixes.leaders._leader_of

    def total(self, counter):
        return sum(getattr(rank.counters, counter) for rank in self.ranks.values())


@pytest.mark.parametrize("kind", KINDS)
def test_every_request_gets_its_tokens_and_nothing_leaks_or_waits_for_ever(kind):
    seen = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        mesh = Mesh(rng, kind)
        stems = [[rng.randrange(3, 99)] * 12 for _ in range(3)]
        for _ in range(40):
            prompt = [token for _ in range(rng.randint(1, 2)) for token in rng.choice(stems)]
            prompt += rng.choices(range(3), k=rng.randint(1, 9))
            mesh.send(prompt, rng.randint(1, 10), rng.choice(mesh.routers))
            mesh.run(rng.choice([0, 0, 3, 10, 100]))
            if rng.random() < 0.15 and mesh.live:
                mesh.cancel(rng.choice([*mesh.live]))
            if rng.random() < 0.5:
                mesh.update_routers()
            if rng.random() < 0.3:
                mesh.disk = {key: v for key, v in mesh.disk.items() if rng.random() < 0.8}
            mesh.check_pools()
        mesh.finish()
        seen += mesh.seen
        counters = "peer_fetched_tokens", "disk_fetched_tokens", "prefix_fetch_failures"
        seen.update({name: mesh.total(name) for name in (*counters, "preemptions")})
    assert len(seen) == 7 and min(seen.values()) > 10, seen


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(5))
def test_requests_that_arrive_together_compute_their_prefix_once(kind, seed):
    mesh, prefix = Mesh(random.Random(seed), kind, roomy=True), [7] * 120
    for number in range(12):
        mesh.send([*prefix, number, 1], 3, mesh.routers[0])
    mesh.finish(steps_last=True)
    assert mesh.total("prefill_tokens") == len(prefix) + 12 * 2
    assert all(rank.counters.prefill_tokens for rank in mesh.ranks.values())


def test_a_request_does_not_follow_one_that_would_keep_it_waiting():
    def follows(leader_tail, **fields):
        rank = Mesh(random.Random(0), "plain", roomy=True).ranks["a"]
        rank.core.add(request(1, [7] * 40 + [8] * leader_tail))
        rank.core.add(request(2, [7] * 40 + [9], **fields))
        return rank.core.prefixes.pending[2].lead is not None

    assert follows(10)
    assert not follows(400)
    assert not follows(10, priority=-1)


def test_a_fetch_that_brings_no_state_counts_no_token_as_cached():
    rank = Mesh(random.Random(0), "states", roomy=True).ranks["a"]
    prefix = [7] * 12 * rank.mesh.block_size
    rank.mesh.send([*prefix, *[8] * 40], 1, (Balancer(), {RankView(): rank}))
    rank.mesh.finish()
    rank.core.blocks.states.pool = BlockPool(rank.mesh.slots)  # Its blocks outlast its states.
    new = request(9, [*prefix, 9])
    rank.dispatcher.submit(new, 0.0)
    rank.dispatcher.found(Found(session=1, id=9, blocks=12), 0.0)
    rank.dispatcher.transfer_ended(TransferEnded(session=1, id=9), 0.0)
    assert new in rank.core.in_flight
    assert new.first_admission.cached_tokens == new.computed == 0


@pytest.mark.parametrize("kind", KINDS)
def test_no_cache_leader_peer_disk_or_hint_joins_requests_with_different_salts(kind):
    def sharing(salt_of):
        """Of one prompt that is sent again and again."""
        seen = Counter()
        for seed in range(10):
            rng = random.Random(seed)
            mesh = Mesh(rng, kind)
            for index in range(20):
                mesh.send([0, 1, 2] * 10, 2, rng.choice(mesh.routers), salt_of(index))
                mesh.run(rng.choice([0, 5, 200]))
                mesh.update_routers()
            mesh.finish()
            seen.update({way: mesh.seen[way] for way in ("followers", "waits for a peer")})
            for way in ("prefix_cache_hit_tokens", "peer_fetched_tokens", "disk_fetched_tokens"):
                seen[way] += mesh.total(way)
        return seen

    assert all(sharing(lambda index: "same").values())
    assert not any(sharing(str).values())
