"""Threads beside the forward pass, on which costly jobs do not hold up cheap ones."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

MAX_SLOW_KINDS = 4096  # That are remembered.


class JobPool:
    """Jobs of one kind run one after another. A kind whose last job took more than `slow_seconds`
    of CPU time runs on the one slow thread."""

    def __init__(self, quick_threads: int, slow_seconds: float) -> None:
        self._quick_threads = ThreadPoolExecutor(quick_threads)
        self._slow_threads = ThreadPoolExecutor(1)
        self._slow_seconds = slow_seconds
        self._lock = threading.Lock()
        self._jobs: dict[Hashable, deque[Callable[[], None]]] = {}  # The first one is under way.
        self._slow_kinds: OrderedDict[Hashable, None] = OrderedDict()

    def is_slow(self, kind: Hashable) -> bool:
        return kind in self._slow_kinds

    def submit(self, kind: Hashable, job: Callable[[], None]) -> None:
        """The job reports its own result and errors."""
        with self._lock:
            jobs = self._jobs.setdefault(kind, deque())
            jobs.append(job)
            if len(jobs) == 1:
                self._start_next(kind)

    def _start_next(self, kind: Hashable) -> None:
        threads = self._slow_threads if self.is_slow(kind) else self._quick_threads
        threads.submit(self._run, kind, self._jobs[kind][0])

    def _run(self, kind: Hashable, job: Callable[[], None]) -> None:
        started = time.thread_time()
        try:
            job()
        finally:
            self._finish(kind, time.thread_time() - started)

    def _finish(self, kind: Hashable, seconds: float) -> None:
        with self._lock:
            self._slow_kinds.pop(kind, None)
            if seconds > self._slow_seconds:
                self._slow_kinds[kind] = None
            if len(self._slow_kinds) > MAX_SLOW_KINDS:
                self._slow_kinds.popitem(last=False)
            self._jobs[kind].popleft()
            if self._jobs[kind]:
                self._start_next(kind)
            else:
                del self._jobs[kind]
