"""The real processes of one cell: a prefill rank, a decode rank and three routers."""

import dataclasses
from typing import NamedTuple

import pytest

from headway.common.options import to_arguments
from headway.v1.inference_pb2 import GenerateResponse
from tests.matrix.features import FEATURES
from tests.support.chunks import SLICED
from tests.support.cluster import PATIENCE, bits, wait_until

BLOCK_SIZE, KV_BLOCKS = 4, 64  # Enough for every feature to hold a lease at once.
STATE_SLOTS = 120  # Likewise.
DEFAULTS = {"seed": 1, "logprobs": 2, "max_tokens": 80}
LIVENESS = ("--liveness-seconds", PATIENCE)  # A service that a test freezes is not lost.


class Answer(NamedTuple):
    prompt: object
    options: dict
    response: GenerateResponse


class Mesh:
    """`single` knows only the prefill rank, which then does whole requests. It takes every chunk
    through one layer a step. `unsliced` knows only the decode rank, and `pair` both."""

    def __init__(self, cluster, checkpoint, cell, worker_env=None):
        self.checkpoint, self.cell = checkpoint, cell
        self.answers = {}  # By request.
        self._features = {}
        compute = dataclasses.replace(
            cell.compute,
            threads=1,
            block_size=BLOCK_SIZE,
            kv_blocks=KV_BLOCKS,
            state_slots=STATE_SLOTS,
        )
        self.workers, self.schedulers = {}, {}
        for role, slicing in (("prefill", SLICED), ("decode", ("--slice-ms", 0))):
            place = ("--rank", 0, "--peers", cluster.address(), "--group", role, *LIVENESS)
            place += ("--http-port", cluster.address().rpartition(":")[2])
            self.workers[role] = cluster.start(
                "worker", checkpoint.folder, *place, *to_arguments(compute), env=worker_env
            )
            flags = ("--role", role, "--group", role, "--max-step-tokens", 512, *LIVENESS)
            self.schedulers[role] = cluster.scheduler(self.workers[role], *flags, *slicing)
        self.single = cluster.router(checkpoint.folder, [self.schedulers["prefill"]], *LIVENESS)
        self._pair = cluster.router(checkpoint.folder, self.schedulers.values(), *LIVENESS)
        self._unsliced = cluster.router(checkpoint.folder, [self.schedulers["decode"]], *LIVENESS)
        wait_until(self._is_ready, "the prefill rank")

    def _is_ready(self):
        self.check_workers()
        return self.single.total("rank_ready")

    def pair(self):
        if self.schedulers["decode"].process.poll() is not None:
            self.schedulers["decode"].start()
        self.check_workers()
        self._pair.wait_ready(2).wait_idle()
        return self._pair

    def unsliced(self):
        self.pair()
        return self._unsliced.wait_ready()

    def check_workers(self):
        for worker in self.workers.values():
            assert worker.process.poll() is None, worker.output

    def ask(self, prompt, **options):
        """The answer of a rank that has nothing else to do, and nothing cached."""
        options = DEFAULTS | options
        key = repr((prompt, options))
        if key not in self.answers:
            self.check_workers()
            salt = f"alone {len(self.answers)}"
            response = self.single.client.complete(
                prompt, cache_salt=salt, timeout=PATIENCE, **options
            )
            assert response.usage.cached_tokens == 0
            self.answers[key] = Answer(prompt, options, response)
        return self.answers[key]

    def alone(self, name):
        if name not in self._features:
            self._features[name] = FEATURES[name](self)
        return self._features[name]

    def every_feature(self):
        return {name: self.alone(name) for name in FEATURES}

    def assert_same(self, name, response):
        """As the answer alone: bit for bit, or nearly if the back end is not exact."""
        alone = self.alone(name).response
        if self.cell.exact:
            assert bits(response) == bits(alone), name
        else:
            assert bits(_without_scores(response)) == bits(_without_scores(alone)), name
            assert _scores(response) == pytest.approx(_scores(alone), abs=1e-4), name


def _scores(response):
    scores = [*response.prompt_logprobs, *response.logprobs]
    return [value for one in scores for value in (one.logprob, *one.top_logprobs)]


def _without_scores(response):
    copy = GenerateResponse()
    copy.CopyFrom(response)
    copy.ClearField("prompt_logprobs")
    copy.ClearField("logprobs")
    return copy
