"""What the kernels ask of CUDA, as the emulator saw it."""

import numpy as np

from headway.ops.checks.cases import CASES
from headway.ops.checks.inputs import floats, ints, weights
from headway.ops.interface import Sequences
from tests.cuda import builds
from tests.cuda.memory import NumpyMemory, cuda_driver


class Watched(NumpyMemory):
    handle, scratch_buffers = 77, 0

    def empty(self, shape, dtype):
        self.scratch_buffers += dtype == "uint8"
        return super().empty(shape, dtype)

    def stream(self):
        return self.handle


def streams(calls):
    return {call.split()[1].removeprefix("stream=") for call in calls}


def test_every_operation_runs_on_the_callers_stream():
    driver = cuda_driver(Watched())
    cases = {case.operation: case for case in reversed(CASES)}.values()
    assert streams(builds.trace(lambda: [case.run(driver) for case in cases])) == {"77"}


def test_kv_copies_keep_off_that_stream_and_are_waited_for():
    ops = cuda_driver(Watched()).ops
    cache = ops.new_cache(9, 4, 1, 8, "bfloat16")
    calls = builds.trace(lambda: ops.copies.read_blocks(cache, ints([1, 2, 3, 7]), 128))
    assert calls == ["download stream=2", "download stream=2", "wait stream=2"]  # The thread's own.


def test_decode_steps_of_one_bucket_repeat_their_launches_and_buffers(rng):
    memory = Watched()
    driver = cuda_driver(memory)
    ops, blank = driver.ops, driver.blank
    table, gain = driver.pack(weights(rng, 1, 48, 16)), driver.put(floats(rng, 16))
    stacks = driver.pack(weights(rng, 4, 20, 16), gated=True), driver.pack(weights(rng, 4, 16, 10))
    cache, rotation = ops.new_cache(1, 16, 1, 16, "bfloat16"), driver.put(floats(rng, 999, 16))
    places = driver.put(ints([range(4)]))
    by_expert, by_rank = blank(4, dtype=np.int64), blank(1, dtype=np.int64)

    def step(rows, position):
        starts, blocks = np.arange(rows + 1), position // 16 + 1
        tables = ints([0] * rows * blocks)
        batch = Sequences(ints(starts), ints([position] * rows), ints(starts * blocks), tables, 16)
        x, qkv, scores = blank(rows, 16), blank(rows, 48), driver.put(floats(rng, rows, 4))
        ids, shares, outputs = blank(rows, 2, dtype=np.int32), blank(rows, 2), blank(rows, 2, 16)
        layout = ops.layout(batch)
        ops.embed(table, 48, ints(range(rows)), 1.0, x)

        def layer():
            ops.rms_norm(x, gain, 0.01, x)
            ops.linear(x, table, qkv)
            ops.attention(qkv, rotation, layout, cache, 1.0, x)
            ops.route(scores, ids, shares)
            ops.locate(ids, places, 0, True, by_expert, by_rank)
            ops.experts(x, ids, *stacks, 0, outputs)
            ops.combine(outputs, shares, 1.0, x)

        return builds.trace(layer), memory.scratch_buffers

    calls, buffers = step(5, 3)
    assert {call.split()[0] for call in calls} == {"launch"}  # No copy and no wait.
    assert step(8, 600) == step(6, 70) == (calls, buffers)
    assert step(9, 3)[0] != calls
