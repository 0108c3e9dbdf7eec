"""A worker's own threads, and how they end."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Threads:
    def __init__(self) -> None:
        self.ending = SimpleQueue[Exception | None]()  # A thread's failure, or None for SIGTERM.
        self.stopped = threading.Event()

    def start(self, task: Callable[[], object]) -> None:
        """Whatever the task raises ends the worker."""

        def run() -> None:
            try:
                task()
            except Exception as error:
                self.ending.put(error)

        threading.Thread(target=run, daemon=True).start()

    def repeat(self, task: Callable[[], object]) -> None:
        def run() -> None:
            while not self.stopped.is_set():
                task()

        self.start(run)
