"""Random faults, two at a time, in a single group of three. `--faults 1000` makes a long run."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from headway.common.responses import join_responses
from tests.support.chunks import SLICED, ChunkLog, deep_model, give_up_early
from tests.support.cluster import PATIENCE, bits, wait_until
from tests.support.group import Group, LabGroup
from tests.support.lab import Lab
from tests.support.relay import Relay
from tests.support.workload import random_requests

LIVENESS = 2
CLIENTS = 5
FAULTS_A_PHASE = 25  # After each phase, all blocks must have returned.
KINDS = {"kill": 4, "stop": 2, "freeze": 3, "cut": 8, "partition": 3}  # With their weights.


class Faults:
    def __init__(self, group, links):
        """Each of `links` takes a kind and a generator, and returns once it has mended the link."""
        self._group, self._links = group, links
        self._busy = {victim: threading.Lock() for victim in (*range(3), *links)}

    def strike(self, seed):
        """Returns once the fault is mended, with its name."""
        rng = random.Random(seed)
        [kind] = rng.choices(list(KINDS), KINDS.values())
        time.sleep(rng.uniform(0, 0.3))
        if kind in ("cut", "partition"):
            with self._busy[hit := rng.choice(self._links)]:
                hit(kind, rng)
            return kind
        rank, part = rng.randrange(3), rng.choice(["worker", "scheduler"])
        service = getattr(self._group, f"{part}s")[rank]
        with self._busy[rank]:
            if kind == "freeze":
                with service.frozen():
                    time.sleep(rng.uniform(0, 1.5 * LIVENESS))
            else:
                service.process.kill() if kind == "kill" else service.process.terminate()
                assert service.exit_status() == (-9 if kind == "kill" else 0)
                wait_until(lambda: not self._group.front.series("rank_ready")[rank])
                service.start()
            wait_until(lambda: self._is_back(rank))
        return f"{kind} {part}"

    def _is_back(self, rank):
        """A new worker gives up if a cut keeps it from an exchange port. Its supervisor retries."""
        if (worker := self._group.workers[rank]).process.poll() is not None:
            assert worker.exit_status() == 1
            assert "--exchange network needs a socket" in worker.output.rpartition("headway: ")[2]
            print(f"rank {rank} was refused a socket")
            worker.start()
        return self._group.front.series("rank_ready")[rank]


def hit_relay(relay, kind, rng):
    if kind == "partition":
        relay.dropping = rng.choice([{"forth"}, {"back"}, {"forth", "back"}])
        time.sleep(rng.uniform(0, 1.5 * LIVENESS))
        relay.dropping = set()
    relay.cut()


def hit_hosts(lab, pair, kind, rng):
    """A cut takes the first host off the bridge, or stops only the rows between the two."""
    directions = rng.choice([[pair], [pair[::-1]], [pair, pair[::-1]]])
    with ExitStack() as stack:
        if kind == "cut" and rng.random() < 0.5:
            stack.enter_context(lab.unplugged(pair[0]))
        else:
            for name, to in directions:
                stack.enter_context(lab.dropping(name, to, 50300 if kind == "cut" else None))
        time.sleep(rng.uniform(0, 2 * LIVENESS))


@pytest.mark.chaos
@pytest.mark.timeout(7200)
def test_no_stream_is_altered_or_fails(cluster, pytestconfig):
    """The ranks share memory. Only gRPC goes through the relays, and a link ends with it."""
    with ExitStack() as stack:

        def start(model, *flags, **options):
            addresses = [cluster.address() for _ in range(3)]
            relays = [stack.enter_context(Relay(addresses[lower])) for lower in (0, 0, 1)]
            via = [relay.address for relay in relays]
            peers = [addresses, [via[0], *addresses[1:]], [via[1], via[2], addresses[2]]]
            group = Group(cluster, model, 3, *flags, peers=[*map(",".join, peers)], **options)
            return group, [partial(hit_relay, relay) for relay in relays]

        run(cluster, start, pytestconfig.getoption("faults"))


@pytest.mark.interop
@pytest.mark.timeout(7200)
def test_no_stream_is_altered_or_fails_across_hosts(cluster, pytestconfig):
    """Needs root and iproute2."""
    with ExitStack() as stack:
        hosts = ["rank0", "rank1", "rank2"]
        lab = Lab(stack, cluster.folder / "hosts", ["router", *hosts])

        def start(model, *flags, **options):
            group = LabGroup(cluster, lab, model, *flags, "--exchange", "network", **options)
            pairs = zip(hosts, hosts[1:] + hosts[:1], strict=True)
            return group, [partial(hit_hosts, lab, pair) for pair in pairs]

        run(cluster, start, pytestconfig.getoption("faults"))


def run(cluster, start, faults):
    """`start` takes a model, flags and a Group's options. It gives the group and its links."""
    faults = max(faults, FAULTS_A_PHASE)
    requests = random_requests(min(2 * faults, 200), seed=2, most_tokens=60)
    model, expected = deep_model(cluster, requests)
    chunks = ChunkLog(cluster)
    numbers, quiet = itertools.count(), threading.Event()

    def send_until_quiet(front):
        outcomes = Counter()
        while not quiet.is_set():
            number = next(numbers)
            rng, index = random.Random(number), number % len(requests)
            prompt, options = requests[index]
            if number % 4 == 0:
                give_up_early(front.client, prompt, rng, cache_salt=str(number), **options)
            salt = rng.choice("abc")
            stream = front.client.generate(prompt, cache_salt=salt, timeout=PATIENCE, **options)
            if rng.random() < 0.15:
                list(itertools.islice(stream, rng.randint(1, 10)))
                stream.close()
                outcomes["cancelled"] += 1
            else:
                assert bits(join_responses(stream)) == expected[index]
                outcomes["equal"] += 1
        return outcomes

    flags = ("--block-size", 4, "--kv-blocks", 40)  # Two requests often outgrow it.
    flags += ("--redundant-experts", 8, "--rebalance-seconds", 1, "--share-rows", "always")
    group, links = start(
        model,
        *flags,
        link_flags=("--liveness-seconds", LIVENESS),
        scheduler_flags=("--max-step-tokens", 24, *SLICED),
        env=chunks.added_env,
    )
    strike, done, outcomes = Faults(group, links).strike, Counter(), Counter()
    for first in range(0, faults, FAULTS_A_PHASE):
        quiet.clear()
        with ThreadPoolExecutor(CLIENTS) as clients, ThreadPoolExecutor(2) as strikers:
            sending = [clients.submit(send_until_quiet, group.front) for _ in range(CLIENTS)]
            try:
                done.update(strikers.map(strike, range(first, first + FAULTS_A_PHASE)))
                wait_until(lambda: chunks.events()["returned"], "a preemption within a chunk")
                wait_until(lambda: group.total("helped_tokens_total"), "rows to be shared")
            finally:
                quiet.set()
        outcomes += sum((future.result() for future in sending), Counter())
        group.wait_whole()
        group.front.wait_idle()
        print(f"{dict(done)}; {dict(outcomes)}; replays: {group.front.total('replays_total')}")
        print(f"rows that the living workers have taken: {group.total('helped_tokens_total'):.0f}")
    events = chunks.events()
    print(events)
    assert events["regrouped"] and events["left"] > events["returned"]
    assert group.front.total("replays_total") and outcomes["equal"] and outcomes["cancelled"]
