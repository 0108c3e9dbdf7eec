"""Takes some requests through one rank's compute, and keeps all that they give."""

import hashlib
from queue import SimpleQueue

from headway.engine.engine import Engine
from headway.engine.exchange.grpc_exchange import GrpcExchange
from headway.engine.kv_cache import KvCache
from headway.engine.sampling.grammars import GrammarStates
from headway.engine.settings import Compute
from headway.engine.step import ExpertRoom
from headway.models.loading.source import ModelSource
from headway.v1.batch_pb2 import Batch
from headway.v1.worker_pb2 import Compile
from tests.support.ops import lone_rank

BLOCK_SIZE = 16


class Rank:
    """Request i has the i-th run of `blocks_each` blocks, and two state slots."""

    def __init__(self, folder, case, ops):
        self.requests = case.requests
        self.blocks_each = (
            max(len(r.prompt) for r in self.requests) + case.draws
        ) // BLOCK_SIZE + 1
        source = ModelSource(folder, case.load_format)
        spec, blocks = source.config.spec, len(self.requests) * self.blocks_each
        compute = Compute(block_size=BLOCK_SIZE, kv_dtype=case.kv_dtype)
        model, _ = lone_rank(source, ops, self.blocks_each * BLOCK_SIZE)
        self.kv = KvCache(spec, ops, blocks, blocks, compute, 2 * len(self.requests))
        room = ExpertRoom(len(spec.sparse_layers), spec.experts, range(spec.experts), spec.experts)
        grammars, transport = GrammarStates(folder), GrpcExchange(spec, 0, ops.copies)
        grammars.spell = lambda tokens: b"%r" % tokens  # As when the bits were recorded.
        self._engine = Engine(source, model, self.kv, grammars, transport, room)
        self._guided = [index for index, request in enumerate(self.requests) if request.grammar]
        compiled = SimpleQueue()
        for index in self._guided:
            grammars.compile(
                0, Compile(id=index, grammar=self.requests[index].grammar), compiled.put
            )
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


def run(folder, case, ops):
    """Digests of the tokens with their scores, and of the first request's blocks."""
    rank = Rank(folder, case, ops)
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
