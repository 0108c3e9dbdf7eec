"""Measures a step's exchange: how long it took, and which experts were chosen."""

import time
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from headway.models.exchange import Exchange, OwnExperts
from headway.ops.workspace import host_view
from headway.worker.metrics import WorkerMetrics


class Meter:
    """An exchange around another. Its times are the host's: on a GPU, kernels run later."""

    def __init__(self, exchange: Exchange, *, on_cpu: bool) -> None:
        self._exchange, self._on_cpu = exchange, on_cpu
        self._seconds, self._choices = 0.0, list[Any]()

    def dispatch(self, layer: int, x: Tensor, ids: Tensor) -> Any:
        self._choices.append(host_view(ids).copy() if self._on_cpu else ids.clone())
        self._seconds -= time.perf_counter()
        handle = self._exchange.dispatch(layer, x, ids)
        self._seconds += time.perf_counter()
        return handle

    def serve(self, layer: int, experts: OwnExperts) -> None:
        def untimed(x: Tensor, ids: Tensor, out: Tensor) -> None:
            self._seconds += time.perf_counter()
            experts(x, ids, out)
            self._seconds -= time.perf_counter()

        self._seconds -= time.perf_counter()
        self._exchange.serve(layer, untimed)
        self._seconds += time.perf_counter()

    def collect(self, handle: Any, out: Tensor) -> None:
        self._seconds -= time.perf_counter()
        self._exchange.collect(handle, out)
        self._seconds += time.perf_counter()

    def record(self, metrics: WorkerMetrics) -> None:
        metrics.exchange_wait.observe(self._seconds)
        if self._choices:
            join = np.concatenate if self._on_cpu else lambda parts: paddle.concat(parts).numpy()
            choices, experts = join(self._choices).ravel(), len(metrics.expert_tokens)
            metrics.expert_tokens += np.bincount(choices[choices >= 0], minlength=experts)[:experts]
