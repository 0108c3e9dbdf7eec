"""The decoder that every family shares, as one rank holds it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from headway.models.exchange import Exchange
from headway.models.source import ModelSource
from headway.models.spec import FINAL_NORM, LayerWeights, ModelSpec
from headway.ops.base import Ops, Sequences
from headway.ops.draws import Ints
from headway.ops.workspace import Workspace


class Activations(NamedTuple):
    """One step's tensors, one row a token. Every layer uses them in turn."""

    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    scores: Tensor
    expert_ids: Tensor
    shares: Tensor
    expert_out: Tensor

    @staticmethod
    def within(space: Workspace, spec: ModelSpec, rows: int) -> "Activations":
        return Activations(
            space.get("hidden", rows, spec.hidden_size),
            space.get("normed", rows, spec.hidden_size),
            space.get("qkv", rows, (spec.heads + 2 * spec.kv_heads) * spec.head_size),
            space.get("attended", rows, spec.heads * spec.head_size),
            space.get("scores", rows, spec.experts),
            space.get("expert_ids", rows, spec.top_k, dtype="int32"),
            space.get("shares", rows, spec.top_k),
            space.get("expert_out", rows, spec.top_k, spec.hidden_size),
        )


class Attention(nn.Layer):
    def __init__(self, spec: ModelSpec, ops: Ops, weights: LayerWeights) -> None:
        super().__init__()
        self.spec, self.ops = spec, ops
        self.norm = paddle.to_tensor(weights.attention_norm)
        self.qkv = ops.pack(weights.qkv[None])
        self.out = ops.pack(weights.attention_out[None])

    def forward(self, act: Activations, rotation: Tensor, layout: Any, cache: Tensor) -> None:
        spec, ops = self.spec, self.ops
        ops.rms_norm(act.hidden, self.norm, spec.norm_epsilon, act.normed)
        ops.linear(act.normed, self.qkv, act.qkv)
        ops.attention(act.qkv, rotation, layout, cache, spec.attention_scale, act.attended)
        ops.linear(act.attended, self.out, act.hidden, spec.residual_scale, accumulate=True)


class Mixture(nn.Layer):
    """The router of one layer, and this rank's share of its experts."""

    def __init__(self, spec: ModelSpec, ops: Ops, weights: LayerWeights, first: int) -> None:
        super().__init__()
        self.spec, self.ops, self.first = spec, ops, first
        self.norm = paddle.to_tensor(weights.expert_norm)
        self.router = ops.pack(weights.router[None])
        self.gate_up = ops.pack(weights.gate_up, gated=True)
        self.down = ops.pack(weights.down)

    def forward(self, act: Activations, layer: int, exchange: Exchange) -> None:
        spec, ops = self.spec, self.ops
        ops.rms_norm(act.hidden, self.norm, spec.norm_epsilon, act.normed)
        ops.linear(act.normed, self.router, act.scores)
        ops.route(act.scores, act.expert_ids, act.shares)
        away = exchange.dispatch(layer, act.normed, act.expert_ids)
        self.own_experts(act.normed, act.expert_ids, act.expert_out)
        exchange.serve(layer, self.own_experts)
        exchange.collect(away, act.expert_out)
        ops.combine(act.expert_out, act.shares, spec.residual_scale, act.hidden)

    def own_experts(self, x: Tensor, ids: Tensor, out: Tensor) -> None:
        self.ops.experts(x, ids, self.gate_up, self.down, self.first, out)


class Decoder(nn.Layer):
    def __init__(
        self,
        source: ModelSource,
        ops: Ops,
        experts: range,
        positions: int,
        on_layer: Callable[[int], object] = lambda loaded: None,
    ) -> None:
        """Loads the given experts of each layer, for sequences of up to `positions` tokens."""
        super().__init__()
        self.spec, self.ops, self.space = source.config.spec, ops, Workspace()
        tables = [ops.pack(table[None]) for table in source.read_tables()]
        self.embedding, self.head = tables[0], tables[-1]
        self.norm = paddle.to_tensor(source.checkpoint.vector(FINAL_NORM))
        self.rotation = _rotation(self.spec, positions)
        self.attentions, self.mixtures = nn.LayerList(), nn.LayerList()
        for layer in range(self.spec.layers):
            weights = source.config.family.read_layer(source.checkpoint, layer, experts)
            self.attentions.append(Attention(self.spec, ops, weights))
            self.mixtures.append(Mixture(self.spec, ops, weights, experts.start))
            del weights  # Before the next layer is read, to keep the peak down.
            on_layer(layer + 1)

    def forward(
        self,
        token_ids: Ints,
        sequences: Sequences,
        caches: list[Tensor],
        exchange: Exchange,
        wanted: list[int],
    ) -> Tensor:
        """The last hidden states of the `wanted` rows, which rise. Valid until the next pass."""
        spec, ops = self.spec, self.ops
        act = Activations.within(self.space, spec, len(token_ids))
        layout, rotation = ops.layout(sequences), self.rotation
        ops.embed(self.embedding, spec.vocab_size, token_ids, spec.embedding_scale, act.hidden)
        for layer, (attention, mixture) in enumerate(
            zip(self.attentions, self.mixtures, strict=True)
        ):
            attention(act, rotation, layout, caches[layer])
            if layer == spec.layers - 1 and len(wanted) < len(token_ids):
                # No key or value needs the last experts. Peers expect tokens, so one row stays.
                kept = paddle.index_select(act.hidden, paddle.to_tensor(wanted or [0]))
                act = Activations.within(self.space, spec, len(kept))._replace(hidden=kept)
            mixture(act, layer, exchange)
        return act.hidden

    def forward_empty(self, exchange: Exchange) -> None:
        """The pass of an empty batch: only the other ranks' tokens."""
        for layer, mixture in enumerate(self.mixtures):
            exchange.serve(layer, mixture.own_experts)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size], valid until the next call."""
        spec, ops, rows = self.spec, self.ops, hidden.shape[0]
        normed = self.space.get("final", rows, spec.hidden_size)
        logits = self.space.get("logits", rows, spec.vocab_size)
        ops.rms_norm(hidden, self.norm, spec.norm_epsilon, normed)
        ops.linear(normed, self.head, logits, spec.logit_scale)
        return logits


def _rotation(spec: ModelSpec, positions: int) -> Tensor:
    """[positions, head_size]. Angles are rounded to float32, as they were in training."""
    half = spec.head_size // 2
    frequencies = np.array([spec.rope_theta ** (-i / half) for i in range(half)], np.float32)
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies)
    table = np.empty((positions, spec.head_size), np.float32)
    np.cos(angles, out=table[:, :half], dtype=np.float64)
    np.sin(angles, out=table[:, half:], dtype=np.float64)
    return paddle.to_tensor(table)
