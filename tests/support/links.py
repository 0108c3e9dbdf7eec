"""Links between ranks in this process."""

import socket
import threading
import weakref
from functools import partial
from itertools import combinations
from types import SimpleNamespace

from headway.engine.exchange.channels import PeerChannels
from headway.ops import cpu_modules


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ends


def link_on(connection, epoch=1):
    """It takes the connection over. Its thread ends when either end is closed."""
    with connection:
        link = cpu_modules.load().Link(connection.fileno())
    link.set_epoch(epoch)
    threading.Thread(target=link.pump, daemon=True).start()
    return link


class Wires:
    """Between every two of so many ranks, until it is dropped."""

    def __init__(self, ranks, pair=tcp_pair):
        self.links = [{} for _ in range(ranks)]
        for one, other in combinations(range(ranks), 2):
            self.links[one][other], self.links[other][one] = map(link_on, pair())
            weakref.finalize(self, self.links[one][other].close)

    def channels(self, epoch):
        """Those of each rank."""

        def deliver(sender, peer, message):
            made[peer].deliver(sender, message)

        def outboxes(rank):
            peers = self.links[rank]
            return {peer: SimpleNamespace(put=partial(deliver, rank, peer)) for peer in peers}

        made = [PeerChannels(epoch, outboxes(rank), own) for rank, own in enumerate(self.links)]
        return made
