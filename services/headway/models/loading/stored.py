"""Recipes for a matrix and a norm, as a model's config says that they are stored."""

from headway.models.spec import ModelSpec
from headway.ops.draws import Floats
from headway.ops.weights import Stack
from headway.weights.codecs import fp8, mxfp4, plain
from headway.weights.recipes import Recipe, combine, floats
from headway.weights.tensors import Shape


def stack(
    spec: ModelSpec, name: str, shape: Shape, index: int | None = None, *, routed: bool = False
) -> Recipe[Stack]:
    """A stack of one: a matrix, or the one at this index of a stored stack."""
    if routed and spec.expert_format:
        return mxfp4.stack(name, shape, index)
    return (fp8.stack if spec.is_fp8(routed=routed) else plain.stack)(name, shape, index)


def norm(spec: ModelSpec, name: str, size: int) -> Recipe[Floats]:
    """The factors that a norm multiplies by."""
    weight = floats(name, (size,))
    return combine(lambda values: values + 1, weight) if spec.zero_centred_norms else weight


def bias(name: str, size: int) -> Recipe[Floats]:
    """Of a stack of one."""
    return combine(lambda values: values[None], floats(name, (size,)))
