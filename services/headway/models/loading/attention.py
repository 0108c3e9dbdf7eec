"""The weights of a layer's attention.

Rotary turns column i of its part of a head with column i + rotary_size / 2. A score is the same
whatever the order of a head's columns, if keys follow queries. So a checkpoint that pairs them
otherwise has its rows reordered.
"""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from headway.models.loading import stored
from headway.models.spec import Latent, ModelSpec
from headway.ops.draws import Floats
from headway.ops.weights import FP8_BLOCK, Fp8, Stack
from headway.weights.recipes import Matrix, Recipe, Recipes, combine, floats, join_rows, rearrange

T = TypeVar("T")


def attention(spec: ModelSpec, prefix: str, *, interleaved: bool) -> Recipes:
    def bias(part: str) -> Recipe[Floats]:
        return stored.bias(f"{prefix}{part}_proj.bias", spec.attention_matrices[f"{part}_proj"][0])

    def one_for_each_column(query_norm: Floats, key_norm: Floats) -> Floats:
        by_column = np.resize(query_norm, spec.query_width), np.resize(key_norm, spec.key_width)
        return np.concatenate(by_column)

    queries, keys, values, out = (_stack(spec, prefix, f"{part}_proj") for part in "qkvo")
    query_bias = bias("q")
    recipes: Recipes = {}
    if spec.attention_gate:
        queries, gate = _split_gate(queries, spec.heads)
        query_bias, gate_bias = _split_gate(query_bias, spec.heads)
        recipes["attention_gate"] = Matrix(gate, bias=gate_bias if spec.qkv_bias else None)
    if interleaved:
        queries = _split_pairs(queries, spec.heads, spec.head_size)
        keys = _split_pairs(keys, spec.kv_heads, spec.head_size)
    qkv_bias = join_rows(query_bias, bias("k"), bias("v")) if spec.qkv_bias else None
    recipes["qkv"] = Matrix(join_rows(queries, keys, values), "sensitive", qkv_bias)
    recipes["out"] = Matrix(out, bias=bias("o") if spec.out_bias else None)
    if spec.sinks:
        recipes["sinks"] = floats(f"{prefix}sinks", (spec.heads,))
    if spec.qk_norm:
        recipes["qk_norm"] = combine(
            one_for_each_column,
            stored.norm(spec, f"{prefix}q_norm.weight", spec.qk_group or spec.query_width),
            stored.norm(spec, f"{prefix}k_norm.weight", spec.qk_group or spec.key_width),
        )
    return recipes


def latent_attention(spec: ModelSpec, prefix: str, latent: Latent) -> Recipes:
    queries = _stack(spec, prefix, "q_b_proj" if latent.query_rank else "q_proj")
    latents = _stack(spec, prefix, "kv_a_proj_with_mqa")
    if latent.interleaved:
        queries = _split_pairs(queries, spec.heads, spec.rotary_size)
        latents = _split_pairs(latents, 1, spec.rotary_size)
    up = _stack(spec, prefix, "kv_b_proj")
    by_head = rearrange(lambda rows: rows.reshape(spec.heads, -1, rows.shape[2]), up)
    key_up = rearrange(lambda rows: rows[:, : spec.plain_size], by_head)
    value_up = rearrange(lambda rows: rows[:, spec.plain_size :], by_head)
    recipes: Recipes = {
        "queries": Matrix(queries, "sensitive"),
        "latents": Matrix(latents, "sensitive"),
        "latent_norm": floats(f"{prefix}kv_a_layernorm.weight", (latent.rank,)),
        "key_up": Matrix(combine(_transposed, key_up)),  # [heads, rank, plain_size]
        "value_up": Matrix(value_up),  # [heads, value_size, rank]
        "out": Matrix(_stack(spec, prefix, "o_proj")),
    }
    if latent.query_rank:  # These come before `queries`.
        recipes["query_down"] = Matrix(_stack(spec, prefix, "q_a_proj"), "sensitive")
        recipes["query_norm"] = floats(f"{prefix}q_a_layernorm.weight", (latent.query_rank,))
    return recipes


def _stack(spec: ModelSpec, prefix: str, name: str) -> Recipe[Stack]:
    return stored.stack(spec, f"{prefix}{name}.weight", spec.attention_matrices[name])


def _split_gate(both: Recipe[T], heads: int) -> tuple[Recipe[T], Recipe[T]]:
    """Each head has its queries' rows, and then as many of its gate's."""

    def half(rows: NDArray[Any], which: int) -> NDArray[Any]:
        by_head = np.arange(rows.shape[1]).reshape(heads, 2, -1)
        return rows.take(by_head[:, which].reshape(-1), axis=1)

    return rearrange(lambda rows: half(rows, 0), both), rearrange(lambda rows: half(rows, 1), both)


def _split_pairs(stack: Recipe[Stack], heads: int, rotary_size: int) -> Recipe[Stack]:
    """Of the last `rotary_size` rows of each head, puts the even ones first."""

    def evens_first(rows: NDArray[Any]) -> NDArray[Any]:
        order = np.arange(rows.shape[1]).reshape(heads, -1)
        turned = order[:, -rotary_size:]
        turned[:] = np.hstack([turned[:, 0::2], turned[:, 1::2]])
        return rows.take(order.reshape(-1), axis=1)

    return rearrange(evens_first, stack)


def _transposed(stack: Fp8 | NDArray[Any]) -> Stack:
    """In FP8, the rows of each matrix must have the same scales, which `ModelSpec` has checked."""
    if not isinstance(stack, Fp8):
        return stack.swapaxes(1, 2)
    by_column = stack.scales[:, 0].repeat(FP8_BLOCK, axis=1)[:, : stack.shape[2]]
    return Fp8(stack.values.swapaxes(1, 2), by_column[:, :, None])
