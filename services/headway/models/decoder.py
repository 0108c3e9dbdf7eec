"""The decoder that every family shares, as one rank holds it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from headway.models.activations import Activations
from headway.models.attention import Attention, LatentAttention
from headway.models.delta import GatedDelta
from headway.models.exchange import Exchange
from headway.models.experts import ExpertMap, ExpertSlots
from headway.models.loading.source import ModelSource
from headway.models.mixture import Mixture, Mlp
from headway.models.spec import RecurrentState
from headway.ops.delta import StateSlots
from headway.ops.draws import Ints
from headway.ops.interface import Ops, Sequences
from headway.ops.weights import Packed
from headway.ops.workspace import Workspace


class Share(NamedTuple):
    """A rank's part of the experts of each layer."""

    rank: int
    ranks: int
    experts: range  # Those that it loads at start-up, into its first slots.
    slots: int  # How many it has room for.


class Tables:
    """The weights before the first layer and after the last."""

    def __init__(self, source: ModelSource, ops: Ops) -> None:
        tables = source.read_tables()
        self.embedding = ops.pack(tables.pop(0)[None]).sensitive()
        self.head = ops.pack(tables.pop()[None]).sensitive() if tables else self.embedding
        self.norm = paddle.to_tensor(source.layers.final_norm())


Mixer = Attention | LatentAttention | GatedDelta  # What lets a token see earlier ones.


def _load_mixer(source: ModelSource, ops: Ops, layer: int) -> Mixer:
    spec, read = source.config.spec, source.layers
    if isinstance(cache := spec.cache(layer), RecurrentState):
        return GatedDelta(spec, cache.shape, ops, read.gated_delta(layer))
    if spec.latent:
        return LatentAttention(spec, ops, read.latent_attention(layer, spec.latent))
    return Attention(spec, ops, read.attention(layer))


@dataclass(eq=False)
class Layer:
    """One layer of the model."""

    attention_norm: Tensor
    attention: Mixer
    mlp_norm: Tensor
    mlp: Mixture | Mlp


