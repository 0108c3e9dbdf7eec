"""A worker's own threads. A failure in any ends the worker."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Threads:
    def __init__(self) -> None:
        self.ending = SimpleQueue[Exception | None]()  # A thread's failure, or None for SIGTERM.

    def start(self, task: Callable[[], object]) -> None:
        def run() -> None:
            try:
                task()
            except Exception as error:
                self.ending.put(error)

        threading.Thread(target=run, daemon=True).start()

    def repeat(self, task: Callable[[], object]) -> None:
        def run() -> None:
            while True:
                task()

        self.start(run)
