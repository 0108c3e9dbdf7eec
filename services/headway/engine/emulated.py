"""The steps of `--device emulated`, which runs no model."""

import time
from collections.abc import Sequence

from headway.common.steps.cost import StepCost
from headway.engine.exchange.channels import PeerChannels
from headway.engine.step import Step
from headway.engine.token_counter import TokenCounter
from headway.v1.batch_pb2 import ForwardComplete
from headway.worker.metrics import StepRecord, WorkerMetrics


class EmulatedRunner:
    """Waits in place of each forward pass, like a GPU that leaves the host free."""

    def __init__(self, cost: StepCost, token: int, metrics: WorkerMetrics) -> None:
        self._cost = cost
        self._sequences = TokenCounter(token)
        self._metrics = metrics
        self._ended = 0.0
        self.kv = EmptyCache()

    def run(self, step: Step, channels: PeerChannels, grammars: object) -> ForwardComplete:
        if not step.tokens:
            return self._sequences.run(step)
        started = time.perf_counter()
        channels.sleep(self._cost.seconds([*step.token_counts.values()]))
        result = self._sequences.run(step)
        result.gap_seconds = started - self._ended if step.number > 1 else 0.0
        self._ended = time.perf_counter()
        result.seconds = self._ended - started
        self._metrics.step(StepRecord.of(step.batch, result))
        return result


class EmptyBlocks:
    """A KV pool of one layer whose blocks are one byte each, so that hand-offs take place."""

    layers = 1
    block_bytes = 1
    layer_bytes = (1,)

    def read(self, layer: int, blocks: Sequence[int]) -> bytes:
        return bytes(len(blocks))

    def write(self, layer: int, blocks: Sequence[int], data: bytes) -> None:
        """There is nothing to keep."""

    def blocks_of(self, slot: int) -> Sequence[int]:
        return [slot]


class EmptyCache:
    full = EmptyBlocks()
    windowed = EmptyBlocks()
    recurrent = EmptyBlocks()
