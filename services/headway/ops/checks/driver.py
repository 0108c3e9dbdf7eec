"""Runs the operations of any back end on NumPy arrays, so that back ends can be compared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from headway.common import sampling
from headway.ops import bfloat16
from headway.ops.bfloat16 import Bits
from headway.ops.delta import DeltaShape, DeltaWeights, StateSlots
from headway.ops.draws import FILTERS, Drawn, Draws, Floats, Ints
from headway.ops.interface import Clamp, Sequences
from headway.ops.weights import (
    FP8_BLOCK,
    MXFP4_BLOCK,
    Fp8,
    Mxfp4,
    Packed,
    Quantised,
    Stack,
    format_of,
)

if TYPE_CHECKING:
    from paddle import Tensor

Array = NDArray[Any]

# Limits on `difference`. The last two are for results that pass through that type on their way.
FLOAT32, BFLOAT16, FLOAT16 = 2e-5, 1e-2, 1.25e-3
UNTOUCHED = 7.0  # What outputs hold before an operation.


def floats(rng: Generator, *shape: int) -> Floats:
    return rng.standard_normal(shape, np.float32)


def rounded(rng: Generator, *shape: int) -> Floats:
    """Normal values that bfloat16 holds exactly, so that rounding them changes nothing."""
    return bfloat16.widen(bfloat16.narrow(rng.normal(size=shape)))


def weights(rng: Generator, *shape: int) -> Bits:
    return bfloat16.narrow(rng.normal(size=shape) / np.sqrt(shape[-1]))


def latent_weights(
    rng: Generator, heads: int, rank: int, plain_size: int, value_size: int
) -> tuple[Bits, Bits]:
    """Those that make keys and values from a latent. The first are transposed."""
    key_up = weights(rng, heads, plain_size, rank).transpose(0, 2, 1).copy()
    return key_up, weights(rng, heads, value_size, rank)


def mxfp4_weights(rng: Generator, count: int, rows: int, depth: int) -> Mxfp4:
    """Every code, and four scales, at a little under the size of `weights`."""
    shape = count, rows, depth // MXFP4_BLOCK
    largest = 127 - round(np.log2(depth) / 2 + 1.5)
    return Mxfp4(
        rng.integers(0, 256, (*shape, MXFP4_BLOCK // 2), np.uint8),
        rng.integers(largest - 3, largest + 1, shape, np.uint8),
    )


def fp8_weights(rng: Generator, count: int, rows: int, depth: int) -> Fp8:
    """Every code but the NaNs, at a little under the size of `weights`."""
    shape = count, rows, depth
    codes = rng.integers(0, 127, shape, np.uint8) | rng.integers(0, 2, shape, np.uint8) << 7
    scales = rng.uniform(0.2, 1, (count, rows, -(-depth // FP8_BLOCK))) / (150 * np.sqrt(depth))
    return Fp8(codes, scales.astype(np.float32))


def delta_weights(rng: Generator, shape: DeltaShape) -> DeltaWeights:
    """As arrays. Some heads forget within a few rows, and others hardly at all."""
    a_log = np.linspace(-4, 1, shape.value_heads, dtype=np.float32)
    convolution = floats(rng, shape.taps, shape.channels) / np.float32(np.sqrt(shape.taps))
    arrays: list[Any] = [convolution, a_log, floats(rng, len(a_log)), floats(rng, shape.value_size)]
    return DeltaWeights(*arrays)


def delta_rows(rng: Generator, shape: DeltaShape, count: int) -> Floats:
    """Each is a row of `qkvz`, and then one of `ba`."""
    return floats(rng, count, shape.channels + shape.value_width + 2 * shape.value_heads)


def matrices(stack: Stack, part: slice) -> Stack:
    if isinstance(stack, Mxfp4):
        return Mxfp4(stack.blocks[part], stack.scales[part])
    return Fp8(stack.values[part], stack.scales[part]) if isinstance(stack, Fp8) else stack[part]


def ints(values: Any) -> Ints:
    return np.array(values, np.int32)


def difference(ours: Array, theirs: Array) -> float:
    """The largest error, relative to 1 + the expected size. NaN if either has one."""
    return float((abs(ours - theirs) / (1 + abs(theirs))).max())


@dataclass(frozen=True)
class Driver:
    """It takes the default `put` and `get` for a back end that works on NumPy's own arrays."""

    ops: Any  # The operations of `Ops`.
    put: Callable[[Array], Tensor] = np.array
    get: Callable[[Tensor], Array] = np.array
    kv_dtype: str = "bfloat16"
    precise: bool = False  # Keeps weights at 16 bits in a back end that quantises.
    sensitive: bool = False  # As `Packed.sensitive`.
    as_experts: bool = False  # Gives every matrix the format of routed experts.

    def pack(self, stack: Stack, gated: bool = False, bias: Floats | None = None) -> Packed:
        packed: Packed = self.ops.pack(stack, gated=gated, precise=self.precise, bias=bias)
        return packed.sensitive() if self.sensitive else packed

    def pack_one(self, matrix: Stack, gated: bool, bias: Floats | None) -> Packed:
        """A quantised matrix comes as a stack of one."""
        stack = matrix if isinstance(matrix, Quantised) else matrix[None]
        pack = self.pack_slots if self.as_experts else self.pack
        return pack(stack, gated, None if bias is None else bias[None])

    def pack_slots(self, stack: Stack, gated: bool = False, bias: Floats | None = None) -> Packed:
        """As a worker loads experts: one by one, and in any order."""
        precision = self.ops.precision
        rounded_to = precision.expert_format if self.as_experts else precision.weight_format
        format = format_of(stack, "bfloat16" if self.precise else rounded_to)
        packed: Packed = self.ops.new_stack(
            *stack.shape, gated=gated, format=format, biased=bias is not None
        )
        for slot in reversed(range(packed.count)):
            one = slice(slot, slot + 1)
            own_bias = None if bias is None else bias[one]
            self.ops.pack_into(packed, slot, matrices(stack, one), bias=own_bias)
        return packed

    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_size: int) -> Tensor:
        return self.ops.new_cache(blocks, block_size, kv_heads, head_size, self.kv_dtype)

    def new_latent_cache(self, blocks: int, block_size: int, width: int) -> Tensor:
        return self.ops.new_latent_cache(blocks, block_size, width, self.kv_dtype)

    def new_states(self, slots: int, shape: DeltaShape) -> Tensor:
        return self.ops.new_states(slots, shape)

    def blank(self, *shape: int, dtype: type = np.float32) -> Tensor:
        return self.put(np.full(shape, UNTOUCHED, dtype))

    def embed(self, table: Bits, ids: Ints) -> Array:
        out = self.blank(len(ids), table.shape[1])
        self.ops.embed(self.pack(table[None]), len(table), ids, 12.0, out)
        return self.get(out)

    def rms_norm(self, x: Floats, weight: Floats) -> Array:
        out = self.blank(*x.shape)
        self.ops.rms_norm(self.put(x), self.put(weight), 0.01, out)
        return self.get(out)

    def norm_qk(self, qkv: Floats, weight: Floats, query_width: int, group: int) -> Array:
        out = self.put(qkv)
        key_width = len(weight) - query_width
        self.ops.norm_qk(out, self.put(weight), query_width, key_width, group, 0.01)
        return self.get(out)

    def linear(
        self, x: Floats, weight: Stack, accumulate: bool = False, bias: Floats | None = None
    ) -> Array:
        packed = self.pack_one(weight, False, bias)
        out = self.blank(len(x), packed.columns)
        self.ops.linear(self.put(x), packed, out, 0.75, accumulate)
        return self.get(out)

    def swiglu(self, x: Floats, gate_up: Stack, bias: Floats | None = None) -> Array:
        packed = self.pack_one(gate_up, True, bias)
        out = self.blank(len(x), packed.columns)
        self.ops.swiglu(self.put(x), packed, out)
        return self.get(out)

    def gate(self, x: Floats, scores: Floats) -> Array:
        out = self.put(x)
        self.ops.gate(out, self.put(scores))
        return self.get(out)

    def route(
        self,
        scores: Floats,
        top_k: int,
        normalise: bool = True,
        bias: Floats | None = None,
        **rule: float,
    ) -> tuple[Array, Array]:
        """The ids and the shares. `rule` is the operation's other options."""
        ids, shares = self.blank(len(scores), top_k, dtype=np.int32), self.blank(len(scores), top_k)
        steer = None if bias is None else self.put(bias)
        self.ops.route(self.put(scores), ids, shares, normalise=normalise, bias=steer, **rule)
        return self.get(ids), self.get(shares)

    def locate(self, ids: Ints, places: Ints, way: int, by_row: bool, ranks: int) -> Array:
        """The places, and then the counts by expert and by rank, which start at 1."""
        located = self.put(ids)
        counts = [self.put(np.ones(size, np.int64)) for size in (places.shape[1], ranks)]
        self.ops.locate(located, self.put(places), way, by_row, *counts)
        return np.concatenate([self.get(part).ravel() for part in (located, *counts)])

    def experts(
        self,
        x: Floats,
        ids: Ints,
        gate_up: Stack,
        down: Stack,
        first: int = 0,
        biases: Sequence[Floats | None] = (None, None),
        clamp: Clamp | None = None,
    ) -> Array:
        out = self.blank(*ids.shape, x.shape[1])
        stacks = self.pack_slots(gate_up, True, biases[0]), self.pack_slots(down, False, biases[1])
        self.ops.experts(self.put(x), self.put(ids), *stacks, first, out, clamp=clamp)
        return self.get(out)

    def combine(self, outputs: Floats, shares: Floats) -> Array:
        hidden = self.blank(len(shares), outputs.shape[2])
        self.ops.combine(self.put(outputs), self.put(shares), 0.22, hidden)
        return self.get(hidden)

    def attention(
        self,
        sequences: list[Floats],
        heads: int,
        kv_heads: int,
        block_size: int,
        chunk: int,
        *,
        rotary_size: int = 0,
        window: int = 0,
        sinks: Floats | None = None,
    ) -> list[Array]:
        """Each of `sequences` is its qkv."""
        size = sequences[0].shape[1] // (heads + 2 * kv_heads)
        cache = self.new_cache(sum(_blocks(sequences, block_size)), block_size, kv_heads, size)
        rotation = self._rotation(sequences, rotary_size or size)
        sink_logits = None if sinks is None else self.put(sinks)

        def attend(qkv: Floats, layout: Any) -> Tensor:
            out = self.blank(len(qkv), heads * size)
            self.ops.attention(
                self.put(qkv), rotation, layout, cache, size**-0.5, out, sinks=sink_logits
            )
            return out

        return self._feed(attend, sequences, block_size, chunk, window)

    def latent_attention(
        self, sequences: list[Floats], key_up: Stack, value_up: Stack, block_size: int, chunk: int
    ) -> list[Array]:
        """A row of one of `sequences` is its queries, and then its latent."""
        (heads, rank, plain_size), value_size = key_up.shape, value_up.shape[1]
        rotary_size = (sequences[0].shape[1] - heads * plain_size - rank) // (heads + 1)
        width, scale = rank + rotary_size, (plain_size + rotary_size) ** -0.5
        cache = self.new_latent_cache(sum(_blocks(sequences, block_size)), block_size, width)
        rotation = self._rotation(sequences, rotary_size)
        stacks = self.pack(key_up), self.pack(value_up)

        def attend(rows: Floats, layout: Any) -> Tensor:
            queries, latents = self.put(rows[:, :-width].copy()), self.put(rows[:, -width:].copy())
            out = self.blank(len(rows), heads * value_size)
            self.ops.latent_attention(
                queries, latents, rotation, layout, cache, *stacks, scale, out
            )
            return out

        return self._feed(attend, sequences, block_size, chunk)

    def gated_delta(
        self,
        sequences: list[Floats],
        shape: DeltaShape,
        arrays: DeltaWeights,
        chunk: int,
        ahead: int = 0,
    ) -> list[Array]:
        """Feeds `delta_rows` in chunks, side by side. Each sequence uses two slots in turn.

        A pass goes on for `ahead` rows after the one whose state the next pass starts from.
        """
        states = self.new_states(2 * len(sequences), shape)
        tensors = DeltaWeights(*(self.put(np.asarray(array)) for array in arrays))
        outputs: list[list[Array]] = [[] for _ in sequences]
        for turn, start in enumerate(range(0, max(map(len, sequences)), chunk)):
            live = ints([i for i, rows in enumerate(sequences) if start < len(rows)])
            parts = [sequences[i][start : start + chunk + ahead] for i in live]
            row_starts = ints([0, *np.cumsum([len(part) for part in parts])])
            targets = ints([-1] * row_starts[-1])
            targets[np.minimum(row_starts[:-1] + chunk, row_starts[1:]) - 1] = 2 * live + turn % 2
            sources = 2 * live + 1 - turn % 2 if turn else ints([-1] * len(live))
            layout = self.ops.state_layout(StateSlots(row_starts, sources, targets))
            columns = np.hsplit(np.vstack(parts), [-2 * shape.value_heads])
            qkvz, ba = (self.put(part.copy()) for part in columns)
            out = self.blank(len(targets), shape.value_width)
            self.ops.gated_delta(qkvz, ba, shape, tensors, layout, states, 1e-3, out)
            for i, rows in zip(live, np.split(self.get(out), row_starts[1:-1]), strict=True):
                outputs[i].append(rows[:chunk])
        return [np.vstack(rows) for rows in outputs]

    def _rotation(self, sequences: list[Floats], size: int) -> Tensor:
        angles = np.outer(np.arange(max(map(len, sequences))), 0.9 ** np.arange(size // 2))
        return self.put(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32))

    def _feed(
        self,
        attend: Callable[[Floats, Any], Tensor],
        sequences: list[Floats],
        block_size: int,
        chunk: int,
        window: int = 0,
    ) -> list[Array]:
        """Feeds the sequences in chunks, side by side, through shuffled blocks.

        Blocks leave their table as soon as the window has passed them.
        """
        needs = _blocks(sequences, block_size)
        order = np.random.default_rng(1).permutation(sum(needs))
        tables = np.split(order, np.cumsum(needs)[:-1])
        outputs: list[list[Array]] = [[] for _ in sequences]
        for start in range(0, max(map(len, sequences)), chunk):
            live = [i for i, qkv in enumerate(sequences) if start < len(qkv)]
            parts = [sequences[i][start : start + chunk] for i in live]
            if window:
                for table in tables:
                    table[: max(start - window + 1, 0) // block_size] = -1
            batch = Sequences(
                ints([0, *np.cumsum([len(part) for part in parts])]),
                ints([start + row for part in parts for row in range(len(part))]),
                ints([0, *np.cumsum([needs[i] for i in live])]),
                ints(np.concatenate([tables[i] for i in live])),
                block_size,
                window,
            )
            out = attend(np.vstack(parts), self.ops.layout(batch))
            for i, rows in zip(live, np.split(self.get(out), batch.row_starts[1:-1]), strict=True):
                outputs[i].append(rows)
        return [np.vstack(rows) for rows in outputs]

    def sample(self, logits: Floats, draws: Draws) -> Drawn:
        drawn: Drawn = self.ops.sample(self.put(logits), draws)
        return drawn


def _blocks(sequences: list[Floats], block_size: int) -> list[int]:
    return [-(-len(rows) // block_size) for rows in sequences]


def uniform_draws(
    noise: ArrayLike,
    penalties: Sequence[tuple[int, float, float]] = (),
    masks: Ints | None = None,
    **options: float,
) -> Draws:
    """A row for each of `noise`. All rows have these options and (token, factor, shift) penalties,
    and take no mask and each of `masks` in turn."""
    noise = np.array(noise, np.float64)
    rows = len(noise)
    entries = np.tile(np.reshape(penalties, (-1, 3)), (rows, 1))
    masks = np.zeros((0, 0), np.int32) if masks is None else masks
    values = {name: sampling.RANGES[name].default for name in FILTERS}
    values |= {"given": -1, "alternatives": 4} | options
    by_row: dict[str, Any] = {
        name: np.full(rows, value, FILTERS.get(name, np.int32)) for name, value in values.items()
    }
    return Draws(
        **by_row,
        noise=noise,
        penalty_starts=ints(np.arange(rows + 1) * len(penalties)),
        penalty_ids=ints(entries[:, 0]),
        penalty_factors=entries[:, 1].astype(np.float32),
        penalty_shifts=entries[:, 2].astype(np.float32),
        mask_rows=ints(np.arange(rows) % (len(masks) + 1) - 1),
        masks=masks,
    )
