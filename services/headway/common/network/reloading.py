"""Keys and certificates, which are replaced on disk while a service runs."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from headway.common.errors import HeadwayError

log = logging.getLogger(__name__)

T = TypeVar("T")

_all: "WeakSet[Reloading[Any]]" = WeakSet()


class Reloading(Generic[T]):
    """A value that is read from files. Nothing polls them: each use looks for a change."""

    def __init__(self, paths: Sequence[str], read: Callable[[], T]) -> None:
        """`read` raises HeadwayError for a bad file. Only its first error reaches the caller."""
        self._paths = [path for path in map(Path, paths) if path.is_file()]  # Not a pipe.
        self._read = read
        self._lock = threading.Lock()
        self._stamps = self._look()
        self._value = read()
        if self._paths:
            _all.add(self)

    def current(self) -> T:
        """The same object, until the files have changed and are good."""
        if self._look() != self._stamps:
            self.reload(if_changed=True)
        return self._value

    def reload(self, *, if_changed: bool = False) -> None:
        with self._lock:
            stamps = self._look()
            if if_changed and stamps == self._stamps:
                return
            try:
                value = self._read()
            except HeadwayError as error:
                log.error("%s; what was read before stays in use", error)
            else:
                if self._look() != stamps:  # It may be part old and part new: the next use retries.
                    return
                self._value = value
                log.info("reloaded %s", ", ".join(map(str, self._paths)))
            self._stamps = stamps

    def _look(self) -> list[tuple[int, ...]]:
        return [*map(_stamp, self._paths)]


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def reload_all() -> None:
    for one in list(_all):
        one.reload()


def reload_on_sighup(reload: Callable[[], None] = reload_all) -> None:
    """A SIGHUP still ends the process if it means that the terminal has closed."""
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    ends_with_terminal = _has_terminal() and not is_under_nohup

    def handle(number: int, frame: object) -> None:
        if ends_with_terminal and not _has_terminal():
            os._exit(128 + number)
        threading.Thread(target=reload, daemon=True).start()  # This thread may hold a lock.

    signal.signal(signal.SIGHUP, handle)


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
