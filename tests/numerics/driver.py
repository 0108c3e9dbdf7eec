"""Takes some requests through one rank's compute, and keeps all that they give."""

import hashlib
from queue import SimpleQueue
from unittest import mock

from headway.engine.hardware import runtime
from headway.engine.settings import Compute
from headway.engine.startup import Startup
from headway.v1.batch_pb2 import Batch
from headway.v1.worker_pb2 import CompileGrammar

BLOCK_SIZE = 16


class Rank:
    """Request i has the i-th run of `blocks_each` blocks, and two state slots."""

    def __init__(self, folder, case, make_ops):
        self.requests = case.requests
        longest = max(len(request.prompt) for request in self.requests) + case.draws
        self.blocks_each = longest // BLOCK_SIZE + 1
        blocks = len(self.requests) * self.blocks_each
        compute = Compute(
            device="cpu",
            quantize=case.precision.quantize,
            activations=case.precision.activations or "float32",
            kv_dtype=case.kv_dtype,
            load_format=case.load_format,
            block_size=BLOCK_SIZE,
            kv_blocks=blocks,
            window_blocks=max(blocks, 16),  # At least the widest window.
            state_slots=3 * len(self.requests),
        )
        # The start-up check of the kernels would take longer than the case.
        with mock.patch.object(runtime, "start", lambda *arguments: make_ops(compute.precision)):
            self._engine = Startup(str(folder), compute).load()
        self.kv = self._engine.kv
        self._guided = [index for index, request in enumerate(self.requests) if request.grammar]
        compiled = SimpleQueue()
        for index in self._guided:
            order = CompileGrammar(id=index, grammar=self.requests[index].grammar)
            self._engine.grammars.compile(0, order, compiled.put)
            assert not compiled.get().error
        self.steps = 0

    def blocks(self, index):
        return range(index * self.blocks_each, (index + 1) * self.blocks_each)

    def state_slot(self, index):
        return 2 * index + self.steps % 2 if self.steps else -1

    def step(self, counts):
        """Computes so many more tokens of each request. Returns the scores that came of it."""
        ids = range(len(counts))
        batch = Batch(step=self.steps + 1, sequence_ids=ids, token_counts=counts)
        for index, request in enumerate(() if self.steps else self.requests):
            batch.admitted.add(
                id=index,
                token_ids=request.prompt,
                prompt_length=len(request.prompt),
                sampling={"top_p": 1, "repetition_penalty": 1, "logprobs": 3} | request.sampling,
                block_ids=self.blocks(index),
                window_block_ids=self.blocks(index),
            )
        batch.states.sources.extend(map(self.state_slot, ids))
        self.steps += 1
        batch.states.targets.extend(map(self.state_slot, ids))
        batch.states.target_rows.extend(sum(counts[: index + 1]) - 1 for index in ids)
        for index in self._guided:
            self._engine.grammars.get(0, index).mask()  # Waits for it, so that none is deferred.
        result = self._engine.run_alone(batch)
        assert {outcome.WhichOneof("kind") for outcome in result.outcomes} <= {"token_id", None}
        prompts = [score for outcome in result.outcomes for score in outcome.prompt_logprobs]
        return prompts + [one.logprobs for one in result.outcomes if one.HasField("logprobs")]

    def stored_bytes(self, index, tokens):
        """The whole blocks and the state of a request, as a transfer or the disk gets them."""
        whole = self.blocks(index)[: tokens // BLOCK_SIZE]
        for pool in (self.kv.full, self.kv.windowed):
            yield from (pool.read(layer, whole) for layer in range(pool.layers))
        yield self.kv.recurrent.read(0, self.kv.recurrent.blocks_of(self.state_slot(index)))


def run(folder, case, make_ops):
    """Digests of the tokens with their scores, and of the first request's blocks."""
    rank = Rank(folder, case, make_ops)
    lengths = [len(request.prompt) for request in case.requests]
    scores = rank.step([length // 2 for length in lengths])
    scores += rank.step([length - length // 2 for length in lengths])
    for _ in range(case.draws - 1):
        scores += rank.step([1] * len(lengths))
    assert len(scores) >= case.draws * len(lengths)
    numbers = [(s.token_id, s.logprob, *s.top_token_ids, *s.top_logprobs) for s in scores]
    blocks = b"".join(rank.stored_bytes(0, lengths[0] + case.draws - 1))
    assert blocks
    return {"tokens": digest(repr(numbers).encode()), "blocks": digest(blocks)}


def digest(data):
    return hashlib.sha256(data).hexdigest()[:12]