class Decoder(nn.Layer):
    """Its parts are plain objects, and not Paddle layers, whose hooks and attribute look-ups would
    be a large share of the Python time of a decode step. Their weights are registered all the same:
    `state_dict` names each as the path of attributes to it, such as `layers.0.attention.qkv`, and
    `formats` tells how it is stored."""

    def __init__(
        self,
        source: ModelSource,
        ops: Ops,
        share: Share,
        positions: int,
        on_layer: Callable[[int], object] = lambda loaded: None,
    ) -> None:
        """For sequences of up to `positions` tokens. `expert_map.place` must precede a pass."""
        super().__init__()
        spec, read = source.config.spec, source.layers
        self.spec = spec
        self.ops = ops
        self.space = Workspace()
        self._tables = Tables(source, ops)
        self.rotation = paddle.to_tensor(spec.rope.table(spec.rotary_size, positions))
        self.expert_map = ExpertMap(spec, ops, share.rank, share.ranks)
        self.expert_slots: dict[int, ExpertSlots] = {}  # By layer.
        self._windows = [cache.window for cache in spec.caches]
        self._layers: list[Layer] = []
        for layer in range(spec.layers):
            attention = _load_mixer(source, ops, layer)
            mlp: Mixture | Mlp
            if layer in spec.sparse_layers:
                slots = ExpertSlots(spec, ops, share.slots, layer in spec.sensitive_layers)
                for slot, expert in enumerate(share.experts):
                    slots.fill(ops, slot, read.expert(layer, expert))
                self.expert_slots[layer] = slots
                mlp = Mixture(spec, ops, read.mixture(layer), slots, self.expert_map)
            else:
                mlp = Mlp(spec, ops, read.dense(layer))
            attention_norm = paddle.to_tensor(read.attention_norm(layer))
            mlp_norm = paddle.to_tensor(read.mlp_norm(layer))
            self._layers.append(Layer(attention_norm, attention, mlp_norm, mlp))
            on_layer(layer + 1)
        self.formats: dict[str, str] = {}
        self.add_sublayer("layers", self._register("layers", self._layers))
        self.add_sublayer("tables", self._register("tables", self._tables))

    def _register(self, path: str, part: object) -> nn.Layer:
        """A Paddle layer that shares the tensors of a part, or of a list of parts."""
        layer = nn.Layer()
        members = enumerate(part) if isinstance(part, list) else vars(part).items()
        for key, member in members:
            name = str(key)
            if isinstance(member, list | Layer | Mixer | Mixture | Mlp | ExpertSlots):
                layer.add_sublayer(name, self._register(f"{path}.{name}", member))
            for suffix, tensor, stored_as in _tensors(member):
                layer.register_buffer(name + suffix, tensor)
                self.formats[f"{path}.{name}{suffix}"] = stored_as
        return layer

    def forward(
        self,
        token_ids: Ints,
        sequences: Iterable[Sequences],
        caches: list[Tensor],
        exchange: Exchange,
        wanted: list[int],
        on_layer: Callable[[], None] = lambda: None,
        states: StateSlots | None = None,
    ) -> Tensor:
        """The last hidden states of the `wanted` rows, which rise. Valid until the next pass.

        `sequences` has the batch once for each window that a layer's cache has. A model with
        recurrent layers also needs `states`.
        """
        spec, ops, space = self.spec, self.ops, self.space
        act = Activations(spec, space.get("hidden", len(token_ids), spec.hidden_size), space)
        layouts = {one.window: ops.layout(one) for one in sequences}
        state_layout = None if states is None else ops.state_layout(states)
        rotation = self.rotation
        kept = space.get("kept", len(wanted) or 1, dtype="int32")
        if len(wanted) < len(token_ids):  # Now, since a later copy would wait for a GPU's layers.
            ops.copies.write(kept, np.array(wanted or [0], np.int32))
        table = self._tables.embedding
        ops.embed(table, spec.vocab_size, token_ids, spec.embedding_scale, act.hidden)
        for layer, parts in enumerate(self._layers):
            ops.rms_norm(act.hidden, parts.attention_norm, spec.norm_epsilon, act.normed)
            if isinstance(parts.attention, GatedDelta):
                parts.attention.forward(act, state_layout, caches[layer])
            else:
                parts.attention.forward(act, rotation, layouts[self._windows[layer]], caches[layer])
            if layer == spec.layers - 1 and len(wanted) < len(token_ids):
                # No key or value needs the last MLP. Peers expect tokens, so one row stays.
                act = Activations(spec, paddle.index_select(act.hidden, kept), space)
            ops.rms_norm(act.hidden, parts.mlp_norm, spec.norm_epsilon, act.normed)
            if isinstance(parts.mlp, Mixture):
                parts.mlp.forward(act, layer, exchange)
            else:
                parts.mlp.forward(act)
            on_layer()
        return act.hidden

    def forward_empty(
        self, exchange: Exchange, on_layer: Callable[[], None] = lambda: None
    ) -> None:
        """The pass of an empty batch: only the other ranks' tokens."""
        for layer, parts in enumerate(self._layers):
            if isinstance(parts.mlp, Mixture):
                parts.mlp.run_experts(layer, exchange, None)
            on_layer()

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size], valid until the next call."""
        spec = self.spec
        ops = self.ops
        rows = hidden.shape[0]
        normed = self.space.get("final", rows, spec.hidden_size)
        logits = self.space.get("logits", rows, spec.vocab_size)
        ops.rms_norm(hidden, self._tables.norm, spec.norm_epsilon, normed)
        ops.linear(normed, self._tables.head, logits, spec.logit_scale)
        return logits


def _tensors(member: object) -> Iterator[tuple[str, Tensor, str]]:
    """Those of a weight, each with the suffix of its name and with its format."""
    if isinstance(member, Packed):
        yield "", member.tensor, member.format
        if member.bias is not None:
            yield "_bias", member.bias, "float32"
    elif isinstance(member, Tensor):
        yield "", member, "float32"
