"""The operations that a back end provides.

Activations are contiguous float32 tensors, and results go into tensors that the caller owns, so a
step allocates little.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from headway.ops.delta import DeltaShape, DeltaWeights, StateSlots
from headway.ops.draws import Drawn, Draws, Floats, Ints
from headway.ops.storage import Storage
from headway.ops.tensor import Tensor
from headway.ops.weights import Packed

# The stages of attention, as bits. Between two calls, the cache can take other ranks' rows.
CACHE, ATTEND = 1, 2
BOTH_STAGES = CACHE | ATTEND


class Sequences(NamedTuple):
    """Where a batch's rows stand. Each sequence's rows are adjacent, at consecutive positions."""

    row_starts: Ints  # [sequences + 1]
    positions: Ints  # [rows]
    block_starts: Ints  # [sequences + 1], into block_ids
    block_ids: Ints  # A block that ends before the window of its sequence's first row may be -1.
    block_size: int
    window: int = 0  # How many positions a row sees, its own included; 0 for all.


class Clamp(NamedTuple):
    """Makes SwiGLU g * sigmoid(alpha * g) * (u + 1).

    g is min(gate, limit), and u is `up` within [-limit, limit].
    """

    limit: float
    alpha: float


class Copies(Protocol):
    """Between a back end's tensors and the host. Reads see every earlier operation."""

    on_host: bool  # Whether the tensors are in the host's memory, so that reading them is free.

    def wait(self) -> None:
        """Returns once the device has done all that was asked of it."""

    def read(self, tensor: Tensor, dtype: type) -> NDArray[Any]:
        """The values, valid until the tensor changes. `dtype` is NumPy's name for their type."""

    def write(self, tensor: Tensor, values: NDArray[Any]) -> None: ...

    def read_rows(self, tensor: Tensor, rows: NDArray[Any]) -> Floats:
        """These rows of a float32 tensor, which are counted along all its axes but the last."""

    def write_rows(self, tensor: Tensor, rows: NDArray[Any], values: Floats) -> None: ...

    def copy_rows(self, source: Tensor, first: int, target: Tensor, at: int, count: int) -> None:
        """target[at : at + count] = source[first : first + count], of two float32 matrices."""

    def read_blocks(self, cache: Tensor, blocks: Ints, block_bytes: int) -> NDArray[np.uint8]:
        """[blocks, block_bytes]. Any thread may copy blocks, and the copy is complete on return.

        It does not wait for operations: those that use the blocks must have been waited for.
        """

    def write_blocks(self, cache: Tensor, blocks: Ints, data: NDArray[np.uint8]) -> None: ...


