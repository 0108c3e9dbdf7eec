"""Runs the largest step on a GPU, so that a lack of memory shows before the worker is ready."""

import numpy as np

from headway.common.errors import HeadwayError, first_line
from headway.common.host.resources import format_bytes
from headway.engine.exchange.linked import LinkedExchange
from headway.engine.hardware import devices
from headway.engine.kv_cache import KvCache
from headway.engine.settings import LOGIT_ROWS
from headway.models.decoder import Decoder
from headway.models.exchange import Tokens
from headway.models.spec import ModelSpec
from headway.ops.delta import StateSlots
from headway.ops.interface import Copies, Sequences
from headway.ops.weights import Packed

ADVICE = "lower --kv-blocks or --memory-mib, or free some of the GPU's memory"


class _FullPeers(LinkedExchange):
    """An exchange that sends nothing, and whose peers all send their largest batch. Its memory
    returns to the allocator, from which the real exchange then takes it."""

    def __init__(self, spec: ModelSpec, copies: Copies, rows: int) -> None:
        super().__init__(spec, 0)
        self.turns = range(2 if rows else 1)
        if rows:
            self._theirs = self._room_for(rows)
            copies.write(self._theirs.ids, np.full((rows, spec.top_k), -1, np.int32))

    def gather(self, reader: Packed, turn: int, own: Tokens | None) -> Tokens | None:
        return self._theirs if turn else own


def warm_up(model: Decoder, kv: KvCache, tokens: int, ranks: int) -> None:
    """Each token is a sequence of its own in block 0. No expert has a place yet, so none runs, but
    the pass's buffers grow to full size. The results mean nothing."""
    spec, copies = model.spec, model.ops.copies
    starts, zeros = np.arange(tokens + 1, dtype=np.int32), np.zeros(tokens, np.int32)
    batches = [
        Sequences(starts, zeros, starts, zeros, kv.block_size, window)
        for window in {0, spec.window}
    ]
    states = StateSlots(starts, zeros - 1, zeros - 1) if spec.recurrent_layers else None
    try:
        peers = _FullPeers(spec, copies, (ranks - 1) * tokens if spec.sparse_layers else 0)
        parked = model.ops.allocate([tokens, spec.hidden_size], "float32")  # As between slices.
        hidden, layers = model.new_hidden(tokens), range(spec.layers)
        model.embed(zeros, hidden)
        model.forward(layers, hidden, batches, kv.caches, peers, [*range(tokens)], states=states)
        model.logits(hidden[: min(tokens, LOGIT_ROWS)])
        copies.wait()
        del parked
    except MemoryError as error:
        raise HeadwayError(
            f"a step of {tokens} tokens does not fit on the GPU ({first_line(error)}): {ADVICE}"
        ) from None
    model.expert_map.clear_counts()


def check_room_for_nccl(gpu: int, needed: int) -> None:
    """NCCL takes its memory from the driver, and not from what Paddle keeps."""
    if (free := devices.load_extension().describe(gpu).free_bytes) < needed:
        raise HeadwayError(
            f"NCCL needs about {format_bytes(needed)} of GPU {gpu}, but only "
            f"{format_bytes(free)} are left: {ADVICE}"
        )
