"""The formats that are benchmarked, each with the peer's weights and with its targets."""

from typing import Literal, NamedTuple

from headway.engine.settings import Compute


class Targets(NamedTuple):
    """Multiples of the peer's figures."""

    prefill: float
    decode: float
    clients: float
    ttft: tuple[float, float] | None  # At p50 and at p90.


class Format(NamedTuple):
    """The default flags, apart from `--quantize`."""

    name: str
    quantize: Literal["int8", "int4"] | None
    peer_weights: str  # As llama.cpp names them.
    targets: Targets

    @property
    def flags(self) -> list[str]:
        return ["--quantize", self.quantize] if self.quantize else []

    @property
    def compute(self) -> Compute:
        return Compute(device="cpu", quantize=self.quantize)


UNQUANTISED = Format("16-bit", None, "BF16", Targets(1.6, 1.15, 1.7, (0.5, 0.45)))
INT8 = Format("int8", "int8", "Q8_0", Targets(2.5, 1.15, 2.2, (0.35, 0.35)))
INT4 = Format("int4", "int4", "Q4_K_M", Targets(2.7, 1.15, 2.5, None))
FORMATS = UNQUANTISED, INT8, INT4
# The peer's faster 16-bit format on a processor that has no bfloat16 dot products.
AGAINST_F16 = Format("16-bit", None, "F16", Targets(2.0, 1.15, 2.0, (0.5, 0.45)))
