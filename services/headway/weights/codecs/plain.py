"""Floats of 16 or 32 bits, which become bfloat16."""

from headway.ops.weights import Stack
from headway.weights.recipes import Recipe, bits, combine
from headway.weights.tensors import Shape


def stack(name: str, shape: Shape, index: int | None = None) -> Recipe[Stack]:
    return combine(lambda values: values.reshape(1, *shape[-2:]), bits(name, shape, index))