class Kernels(Protocol):
    """The operations of a forward pass, with the arguments that the extension modules take."""

    def layout(self, sequences: Sequences) -> Any:
        """Prepares `sequences` once for the `attention` of every layer with their window.

        A layout is valid until the next one with the same window.
        """

    def state_layout(self, slots: StateSlots) -> Any:
        """Prepares `slots` once for every layer's `gated_delta`. It is valid until the next one."""

    def embed(self, table: Packed, vocab_size: int, ids: Ints, scale: float, out: Tensor) -> None:
        """out[i] = scale * table[ids[i]]"""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        """out = weight * x / sqrt(mean(x^2) + epsilon), by rows."""

    def norm_qk(
        self,
        qkv: Tensor,
        weight: Tensor,
        query_width: int,
        key_width: int,
        group: int,
        epsilon: float,
    ) -> None:
        """`rms_norm` in place on the query and the key columns, with a weight for each column.

        Each run of `group` columns is normed on its own. If that is 0, the queries are one run and
        the keys another. There may be no keys.
        """

    def linear(
        self, x: Tensor, weight: Packed, out: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        """out = scale * (x @ weight.T + its bias), plus the old `out` if `accumulate`."""

    def swiglu(self, x: Tensor, gate_up: Packed, out: Tensor) -> None:
        """out = silu(x @ gate.T) * (x @ up.T), from one gated matrix and its bias."""

    def gate(self, x: Tensor, scores: Tensor) -> None:
        """x *= sigmoid(scores), which are [rows, 1] or as wide as x."""

    def attention(
        self,
        qkv: Tensor,
        rotation: Tensor,
        layout: Any,
        cache: Tensor,
        scale: float,
        out: Tensor,
        *,
        sinks: Tensor | None = None,
        stages: int = BOTH_STAGES,
    ) -> None:
        """Rotary embedding, cache write and causal attention. It may overwrite `qkv`.

        qkv: [rows, (heads + 2 * kv_heads) * head_size]. out: [rows, heads * head_size].
        rotation: [positions, rotary_size], each row the cosines and then the sines. Column i of a
        head turns with column i + rotary_size / 2, and those from rotary_size on do not turn.
        sinks: [heads], one more logit in each softmax, which is not scaled and has no value.
        stages: CACHE does the first two, and ATTEND then the last, with the same arguments.
        A row depends on no position after it or before its window, and on no unwritten slot, even
        if those are not finite.
        """

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        rotation: Tensor,
        layout: Any,
        cache: Tensor,
        key_up: Packed,
        value_up: Packed,
        scale: float,
        out: Tensor,
        *,
        stages: int = BOTH_STAGES,
    ) -> None:
        """As `attention` with no window, but every head's key and value come from one latent.

        queries: [rows, heads * (plain_size + rotary_size)]. latents: [rows, rank + rotary_size].
        In both, the last rotary_size columns turn. Only the latents are cached.
        key_up: [heads, rank, plain_size]. A head's key is latent[:rank] @ key_up[head], and then
        the rest of the latent.
        value_up: [heads, value_size, rank]. A head's value is value_up[head] @ latent[:rank].
        out: [rows, heads * value_size]. Neither matrix may have a bias.
        """

    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        shape: DeltaShape,
        weights: DeltaWeights,
        layout: Any,
        states: Tensor,
        epsilon: float,
        out: Tensor,
    ) -> None:
        """A gated DeltaNet layer between its projections. Any chunking gives the same bits.

        qkvz: [rows, shape.channels + shape.value_width], all the queries, keys, values, and then z.
        ba: [rows, 2 * value_heads], every b and then every a. out: [rows, shape.value_width].
        states: [slots, shape.state_size]. The order of a slot's floats is the back end's own.

        Queries, keys and values go through the causal convolution, and SiLU. Each key k is scaled
        to length 1, and each query q to key_size^-0.5. Then each row, in turn, changes the
        [key_size, value_size] matrix S of each value head:

            S *= exp(-exp(a_log) * softplus(a + dt_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            out = rms_norm(q @ S, weights.norm, epsilon) * silu(z)
        """

    def route(
        self,
        scores: Tensor,
        ids: Tensor,
        shares: Tensor,
        *,
        normalise: bool = True,
        bias: Tensor | None = None,
        sigmoid: bool = False,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
    ) -> None:
        """Chooses experts by p + bias, where p is the softmax or sigmoid of [rows, experts].

        ids: int32 [rows, top_k], best first, ties to the lower id. bias: [experts].
        shares: [rows, top_k], scale * the chosen experts' p, divided by their sum if `normalise`.
        With `sigmoid`, the experts can form up to 32 equal `groups` of consecutive ids. The choice
        is then among the `top_groups` whose best two have the largest sums of p + bias.
        """

    def locate(
        self,
        ids: Tensor,
        places: Tensor,
        way: int,
        by_row: bool,
        by_expert: Tensor,
        by_rank: Tensor,
    ) -> None:
        """Replaces each expert id with a place, which is rank * experts + slot, and counts it.

        places: int32 [ways, experts]. Every row of `ids` uses this `way`, or if `by_row`, row r
        uses (way + r) % ways. by_expert and by_rank: int64 [experts] and [ranks], which are added
        to. An id or a place that is out of range becomes -1, and is not counted.
        """

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        gate_up: Packed,
        down: Packed,
        first: int,
        out: Tensor,
        *,
        clamp: Clamp | None = None,
    ) -> None:
        """out[row, choice] = the SwiGLU MLP of expert ids[row, choice] on x[row].

        The weights are those of ids first, first + 1, ...; other choices are left as they are.
        """

    def combine(self, outputs: Tensor, shares: Tensor, scale: float, hidden: Tensor) -> None:
        """hidden[row] += scale * the sum, in order of choice, of shares * outputs[row]."""


class Ops(Storage, Kernels, Protocol):
    """A back end."""

    # Back ends with the same identity and numerics version give the same bits. Stored prefixes are
    # filed under it, so its words must not change.
    identity: str
    copies: Copies

    def sample(self, logits: Tensor, draws: Draws) -> Drawn:
        """Chooses and scores one token for each row of [rows, vocab_size]."""
