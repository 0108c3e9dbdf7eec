"""A worker's Prometheus series."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from headway.common.probes import new_registry, seconds_buckets
from headway.worker.settings import WorkerPlace


class WorkerMetrics(Collector):
    def __init__(self, place: WorkerPlace) -> None:
        self.registry, self._labels = new_registry(), [place.group, str(place.rank)]
        self.step = self._histogram("step", "A forward pass, waits on peers included.")
        self.gap = self._histogram("step_gap", "Between two passes, while there was work.")
        self.exchange_wait = self._histogram(
            "exchange_wait", "The part of a pass spent sending to and waiting for peers."
        )
        self.kv_transfer = self._histogram("kv_transfer", "Pulling one request's blocks.")
        self.expert_tokens: NDArray[np.int64] = np.zeros(0, np.int64)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(
            "headway_worker_expert_tokens",
            "Times that this rank's tokens chose an expert, over all layers.",
            labels=["group", "rank", "expert"],
        )
        for expert, tokens in enumerate(self.expert_tokens.tolist()):
            family.add_metric([*self._labels, str(expert)], tokens)
        yield family

    def _histogram(self, name: str, help: str) -> Histogram:
        family = Histogram(
            f"headway_worker_{name}_seconds",
            help,
            ["group", "rank"],
            buckets=seconds_buckets(-4, 2, 16),
            registry=self.registry,
        )
        return family.labels(*self._labels)
