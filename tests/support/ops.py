"""Calls each operation, or a whole model, on NumPy inputs, so that back ends can be compared."""

import numpy as np
import paddle

from headway.models.decoder import Decoder
from headway.models.source import ModelSource
from headway.ops import bfloat16
from headway.ops.base import Sequences
from headway.ops.cpu import CpuOps
from headway.ops.draws import Draws
from headway.ops.workspace import host_view
from headway.v1.worker_pb2 import Batch
from headway.worker.exchange import GrpcExchange
from headway.worker.group import Mail
from headway.worker.lockstep import Step

tensor = paddle.to_tensor


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def weights(rng, *shape):
    return bfloat16.narrow(floats(rng, *shape) / np.sqrt(shape[-1]))


def ints(values):
    return np.array(values, np.int32)


def linear(ops, x, weight, start=None, scale=1.0):
    out = paddle.zeros([len(x), len(weight)]) if start is None else tensor(start)
    ops.linear(tensor(x), ops.pack(weight[None]), out, scale, start is not None)
    return out.numpy()


def swiglu(ops, x, gate_up):
    out = paddle.zeros([len(x), len(gate_up) // 2])
    ops.swiglu(tensor(x), ops.pack(gate_up[None], gated=True), out)
    return out.numpy()


def norm_qk(ops, qkv, weight, query_width, group):
    qkv = tensor(qkv)
    ops.norm_qk(qkv, tensor(weight), query_width, len(weight) - query_width, group, 0.01)
    return qkv.numpy()


def route(ops, scores, top_k, normalise=True, bias=None):
    ids, shares = paddle.zeros([len(scores), top_k], "int32"), paddle.zeros([len(scores), top_k])
    bias = None if bias is None else tensor(bias)
    ops.route(tensor(scores), ids, shares, normalise=normalise, bias=bias)
    return ids.numpy(), shares.numpy()


def experts(ops, x, ids, gate_up, down, first=0):
    out = paddle.full([*ids.shape, x.shape[1]], 7.0)
    ops.experts(tensor(x), tensor(ids), ops.pack(gate_up, gated=True), ops.pack(down), first, out)
    return out.numpy()


def attention(ops, sequences, heads, kv_heads, block_size, chunk, dtype="float32"):
    """Feeds each sequence's qkv in chunks, side by side, through shuffled blocks."""
    size = sequences[0].shape[1] // (heads + 2 * kv_heads)
    needs = [-(-len(qkv) // block_size) for qkv in sequences]
    order = np.random.default_rng(1).permutation(sum(needs))
    tables = np.split(order, np.cumsum(needs)[:-1])
    cache = ops.new_cache(sum(needs), block_size, kv_heads, size, dtype)
    host_view(cache).view(np.int16)[:] = -1  # NaN, so that reading an unwritten slot shows.
    longest = max(map(len, sequences))
    angles = np.outer(np.arange(longest), 0.9 ** np.arange(size // 2))
    rotation = tensor(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32))
    outputs = [[] for _ in sequences]
    for start in range(0, longest, chunk):
        live = [i for i, qkv in enumerate(sequences) if start < len(qkv)]
        parts = [sequences[i][start : start + chunk] for i in live]
        row_starts = ints([0, *np.cumsum([len(part) for part in parts])])
        layout = Sequences(
            row_starts,
            ints([start + row for part in parts for row in range(len(part))]),
            ints([0, *np.cumsum([needs[i] for i in live])]),
            ints(np.concatenate([tables[i] for i in live])),
            block_size,
        )
        out = paddle.zeros([int(row_starts[-1]), heads * size])
        ops.attention(tensor(np.vstack(parts)), rotation, ops.layout(layout), cache, 0.3, out)
        for i, rows in zip(live, np.split(out.numpy(), row_starts[1:-1]), strict=True):
            outputs[i].append(rows)
    return [np.vstack(rows) for rows in outputs]


def draws(noise, temperature=1, top_p=1, min_p=0, top_k=0, given=-1, alternatives=-1, edits=()):
    """The same options for every row. An edit is (token, penalty, shift)."""
    rows = len(noise)
    ids, penalties, shifts = zip(*edits, strict=True) if edits else ((), (), ())
    return Draws(
        *(np.full(rows, value, np.float32) for value in (temperature, top_p, min_p)),
        np.array(noise, np.float64),
        *(np.full(rows, value, np.int32) for value in (top_k, given, alternatives)),
        ints(np.arange(rows + 1) * len(edits)),
        ints(ids * rows),
        np.array(penalties * rows, np.float32),
        np.array(shifts * rows, np.float32),
        np.full(rows, -1, np.int32),
        np.empty((0, 0), np.int32),
    )


def masked(draws, allowed, mask_rows):
    """`allowed` is boolean, [masks, vocabulary]. The spare bits of the last word are set."""
    padded = np.pad(allowed, [(0, 0), (0, -allowed.shape[1] % 32)], constant_values=True)
    masks = np.packbits(padded, axis=1, bitorder="little").view(np.int32)
    return draws._replace(mask_rows=ints(mask_rows), masks=masks)


def logits(folder, ops=None, tokens=range(100, 120), wanted=(3, 19)):
    """One pass, on one rank."""
    ops, source, count = ops or CpuOps(1), ModelSource(folder), len(tokens)
    spec = source.config.spec
    size = -(-max(count, 64) // 2)  # Of each of two blocks.
    model = Decoder(source, ops, range(spec.experts), 2 * size)
    exchange = GrpcExchange(spec, 0, 1)
    exchange.begin(Step(Batch(), [count]), Mail(1, {}))
    caches = [
        ops.new_cache(2, size, spec.kv_heads, spec.head_size, "float32") for _ in range(spec.layers)
    ]
    sequences = Sequences(ints([0, count]), ints(range(count)), ints([0, 2]), ints([1, 0]), size)
    return model.logits(model(ints(tokens), sequences, caches, exchange, list(wanted))).numpy()
