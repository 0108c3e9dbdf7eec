"""How the ranks of a group time their links, and agree on what sharing work costs."""

import time
from collections import deque

import numpy as np

from headway.common.steps.deals import Terms
from headway.engine.exchange.channels import PeerChannels
from headway.engine.step import Step
from headway.models.spec import ModelSpec
from headway.v1.exchange_pb2 import StepHeader

PROBE_BYTES = 256 << 10  # From each rank, to all its peers together,
LEAST_PEER_BYTES = 16 << 10  # but enough to each that its bytes count for more than its message.
TRIES = 2  # Within a probe. The better one counts,
PROBES_KEPT = 3  # and then the best of the latest probes, since a rank may lose its core for long.
WORK_PER_PROBE = 200  # The next is due after so many times the time that one takes.
LEAST_SECONDS = 0.001  # That a probe takes, and a step.


class Negotiation:
    """It goes only by what every rank knows, so all probe their links in the same steps."""

    def __init__(self, rank: int, spec: ModelSpec, own: Terms) -> None:
        """`own` lacks only what the links cost."""
        self._rank = rank
        self._layers = spec.layers
        self._step_bytes = spec.weight_bytes(spec.top_k, 1)  # About the least that a step reads.
        self._own = self._terms = own
        self._probes = deque[Terms](maxlen=PROBES_KEPT)
        self._epoch = 0
        self._due_in = 0.0

    def terms(self, step: Step, channels: PeerChannels, *, pooled: bool) -> Terms:
        is_doubted = any(header.demand.surprised_ranks for header in step.headers.values())
        if channels.epoch != self._epoch or is_doubted:
            self._probes.clear()
        offered = max(map(self._offered, step.running.values()))
        self._due_in -= max(LEAST_SECONDS, offered, self._terms.weight_seconds * self._step_bytes)
        if len(self._probes) < PROBES_KEPT or self._due_in <= 0:
            peers = [peer for peer in step.headers if peer != self._rank]
            self._probes.append(self._probe(channels, peers, self._own._replace(pooled=pooled)))
            message = min(one.message_seconds for one in self._probes)
            byte = min(one.byte_seconds for one in self._probes)
            self._terms = self._probes[-1]._replace(message_seconds=message, byte_seconds=byte)
            took = LEAST_SECONDS + TRIES * (4 * message + _probe_bytes(peers) * byte)
            self._epoch, self._due_in = channels.epoch, WORK_PER_PROBE * took
        return self._terms

    def _offered(self, header: StepHeader) -> float:
        layers = header.slice.end_layer - header.slice.first_layer
        return header.offer.seconds * (layers / self._layers if header.offer.sliced else 1)

    def _probe(self, channels: PeerChannels, peers: list[int], own: Terms) -> Terms:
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
        bulk = min(seconds_each(1, _probe_bytes(peers)) for _ in range(TRIES))
        byte = max(bulk - message, 0) / _probe_bytes(peers)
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


def _probe_bytes(peers: list[int]) -> int:
    return max(PROBE_BYTES, LEAST_PEER_BYTES * len(peers))
