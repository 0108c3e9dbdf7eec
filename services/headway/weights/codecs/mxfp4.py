"""4-bit floats, with a power of two for each block of a row. Only stacks are stored so."""

from headway.ops.weights import MXFP4_BLOCK, Mxfp4, Stack
from headway.weights.recipes import Recipe, combine, octets
from headway.weights.tensors import Shape

BLOCKS, SCALES = "_blocks", "_scales"  # After the name of a stack, they name its two halves.


def stack(name: str, shape: Shape, index: int | None = None) -> Recipe[Stack]:
    by_block = (*shape[:-1], shape[-1] // MXFP4_BLOCK)
    blocks = octets(name + BLOCKS, (*by_block, MXFP4_BLOCK // 2), "U8", index)
    return combine(Mxfp4, blocks, octets(name + SCALES, by_block, "U8", index))
