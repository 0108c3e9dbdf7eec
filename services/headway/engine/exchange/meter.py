"""Measures how long a step's exchange takes."""

import time
from collections.abc import Iterable, Mapping

from paddle import Tensor

from headway.models.exchange import Exchange, Tokens


class Meter:
    """An exchange around another. Its times are the host's: on a GPU, kernels run later."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self.turns: Iterable[int] = ()
        self.seconds = 0.0

    def enter(self, token_counts: Mapping[int, int]) -> None:
        started = time.perf_counter()
        self._exchange.enter(token_counts)
        self.turns = self._exchange.turns
        self.seconds += time.perf_counter() - started

    def send(self, layer: int, own: Tokens) -> None:
        started = time.perf_counter()
        self._exchange.send(layer, own)
        self.seconds += time.perf_counter() - started

    def gather(self, layer: int, turn: int, own: Tokens | None) -> Tokens | None:
        started = time.perf_counter()
        tokens = self._exchange.gather(layer, turn, own)
        self.seconds += time.perf_counter() - started
        return tokens

    def give_back(self, layer: int, turn: int, own: Tokens | None) -> None:
        started = time.perf_counter()
        self._exchange.give_back(layer, turn, own)
        self.seconds += time.perf_counter() - started

    def collect(self, layer: int, own: Tokens) -> Tensor:
        started = time.perf_counter()
        outputs = self._exchange.collect(layer, own)
        self.seconds += time.perf_counter() - started
        return outputs
