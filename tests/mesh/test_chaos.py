"""Random faults under random traffic. `--faults 100` makes a long run."""

import contextlib
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from headway.common.responses import join_responses
from headway.worker.kv.store import FILE_NAME
from tests.support.chunks import SLICED, ChunkLog, deep_model, give_up_early
from tests.support.cluster import PATIENCE, bits, wait_until
from tests.support.prefixes import ALWAYS, fetched
from tests.support.workload import random_requests

REQUESTS_A_FAULT = 20
LIVENESS = 2
RANKS = [(f"decode-{g}", r) for g in (0, 1) for r in (0, 1)] + [(f"prefill-{g}", 0) for g in (0, 1)]


def strike(front, rng):
    """Hits a service of a random rank that is up. Returns what it did."""
    kind, fault = rng.choice(["worker", "scheduler"]), rng.choice(["kill", "freeze", "pause"])
    ranks, pause = rng.sample(RANKS, len(RANKS)), rng.uniform(0, 1.4 * LIVENESS)

    def find():
        ready = dict(zip(RANKS, front.series("rank_ready"), strict=True))
        for group, rank in filter(ready.get, ranks):
            for child in front.service.children(f"{kind} --rank {rank}", f"--group {group}"):
                return child

    victim = wait_until(find)
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.kill() if fault == "kill" else victim.suspend()
        if fault == "pause":
            time.sleep(pause)
            victim.resume()
    return f"{fault} {kind}"


def damage(file, rng):
    """Cuts the store short, or overwrites a part of it, while the workers use it."""
    with contextlib.suppress(FileNotFoundError), file.open("r+b") as store:
        position = rng.randrange(max(1, store.seek(0, 2)))
        if rng.random() < 0.3:
            store.truncate(position)
        else:
            store.seek(position)
            store.write(rng.randbytes(20_000))


@pytest.mark.chaos
@pytest.mark.timeout(3600)
def test_every_stream_equals_its_reference(cluster, pytestconfig):
    faults, rng = pytestconfig.getoption("faults"), random.Random(1)
    requests = random_requests(min(5 * faults, 200), seed=1, longest=250, most_tokens=60)
    model, expected = deep_model(cluster, requests)
    chunks = ChunkLog(cluster)
    shape = ("--groups", 2, "--prefill-ranks", 1, "--decode-ranks", 2, "--kv-blocks", 48)
    flags = ("--liveness-seconds", LIVENESS, "--max-restarts", 1000, "--hold-seconds", PATIENCE)
    store = cluster.folder / "store"
    flags += ("--kv-cache-dir", store, *ALWAYS)
    flags += ("--max-step-tokens", 40, "--lease-seconds", 3600, *SLICED)
    front = cluster.serve(model, *shape, *flags, env=chunks.env).wait_ready(6)
    wait_until(lambda: "Headway is ready" in front.service.output)
    permits, ended, seen = threading.Semaphore(0), [], Counter()

    def send(number):
        own, index = random.Random(number), number % len(requests)
        prompt, options = requests[index]
        permits.acquire()
        try:
            if number % 2:
                give_up_early(front.client, prompt, own, cache_salt=str(number), **options)
            stream = front.client.generate(prompt, cache_salt=own.choice("abc"), **options)
            if own.random() < 0.15:
                for _ in zip(range(own.randint(1, 10)), stream, strict=False):
                    pass
                stream.close()
                return "cancelled"
            assert bits(join_responses(stream)) == expected[index]
            return "equal"
        finally:
            ended.append(number)

    done = Counter()
    with ThreadPoolExecutor(12) as pool:
        sent = [pool.submit(send, number) for number in range(faults * REQUESTS_A_FAULT)]
        try:
            for fault in range(faults):
                front.wait_ready(3)
                permits.release(REQUESTS_A_FAULT)
                wait_until(lambda: len(ended) > fault * REQUESTS_A_FAULT + 2)  # noqa: B023
                seen.update({source: fetched(front, source) for source in ("peer", "disk")})
                seen.update(errors=front.total("kv_store_errors_total"))
                done[strike(front, rng)] += 1
                damage(store / FILE_NAME, rng)
                if fault % 3 == 2:  # A later fault would wipe a leak out, along with its pool.
                    wait_until(lambda: len(ended) == (fault + 1) * REQUESTS_A_FAULT)  # noqa: B023
                    front.wait_idle()
        finally:
            permits.release(len(sent))
    outcomes = Counter(future.result() for future in sent)
    front.wait_ready(6).wait_idle()
    names = ("replays", "kv_transfers", "kv_transfer_failures", "preemptions")
    seen.update({source: fetched(front, source) for source in ("peer", "disk")})
    seen.update(errors=front.total("kv_store_errors_total"))
    counts = {name: front.total(f"{name}_total") for name in names}
    print(f"faults: {dict(done)}; requests: {dict(outcomes)}; {counts}; {chunks.events()}")
    assert chunks.events().keys() >= {"slice", "left"}
    assert counts["replays"] and counts["kv_transfers"] and outcomes["cancelled"]
    assert all(seen.values()), seen  # A scheduler's counters start again with it.
