"""A service's life as a process: its signals, and its tie to `headway serve`."""

import asyncio
import gc
import json
import os
import signal
import sys
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

# Set by the launcher. Its children report events on standard output, answer each byte on their
# standard input, and end when it closes, which happens however the launcher dies.
SUPERVISED = "HEADWAY_SUPERVISED"

# The log level of who listens where and waits for whom. The launcher shows progress in its place.
DETAIL = 15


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
        while os.read(sys.stdin.fileno(), 1):
            report("alive")
    finally:
        os._exit(1)
