"""The oracle again in NumPy, for GPU machines with no Paddle. A test holds the two together."""

import numpy as np

from headway.ops import bfloat16
from headway.ops.cuda_cases import Driver
from headway.ops.draws import Drawn


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def normed(x, epsilon):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon)


def swiglu(x, gate_up):
    gate, up = np.split(x @ gate_up.T, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def rotate(x, angles):
    (a, b), (cos, sin) = np.split(x, 2, axis=-1), np.split(angles, 2)
    return np.hstack([a * cos - b * sin, b * cos + a * sin])


def choose(logits, draws, row):
    edits, logits = slice(*draws.edit_starts[row : row + 2]), logits.copy()
    old, penalties = logits[draws.edit_ids[edits]], draws.edit_penalties[edits]
    new = np.where(old > 0, old / penalties, old * penalties) + draws.edit_shifts[edits]
    logits[draws.edit_ids[edits]] = new
    if draws.mask_rows[row] >= 0:
        bits = np.unpackbits(draws.masks[draws.mask_rows[row]].view(np.uint8), bitorder="little")
        logits[bits[: len(logits)] == 0] = -np.inf
    order = np.argsort(-logits, stable=True)
    if logits[order[0]] == -np.inf:
        return -1
    if draws.temperature[row] == 0:
        return order[0]
    ranked = softmax(logits[order] / draws.temperature[row])[: draws.top_k[row] or None]
    keep = ranked.cumsum() - ranked < draws.top_p[row] * ranked.sum()
    ranked = ranked[keep & (ranked >= draws.min_p[row] * ranked[0])]
    running = np.bincount(order[: len(ranked)], ranked).cumsum()
    return (running <= draws.noise[row] * running[-1]).sum()


class NumpyOps:
    def pack(self, stack, *, gated=False, precise=False):
        return bfloat16.widen(stack).astype(np.float64)

    def new_cache(self, blocks, block_size, kv_heads, head_size, dtype):
        return np.empty((blocks, block_size, 2, kv_heads, head_size))

    def layout(self, sequences):
        return sequences

    def embed(self, table, vocab_size, ids, scale, out):
        out[:] = table[0][ids] * scale

    def rms_norm(self, x, weight, epsilon, out):
        out[:] = normed(x, epsilon) * weight

    def norm_qk(self, qkv, weight, query_width, key_width, group, epsilon):
        for start, width in (0, query_width), (query_width, key_width):
            for first in range(start, start + width, group or width):
                run = slice(first, first + (group or width))
                qkv[:, run] = normed(qkv[:, run], epsilon) * weight[run]

    def linear(self, x, weight, out, scale=1.0, accumulate=False):
        out[:] = x @ weight[0].T * scale + (out if accumulate else 0)

    def swiglu(self, x, gate_up, out):
        out[:] = swiglu(x, gate_up[0])

    def attention(self, qkv, rotation, layout, cache, scale, out):
        _, block_size, _, kv_heads, size = cache.shape
        for row, position in enumerate(layout.positions):
            sequence = np.searchsorted(layout.row_starts, row, side="right") - 1
            blocks = layout.block_ids[layout.block_starts[sequence] :][: position // block_size + 1]
            queries, keys, values = np.split(qkv[row].reshape(-1, size), [-2 * kv_heads, -kv_heads])
            fresh = np.stack([rotate(keys, rotation[position]), values])
            cache[blocks[-1], position % block_size] = bfloat16.widen(bfloat16.narrow(fresh))
            seen = cache[blocks].reshape(-1, 2, kv_heads, size)[: position + 1]
            queries = rotate(queries, rotation[position]).reshape(kv_heads, -1, size)
            weights = softmax(np.einsum("hgd,khd->hgk", queries, seen[:, 0]) * scale)
            out[row] = np.einsum("hgk,khd->hgd", weights, seen[:, 1]).ravel()

    def route(self, scores, ids, shares, *, normalise=True, bias=None):
        p = softmax(scores.astype(np.float64))
        ids[:] = np.argsort(-(scores if bias is None else p + bias), stable=True)[:, : ids.shape[1]]
        chosen = np.take_along_axis(p, ids, 1)
        shares[:] = chosen / chosen.sum(1, keepdims=True) if normalise else chosen

    def experts(self, x, ids, gate_up, down, first, out):
        for index in range(len(down)):
            rows, choices = np.nonzero(ids == first + index)
            out[rows, choices] = swiglu(x[rows], gate_up[index]) @ down[index].T

    def combine(self, outputs, shares, scale, hidden):
        hidden += np.einsum("rkw,rk->rw", outputs, shares) * scale

    def sample(self, logits, draws):
        drawn = Drawn.blank(draws)
        for row, own in enumerate(logits.astype(np.float64)):
            token, count = draws.given[row], draws.alternatives[row]
            if not np.isfinite(own).all():
                token = -1
            elif token < 0:
                token = choose(own, draws, row)
            drawn.ids[row] = token
            if token >= 0 and count >= 0:
                logprobs, top = np.log(softmax(own)), np.argsort(-own, stable=True)[:count]
                drawn.logprobs[row] = logprobs[token]
                drawn.top_ids[row, :count], drawn.top_logprobs[row, :count] = top, logprobs[top]
        return drawn


NUMPY = Driver(NumpyOps(), np.array, np.array)
