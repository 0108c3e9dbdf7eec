"""How the ranks of a group time their links, and agree on what sharing work costs."""

import time

import numpy as np

from headway.common.steps.deals import Terms
from headway.engine.exchange.channels import PeerChannels
from headway.engine.step import Step
from headway.v1.exchange_pb2 import StepHeader

PROBE_BYTES = 256 << 10  # From each rank, to all its peers together.
TRIES = 2  # The better one counts, since a rank may lose its core in the other.
WORK_PER_PROBE = 100  # Links are timed again after this many times the time that takes.
STEP_SECONDS = 0.001  # The least work that a step counts as.


class Negotiation:
    """It goes only by what every rank knows, so all time their links in the same steps."""

    def __init__(self, rank: int, layers: int, own: Terms) -> None:
        """`own` lacks only what the links cost."""
        self._rank = rank
        self._layers = layers
        self._own = self._terms = self._latest = own
        self._epoch = 0
        self._due_in = 0.0

    def terms(self, step: Step, channels: PeerChannels, *, pooled: bool) -> Terms:
        """A link counts as slow only once it has been so twice running, since ranks can stall."""
        self._due_in -= STEP_SECONDS
        if not self._terms.pooled:
            self._due_in -= max(self._offered(header) for header in step.running.values())
        if channels.epoch != self._epoch or self._due_in <= 0:
            peers = [peer for peer in step.headers if peer != self._rank]
            now = self._agree(channels, peers, self._own._replace(pooled=pooled))
            before = self._latest if channels.epoch == self._epoch else now
            message = min(now.message_seconds, before.message_seconds)
            byte = min(now.byte_seconds, before.byte_seconds)
            self._terms = now._replace(message_seconds=message, byte_seconds=byte)
            took = TRIES * (4 * message + PROBE_BYTES * byte)
            # A first timing has no other to correct it, so the second comes soon.
            self._due_in = WORK_PER_PROBE * (took if before is not now else min(took, STEP_SECONDS))
            self._epoch, self._latest = channels.epoch, now
        return self._terms

    def _offered(self, header: StepHeader) -> float:
        layers = header.slice.end_layer - header.slice.first_layer
        return header.offer.seconds * (layers / self._layers if header.offer.sliced else 1)

    def _agree(self, channels: PeerChannels, peers: list[int], own: Terms) -> Terms:
        def seconds_each(rounds: int, size: int) -> float:
            sent, arrived = np.zeros((2, size // len(peers)), np.uint8)
            started = time.perf_counter()
            for _ in range(rounds):
                for peer in peers:
                    channels.send_array(peer, sent)
                for peer in peers:
                    channels.receive_array(peer, arrived)
            return (time.perf_counter() - started) / rounds

        seconds_each(1, 0)  # Ranks do not begin a step together.
        # Whoever is late for one round finds its messages there, and waits longer in the next.
        message = min(seconds_each(2, 0) for _ in range(TRIES))
        bulk = min(seconds_each(1, PROBE_BYTES) for _ in range(TRIES))
        byte = max(bulk - message, 0) / PROBE_BYTES
        said = np.array(own._replace(message_seconds=message, byte_seconds=byte), np.float64)
        for peer in peers:
            channels.send_array(peer, said)
        table = [said, *(channels.receive_array(peer, np.empty_like(said)) for peer in peers)]
        most, least = Terms(*np.max(table, 0).tolist()), Terms(*np.min(table, 0).tolist())
        return least._replace(
            message_seconds=most.message_seconds,
            byte_seconds=most.byte_seconds,
            pooled=bool(least.pooled),
        )
