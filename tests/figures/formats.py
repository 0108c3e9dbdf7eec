"""The number formats that are benchmarked, each with the peer's and with its targets."""

from typing import NamedTuple

from headway.ops import cpu_modules
from headway.ops.precision import Precision


class Targets(NamedTuple):
    """Multiples of the peer's figures."""

    prefill: float
    decode: float
    clients: float
    ttft: float | None


class Format(NamedTuple):
    name: str
    precision: Precision
    peer_weights: str  # As llama.cpp names them.
    targets: Targets
    kv_dtype: str = "bfloat16"

    @property
    def flags(self) -> list[str]:
        chosen = [*self.precision._asdict().items(), ("kv-dtype", self.kv_dtype)]
        return [word for flag, value in chosen if value for word in (f"--{flag}", value)]


def formats() -> list[Format]:
    """Those that this processor runs. Quantised ones round their activations if it can.

    The peer's KV cache is float16. With 16-bit weights, a bfloat16 one would be the largest error.
    """
    usable = cpu_modules.precisions(cpu_modules.resolve())
    activations = "int8" if Precision("int8", "int8") in usable else None
    every = [
        Format("16-bit", Precision(), "F16", Targets(2.0, 1.1, 1.8, 0.45), "float32"),
        Format(
            "bfloat16", Precision(None, "bfloat16"), "BF16", Targets(1.7, 1.1, 1.6, 0.55), "float32"
        ),
        Format("int8", Precision("int8", activations), "Q8_0", Targets(2.2, 1.2, 1.7, 0.55)),
        Format("int4", Precision("int4", activations), "Q4_K_M", Targets(1.8, 1.1, 1.6, None)),
    ]
    return [one for one in every if one.precision in usable]
