"""A worker's `Sockets` on loopback."""

import socket
from contextlib import closing, contextmanager

from headway.worker.sockets import Sockets
from headway.worker.threads import Threads

LIVENESS_SECONDS = 600  # Longer than any test waits, so that it ends no wait of theirs.


def bound_socket():
    """Until it listens, its port refuses connections."""
    bound = socket.socket()
    bound.bind(("127.0.0.1", 0))
    return bound


@contextmanager
def listening():
    threads = Threads()
    with closing(Sockets(bound_socket(), LIVENESS_SECONDS, threads)) as sockets:
        yield sockets
    assert threads.ending.empty(), "a thread has failed, which would end a worker"
