"""Random faults, two at a time, in a single group of three. `--faults 1000` makes a long run."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from headway.common.responses import join_responses
from tests.support.chunks import SLICED, ChunkLog, deep_model, give_up_early
from tests.support.cluster import PATIENCE, bits, wait_until
from tests.support.group import Group
from tests.support.relay import Relay
from tests.support.workload import random_requests

LIVENESS = 2
CLIENTS = 5
FAULTS_A_PHASE = 25  # After each phase, all blocks must have returned.
KINDS = {"kill": 4, "stop": 2, "freeze": 3, "cut": 8, "partition": 3}  # With their weights.


class Faults:
    def __init__(self, group, relays):
        self._group, self._relays = group, relays
        self._busy = {victim: threading.Lock() for victim in (*range(3), *relays)}

    def strike(self, seed):
        """Returns once the fault is mended, with its name."""
        rng = random.Random(seed)
        [kind] = rng.choices(list(KINDS), KINDS.values())
        time.sleep(rng.uniform(0, 0.3))
        if kind in ("cut", "partition"):
            return self._hit_link(kind, rng.choice(self._relays), rng)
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
            wait_until(lambda: self._group.front.series("rank_ready")[rank])
        return f"{kind} {part}"

    def _hit_link(self, kind, relay, rng):
        with self._busy[relay]:
            if kind == "partition":
                relay.dropping = rng.choice([{"forth"}, {"back"}, {"forth", "back"}])
                time.sleep(rng.uniform(0, 1.5 * LIVENESS))
                relay.dropping = set()
            relay.cut()
        return kind


@pytest.mark.chaos
@pytest.mark.timeout(7200)
def test_no_stream_is_altered_or_fails(cluster, pytestconfig):
    faults = max(pytestconfig.getoption("faults"), FAULTS_A_PHASE)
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

    addresses = [cluster.address() for _ in range(3)]
    done, outcomes = Counter(), Counter()
    with contextlib.ExitStack() as stack:
        relays = [stack.enter_context(Relay(addresses[lower])) for lower in (0, 0, 1)]
        via = [relay.address for relay in relays]
        peers = [addresses, [via[0], *addresses[1:]], [via[1], via[2], addresses[2]]]
        flags = ("--block-size", 4, "--kv-blocks", 40)  # Two requests often outgrow it.
        flags += ("--redundant-experts", 8, "--rebalance-seconds", 1)
        group = Group(
            cluster,
            model,
            3,
            *flags,
            peers=[",".join(own) for own in peers],
            link_flags=("--liveness-seconds", LIVENESS),
            scheduler_flags=("--max-step-tokens", 24, *SLICED),
            env=chunks.added_env,
        )
        strike = Faults(group, relays).strike
        for first in range(0, faults, FAULTS_A_PHASE):
            quiet.clear()
            with ThreadPoolExecutor(CLIENTS) as clients, ThreadPoolExecutor(2) as strikers:
                sending = [clients.submit(send_until_quiet, group.front) for _ in range(CLIENTS)]
                try:
                    done.update(strikers.map(strike, range(first, first + FAULTS_A_PHASE)))
                    wait_until(lambda: chunks.events()["returned"], "a preemption within a chunk")
                finally:
                    quiet.set()
            outcomes += sum((future.result() for future in sending), Counter())
            group.wait_whole()
            group.front.wait_idle()
            print(f"{dict(done)}; {dict(outcomes)}; replays: {group.front.total('replays_total')}")
    events = chunks.events()
    print(events)
    assert events["regrouped"] and events["left"] > events["returned"]
    assert group.front.total("replays_total") and outcomes["equal"] and outcomes["cancelled"]
