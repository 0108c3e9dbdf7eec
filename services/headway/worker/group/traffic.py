"""The queues between a worker and its linked peers."""

import threading

from headway.engine.exchange.channels import PeerChannels, PeerOutbox
from headway.v1.exchange_pb2 import PeerMessage
from headway.worker.group.carrying import Carrier
from headway.worker.group.member import Member

# The kinds of PeerMessage that are for the engine. The others are for the member.
ENGINE_KINDS = frozenset({"segment_offer", "segment_choice", "store_port"})


class Traffic:
    def __init__(self) -> None:
        self.outboxes: dict[int, PeerOutbox] = {}
        self.carriers: dict[int, Carrier] = {}
        self.channels = PeerChannels(0, {})  # Of the member's present epoch.
        self._invitation = PeerMessage()  # The latest store_port, which can come before its epoch.
        self._lock = threading.RLock()

    def follow_epoch(self, member: Member) -> None:
        if (epoch := member.lockstep.epoch) == self.channels.epoch:
            return
        self.channels.close("the group has changed")
        links = {peer: carrier.link for peer, carrier in self.carriers.items()}
        with self._lock:
            self.channels = PeerChannels(epoch, self.outboxes, links)
            self.receive(0, self._invitation)

    def receive(self, peer: int, message: PeerMessage) -> None:
        """Passes one of `ENGINE_KINDS` on, unless it is of another epoch."""
        with self._lock:
            if message.epoch and message.epoch == self.channels.epoch:
                self.channels.deliver(peer, message)
            elif message.store_port:
                self._invitation = message
