"""The recipes of all of a model's weights, under the names that its checkpoint uses."""

import math
import re
from collections.abc import Collection, Container

import numpy as np

from headway.models.families.family import Family, TensorNames
from headway.models.loading import mlps, stored
from headway.models.loading.attention import attention, latent_attention
from headway.models.loading.delta import gated_delta
from headway.models.spec import ModelSpec, RecurrentState
from headway.ops.bfloat16 import Bits
from headway.weights.codecs import plain
from headway.weights.recipes import Matrix, Recipes, combine
from headway.weights.tensors import Stored


class Layout:
    def __init__(self, spec: ModelSpec, family: Family, present: Container[str] = ()) -> None:
        """`present` has the names of the checkpoint's tensors, if there is one."""
        self._spec = spec
        self._family = family
        self._names = _find_names(spec, family, present)
        self._tables = [f"{self._names.root}.embed_tokens.weight", "lm_head.weight"]
        if spec.tied_head:  # A tied table may be stored under either name, or under both.
            self._tables = [name for name in self._tables if name in present] or self._tables[:1]

    def ends(self) -> Recipes:
        """Before the first layer and after the last. Without a head, the embedding is one too."""
        spec = self._spec
        tables = [plain.stack(name, (spec.vocab_size, spec.hidden_size)) for name in self._tables]
        recipes: Recipes = {
            "final_norm": stored.norm(spec, f"{self._names.root}.norm.weight", spec.hidden_size),
            "embedding": Matrix(tables[0], "sensitive"),
        }
        if len(tables) == 2:
            head = combine(_unless_equal, *tables) if spec.tied_head else tables[1]
            recipes["head"] = Matrix(head, "sensitive")
        return recipes

    def layer(self, layer: int) -> Recipes:
        """All but its routed experts."""
        spec, prefix = self._spec, self._names.of_layer(layer)
        first_norm, second_norm = (
            stored.norm(spec, f"{prefix}{name}_layernorm.weight", spec.hidden_size)
            for name in ("input", "post_attention")
        )
        if isinstance(cache := spec.cache(layer), RecurrentState):
            mixer = gated_delta(spec, f"{prefix}linear_attn.", cache.shape)
        elif spec.latent:
            mixer = latent_attention(spec, f"{prefix}self_attn.", spec.latent)
        else:
            interleaved = self._family.interleaved_rotary
            mixer = attention(spec, f"{prefix}self_attn.", interleaved=interleaved)
        if layer in spec.sparse_layers:
            mlp = mlps.mixture(spec, self._names, layer)
        else:
            mlp = mlps.mlp(spec, f"{prefix}mlp", spec.dense_size)
        return {"attention_norm": first_norm, **mixer, "mlp_norm": second_norm, **mlp}

    def expert(self, layer: int, expert: int) -> Recipes:
        return mlps.routed_expert(self._spec, self._names, layer, expert)

    def needs(self, most: float = math.inf) -> dict[str, Stored]:
        """Every tensor that is read, or those of the first layers that have more than `most`."""
        needs = _needs(self.ends())
        for layer in range(self._spec.layers):
            if len(needs) <= most:
                needs |= self.layer_needs(layer)
        return needs

    def layer_needs(self, layer: int) -> dict[str, Stored]:
        needs = _needs(self.layer(layer))
        if layer in self._spec.sparse_layers:
            # Experts differ only in their names, and making all their recipes would be slow.
            first = _needs(self.expert(layer, 0))
            for expert in range(1 if self._names.stacked else self._spec.experts):
                own = f".experts.{expert}."
                needs |= {name.replace(".experts.0.", own): one for name, one in first.items()}
        return needs


def _needs(recipes: Recipes) -> dict[str, Stored]:
    return {name: one for recipe in recipes.values() for name, one in recipe.needs.items()}


def _unless_equal(embedding: Bits, head: Bits) -> Bits | None:
    return None if np.array_equal(embedding, head) else head


def _find_names(spec: ModelSpec, family: Family, present: Container[str]) -> TensorNames:
    """The first of the family's that the checkpoint uses, or else the published ones."""
    known = list(family.tensor_names)
    if family.multimodal:
        known += [one._replace(root=family.multimodal.root) for one in known]
    layer = min(spec.sparse_layers, default=0)

    def matches(names: TensorNames) -> int:
        """Of several names, so that a missing tensor does not hide which ones are in use."""
        parts = "input_layernorm.weight", "post_attention_layernorm.weight", *names.of_expert(0)
        return sum(names.of_layer(layer, part) in present for part in parts)

    return max(known, key=matches)


def unused_names(spec: ModelSpec, family: Family, present: Collection[str]) -> set[str]:
    """The tensors that a published checkpoint has and serving does not need."""
    heads: list[str] = []
    while family.prediction_mark:
        prefix = family.tensor_names[0].of_layer(spec.layers + len(heads))
        if prefix + family.prediction_mark not in present:
            break
        heads.append(prefix)
    return {
        name
        for name in present
        if name.startswith(tuple(heads)) or (family.unused and re.fullmatch(family.unused, name))
    }
