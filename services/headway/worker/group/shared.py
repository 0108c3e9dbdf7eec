"""Lets the threads of a worker share one `Member`."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from headway.worker.group.member import Member

T = TypeVar("T")


class SharedMember:
    """`with shared as member:` is one event. It holds the lock, and then has the event's effects.

    Only a thread that has something to do is woken, since that costs the step its time.
    """

    def __init__(self, member: Member) -> None:
        self.member = member
        # Called with the lock, after an event that changed `Member.standing`.
        self.watchers: list[Callable[[Member], None]] = []
        self.lock = threading.RLock()
        self._standing = member.standing
        self._waits: dict[SimpleQueue[Any], Callable[[], object]] = {}

    def __enter__(self) -> Member:
        self.lock.acquire()
        return self.member

    def __exit__(self, *_: object) -> None:
        try:
            if (standing := self.member.standing) != self._standing:
                self._standing = standing
                for watcher in self.watchers:
                    watcher(self.member)
            for answers, due in [*self._waits.items()]:
                if answer := due():
                    del self._waits[answers]
                    answers.put(answer)
        finally:
            self.lock.release()

    def wait_for(self, due: Callable[[], T | None], seconds: float | None = None) -> T:
        """The first true value of `due`, which whoever has an event calls after it, with the lock.
        Raises TimeoutError."""
        with self.lock:
            if answer := due():
                return answer
            answers: SimpleQueue[T] = SimpleQueue()
            self._waits[answers] = due
        try:
            return answers.get(timeout=seconds)
        except Empty:
            with self.lock:
                self._waits.pop(answers, None)
            raise TimeoutError from None
