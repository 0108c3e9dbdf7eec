"""Two ranks against one on the same cores."""

from collections.abc import Collection
from contextlib import ExitStack

from headway.models.spec import ModelSpec
from tests.figures.formats import FORMATS, Format
from tests.figures.report import AtLeast, Figure, Figures, ratios
from tests.figures.served import served
from tests.figures.turns import decode_rate, prefill_rate, take_turns, throughput, warm

ROUNDS = 7


def ranks(model: str, spec: ModelSpec, only: Collection[str] = ()) -> Figures:
    for format in [one for one in FORMATS if one.name in only] or FORMATS:
        yield from _against_one(model, format)


def _against_one(model: str, format: Format) -> Figures:
    with ExitStack() as stack:
        meshes = [stack.enter_context(served(model, *format.flags, "--ranks", n)) for n in "12"]
        targets = [target for mesh in meshes for target in warm(mesh, None)]
        for name, rate, least in (
            ("prefill of 256 tokens", prefill_rate, 0.95),
            ("decode of one stream", decode_rate, 0.9),
            ("16 clients", throughput, 0.95),
        ):
            alone, both = take_turns(targets, ROUNDS, rate)
            yield Figure(f"{format.name}: {name}, one rank", alone, "tokens/s")
            yield Figure("  two ranks", ratios(both, alone), "x", 2, AtLeast(least))
