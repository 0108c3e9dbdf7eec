"""The operations on an extension module, for CPUs and GPUs alike. Nothing here needs Paddle."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headway.ops.delta import DeltaShape, DeltaWeights, StateSlots
from headway.ops.draws import Drawn, Draws, Floats, Ints
from headway.ops.interface import Clamp, Copies, Sequences
from headway.ops.precision import UNROUNDED, Precision
from headway.ops.weights import Packed, Quantised, Stack, WeightFormat, format_of

if TYPE_CHECKING:
    from paddle import Tensor

Buffer = Any  # An extension module's handle on a tensor's memory.


def buffer_getter(
    module: ModuleType, export: Callable[[Tensor], object]
) -> Callable[[Tensor], Buffer]:
    """`export` gives what DLPack takes. That costs microseconds, so a tensor keeps its buffer."""
    key = module.__name__

    def buffer_of(tensor: Tensor) -> Buffer:
        buffer = tensor.__dict__.get(key)
        if buffer is None:
            buffer = module.Buffer(export(tensor))
            tensor.__dict__[key] = buffer
        return buffer

    return buffer_of


@dataclass(frozen=True, kw_only=True)
class Device:
    """All that differs between the extension modules. kernels/common defines what they share."""

    identity: str
    module: ModuleType
    kernels: Any  # An instance of the module's Kernels.
    copies: Copies
    buffer_of: Callable[[Tensor], Buffer]
    allocate: Callable[[list[int], str], Tensor]  # For weights and caches, by shape and dtype.
    upload: Callable[[NDArray[Any]], Buffer]  # Puts unpacked weights where `pack` can read them.
    precision: Precision = UNROUNDED


class NativeOps:
    """`Ops` in interface.py documents each method."""

    def __init__(self, device: Device) -> None:
        self.identity = device.identity
        self.copies = device.copies
        self.precision = device.precision
        self.weight_format = device.precision.weight_format
        self.expert_format = device.precision.expert_format
        self.sensitive_expert_format = device.precision.sensitive_expert_format
        self.device = device
        self._kernels = device.kernels
        self._of = device.buffer_of

    def pack(
        self,
        stack: Stack,
        *,
        gated: bool = False,
        precise: bool = False,
        bias: Floats | None = None,
    ) -> Packed:
        format = format_of(stack, "bfloat16" if precise else self.weight_format)
        packed = self.new_stack(*stack.shape, gated=gated, format=format, biased=bias is not None)
        if precise:
            packed = replace(packed, rounds_inputs=False)
        self.pack_into(packed, 0, stack, gated=gated, bias=bias)
        return packed

    def new_stack(
        self,
        count: int,
        rows: int,
        depth: int,
        *,
        gated: bool = False,
        format: WeightFormat | None = None,
        biased: bool = False,
    ) -> Packed:
        format = format or self.weight_format
        columns = rows // 2 if gated else rows
        shape = self.device.module.packed_shape(
            count=count, columns=columns, depth=depth, gated=gated, format=format
        )
        tensor = self.device.allocate(shape, "bfloat16" if format == "bfloat16" else "uint8")
        bias = self.device.allocate([count, rows], "float32") if biased else None
        own_format = format in (self.weight_format, self.expert_format)
        rounds_inputs = own_format and self.precision.activations is not None
        return Packed(tensor, format, count, rows, depth, gated, bias, rounds_inputs)

    def pack_into(
        self,
        packed: Packed,
        first: int,
        stack: Stack,
        *,
        gated: bool = False,
        bias: Floats | None = None,
    ) -> None:
        if gated != packed.gated:
            raise ValueError("gated matrices and stacks go only with each other")
        upload = self.device.upload
        scales: Buffer | None
        if isinstance(stack, Quantised):
            rows, scales = (upload(_exportable(part)) for part in stack)
        else:
            rows, scales = upload(_exportable(stack)), None
        self._kernels.pack(
            rows=rows,
            scales=scales,
            bias=None if bias is None else self.device.module.Buffer(_exportable(bias)),
            first=first,
            out=self._weights(packed),
        )

    def _weights(self, packed: Packed) -> Any:
        """The module's own `Packed`, which is made once, as a tensor's buffer is."""
        module = self.device.module
        weights = packed.__dict__.get(module.__name__)
        if weights is None:
            weights = module.Packed(
                data=self._of(packed.tensor),
                bias=None if packed.bias is None else self._of(packed.bias),
                format=packed.format,
                columns=packed.columns,
                depth=packed.depth,
                gated=packed.gated,
                rounds_inputs=packed.rounds_inputs,
            )
            packed.__dict__[module.__name__] = weights
        return weights

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: str
    ) -> Tensor:
        shape = self.device.module.cache_shape(
            blocks=blocks, block_size=block_size, kv_heads=kv_heads, head_size=head_size
        )
        return self.device.allocate(shape, dtype)

    def new_latent_cache(self, blocks: int, block_size: int, width: int, dtype: str) -> Tensor:
        return self.device.allocate([blocks, block_size, width], dtype)

    def new_states(self, slots: int, shape: DeltaShape) -> Tensor:
        return self.device.allocate([slots, shape.state_size], "float32")

    def layout(self, sequences: Sequences) -> Any:
        return self._kernels.layout(sequences=self.device.module.Fields(sequences))

    def state_layout(self, slots: StateSlots) -> Any:
        return self._kernels.state_layout(slots=self.device.module.Fields(slots))

    def embed(self, table: Packed, vocab_size: int, ids: Ints, scale: float, out: Tensor) -> None:
        self._kernels.embed(
            table=self._weights(table),
            vocab_size=vocab_size,
            ids=self.device.module.Buffer(ids),
            scale=scale,
            out=self._of(out),
        )

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        of = self._of
        self._kernels.rms_norm(x=of(x), weight=of(weight), epsilon=epsilon, out=of(out))

    def norm_qk(
        self,
        qkv: Tensor,
        weight: Tensor,
        query_width: int,
        key_width: int,
        group: int,
        epsilon: float,
    ) -> None:
        self._kernels.norm_qk(
            qkv=self._of(qkv),
            weight=self._of(weight),
            query_width=query_width,
            key_width=key_width,
            group=group,
            epsilon=epsilon,
        )

    def linear(
        self, x: Tensor, weight: Packed, out: Tensor, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        of = self._of
        self._kernels.linear(
            x=of(x), weight=self._weights(weight), scale=scale, accumulate=accumulate, out=of(out)
        )

    def swiglu(self, x: Tensor, gate_up: Packed, out: Tensor) -> None:
        of = self._of
        self._kernels.swiglu(x=of(x), gate_up=self._weights(gate_up), out=of(out))

    def gate(self, x: Tensor, scores: Tensor) -> None:
        self._kernels.gate(x=self._of(x), scores=self._of(scores))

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
    ) -> None:
        self._kernels.attention(
            qkv=self._of(qkv),
            rotation=self._of(rotation),
            layout=layout,
            cache=self._of(cache),
            scale=scale,
            sinks=None if sinks is None else self._of(sinks),
            out=self._of(out),
        )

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
    ) -> None:
        self._kernels.latent_attention(
            queries=self._of(queries),
            latents=self._of(latents),
            rotation=self._of(rotation),
            layout=layout,
            cache=self._of(cache),
            key_up=self._weights(key_up),
            value_up=self._weights(value_up),
            scale=scale,
            out=self._of(out),
        )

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
        of = self._of
        self._kernels.gated_delta(
            qkvz=of(qkvz),
            ba=of(ba),
            shape=shape,
            convolution=of(weights.convolution),
            a_log=of(weights.a_log),
            dt_bias=of(weights.dt_bias),
            norm=of(weights.norm),
            layout=layout,
            states=of(states),
            epsilon=epsilon,
            out=of(out),
        )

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
        self._kernels.route(
            scores=self._of(scores),
            bias=None if bias is None else self._of(bias),
            normalise=normalise,
            sigmoid=sigmoid,
            groups=groups,
            top_groups=top_groups,
            scale=scale,
            ids=self._of(ids),
            shares=self._of(shares),
        )

    def locate(
        self,
        ids: Tensor,
        places: Tensor,
        way: int,
        by_row: bool,
        by_expert: Tensor,
        by_rank: Tensor,
    ) -> None:
        self._kernels.locate(
            ids=self._of(ids),
            places=self._of(places),
            way=way,
            by_row=by_row,
            by_expert=self._of(by_expert),
            by_rank=self._of(by_rank),
        )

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
        of = self._of
        self._kernels.experts(
            x=of(x),
            ids=of(ids),
            gate_up=self._weights(gate_up),
            down=self._weights(down),
            first=first,
            clamp=clamp,
            out=of(out),
        )

    def combine(self, outputs: Tensor, shares: Tensor, scale: float, hidden: Tensor) -> None:
        of = self._of
        self._kernels.combine(
            outputs=of(outputs), shares=of(shares), scale=scale, hidden=of(hidden)
        )

    def sample(self, logits: Tensor, draws: Draws) -> Drawn:
        drawn = Drawn.blank(draws)
        module = self.device.module
        self._kernels.sample(
            logits=self._of(logits), draws=module.Fields(draws), drawn=module.Fields(drawn)
        )
        return drawn


def _exportable(values: NDArray[Any]) -> NDArray[Any]:
    """As a `Buffer` takes them. It copies only if it must."""
    return np.require(values, requirements=["C_CONTIGUOUS", "WRITEABLE"])
