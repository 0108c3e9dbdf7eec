"""Times one MoE layer, from its router's scores to the combined output, on any back end.

Each time is the wall clock over calls made back to back, so it includes launching. Calls take
turns among copies of the weights, which together outgrow the caches at every batch size.
"""

import time
from statistics import median
from typing import NamedTuple

import numpy as np

from headway.ops.checks.driver import Driver, difference
from headway.ops.checks.inputs import rounded, weights
from headway.ops.oracle import Oracle


class Model(NamedTuple):
    name: str
    width: int
    inner: int
    experts: int
    top_k: int


class Plan(NamedTuple):
    models: tuple = (
        Model("Granite 3.1 1B-A400M", 1024, 512, 32, 8),
        Model("Qwen3-30B-A3B", 2048, 768, 128, 8),
    )
    tokens: tuple = tuple(2**power for power in range(13))
    copies: int = 6  # Of the weights.
    calls: int = 60  # In one sample.
    samples: int = 5


def seconds(call, wait, plan):
    """Of one call(turn): the median of the samples that follow a warm-up."""
    times = []
    for _ in range(1 + plan.samples):
        wait()
        started = time.perf_counter()
        for turn in range(plan.calls):
            call(turn % plan.copies)
        wait()
        times.append((time.perf_counter() - started) / plan.calls)
    return median(times[1:])


def stack(rng, count, rows, depth):
    """Matrices that differ, cut from one random one: drawing them all would take a minute."""
    pool = weights(rng, rows + count, depth)
    return np.stack([pool[first : first + rows] for first in range(count)])


class Layer:
    def __init__(self, driver, model, gate_up, down, copies):
        self.driver, self.model = driver, model
        pack = driver.pack_slots if driver.as_experts else driver.pack
        self.weights = [(pack(gate_up, gated=True), pack(down)) for _ in range(copies)]

    def prepare(self, x, scores):
        driver, slots = self.driver, (len(x), self.model.top_k)
        self.x, self.scores, self.hidden = map(driver.put, (x, scores, np.zeros_like(x)))
        self.ids, self.shares = driver.blank(*slots, dtype=np.int32), driver.blank(*slots)
        self.outputs = driver.blank(*slots, self.model.width)

    def run(self, turn):
        ops = self.driver.ops
        ops.route(self.scores, self.ids, self.shares)
        ops.experts(self.x, self.ids, *self.weights[turn], 0, self.outputs)
        ops.combine(self.outputs, self.shares, 1.0, self.hidden)

    def seconds(self, plan):
        return seconds(self.run, self.driver.ops.copies.wait, plan)


def random_weights(rng, model):
    gate_up = stack(rng, model.experts, 2 * model.inner, model.width)
    return gate_up, stack(rng, model.experts, model.width, model.inner)


def random_batch(rng, model, tokens):
    """The inputs and the router's scores."""
    scores = rng.normal(size=(tokens, model.experts)).astype(np.float32)
    return rounded(rng, tokens, model.width), scores


def checked_output(layer, x, scores, gate_up, down, oracle=None):
    """Runs the layer once, and compares three of its tokens with the oracle's."""
    layer.prepare(x, scores)
    layer.run(0)
    result = layer.driver.get(layer.hidden)
    oracle = Driver(oracle or Oracle(), as_experts=layer.driver.as_experts)
    for token in {0, len(x) // 2, len(x) - 1}:
        [ids], [shares] = oracle.route(scores[[token]], layer.model.top_k)
        in_order = np.arange(len(ids))[None]
        [outputs] = oracle.experts(x[[token]], in_order, gate_up[ids], down[ids])
        require_close(result[token], shares @ outputs, f"the oracle's, in a batch of {len(x)}")
    return result


def require_close(ours, theirs, whose):
    error = difference(ours, theirs)
    if not error < 0.03:
        raise AssertionError(f"the layer's output is {error} from {whose}")
