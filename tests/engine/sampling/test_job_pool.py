import threading
import time
from queue import SimpleQueue

from headway.engine.sampling.job_pool import JobPool

PATIENCE = 60


def burn():
    started = time.thread_time()
    while time.thread_time() - started < 0.06:
        pass


def test_many_jobs_of_one_kind_take_one_thread_and_keep_their_order():
    pool, gate, done = JobPool(2, slow_seconds=60), threading.Event(), SimpleQueue()
    for index in range(20):
        pool.submit("many", lambda index=index: (gate.wait(), done.put(index)))
    pool.submit("other", lambda: done.put("other"))
    first = done.get(timeout=PATIENCE)
    gate.set()
    assert first == "other"
    assert [done.get(timeout=PATIENCE) for _ in range(20)] == list(range(20))


def test_kinds_that_were_slow_leave_the_quick_threads_free():
    pool, gate, done = JobPool(1, slow_seconds=0.05), threading.Event(), SimpleQueue()
    for kind in "ab":
        pool.submit(kind, burn)
        pool.submit(kind, lambda kind=kind: (gate.wait(), done.put(kind)))
    pool.submit("cheap", lambda: done.put("cheap"))
    first = done.get(timeout=PATIENCE)
    slow = [kind for kind in ("a", "b", "cheap") if pool.is_slow(kind)]
    gate.set()
    assert (first, slow) == ("cheap", ["a", "b"])
    assert {done.get(timeout=PATIENCE) for _ in "ab"} == {"a", "b"}
