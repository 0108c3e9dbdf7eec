"""A service's life as a process: its signals, and its tie to `headway serve`."""

import asyncio
import gc
import io
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

# Set by the launcher. Its children report events on standard output, answer each line on their
# standard input, and end when it closes, which happens however the launcher dies. An empty line
# is a ping. Any other is a dismissal: the cause, as a JSON string, for which the mesh is stopping.
SUPERVISED = "HEADWAY_SUPERVISED"

# The log level of who listens where and waits for whom. The launcher shows progress in its place.
DETAIL = 15

_on_dismissal: list[Callable[[str], object]] = []  # Called on the thread that reads the launcher.


@contextmanager
def importing() -> Iterator[None]:
    """Imports make little garbage, but so many objects that looking for it slows them down."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def follow_launcher() -> None:
    if SUPERVISED in os.environ:
        threading.Thread(target=_answer_launcher, daemon=True).start()


def report(event: str, **details: object) -> bool:
    """Tells the launcher, and returns whether there is one."""
    if SUPERVISED not in os.environ:
        return False
    os.write(sys.stdout.fileno(), (json.dumps({"event": event, **details}) + "\n").encode())
    return True


def on_dismissal(callback: Callable[[str], None]) -> None:
    """Calls back on this event loop, with the cause, if the launcher is stopping the mesh."""
    loop = asyncio.get_running_loop()
    _on_dismissal.append(lambda cause: loop.call_soon_threadsafe(callback, cause))


def on_sigterm() -> asyncio.Event:
    """Is set by the first SIGTERM, which starts a drain. A second one ends the process at once."""
    received, loop = asyncio.Event(), asyncio.get_running_loop()

    def first() -> None:
        loop.remove_signal_handler(signal.SIGTERM)
        received.set()

    loop.add_signal_handler(signal.SIGTERM, first)
    return received


async def until_first(*work: Coroutine[Any, Any, T]) -> T:
    """Runs all until one returns or raises, and cancels the others."""
    tasks = [asyncio.create_task(one) for one in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _answer_launcher() -> None:
    try:
        # Unbuffered: a thread that waits inside sys.stdin's lock would abort Python's exit.
        for line in io.FileIO(sys.stdin.fileno(), closefd=False):
            report("alive")
            if line.strip():
                for callback in _on_dismissal:
                    callback(json.loads(line))
    finally:
        os._exit(1)
