"""A worker's `Sockets` on loopback."""

import socket
from contextlib import contextmanager

from headway.worker.sockets import Sockets, hang_up
from headway.worker.threads import Threads

LIVENESS_SECONDS = 600  # Longer than any test waits, so that it ends no wait of theirs.


class StoppableThreads(Threads):
    is_stopped = False

    def repeat(self, task):
        def run():
            while not self.is_stopped:
                task()

        self.start(run)


def bound_socket():
    """Until it listens, its port refuses connections."""
    bound = socket.socket()
    bound.bind(("127.0.0.1", 0))
    return bound


@contextmanager
def listening():
    threads = StoppableThreads()
    with bound_socket() as listener:
        try:
            yield Sockets(listener, LIVENESS_SECONDS, threads)
        finally:
            threads.is_stopped = True
            hang_up(listener)
    assert threads.ending.empty(), "a thread has failed, which would end a worker"
