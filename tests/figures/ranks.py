"""Two ranks against one on the same cores."""

from contextlib import ExitStack

from headway.models.spec import ModelSpec
from tests.figures.formats import FORMATS, Format
from tests.figures.report import AtLeast, Figure, Figures, ratios
from tests.figures.served import served
from tests.figures.turns import decode_rate, prefill_rate, take_turns, throughput, warm

ROUNDS = 5


def ranks(model: str, spec: ModelSpec) -> Figures:
    first, *others = FORMATS
    yield from _against_one(model, first, ["shm", "grpc"])
    for format in others:
        yield from _against_one(model, format, ["shm"])


def _against_one(model: str, format: Format, exchanges: list[str]) -> Figures:
    groups = [
        ("--ranks", "1"),
        *(("--ranks", "2", "--exchange", exchange) for exchange in exchanges),
    ]
    with ExitStack() as stack:
        meshes = [stack.enter_context(served(model, *format.flags, *group)) for group in groups]
        targets = [target for mesh in meshes for target in warm(mesh, None)]
        for name, rate, least in (
            ("prefill of 256 tokens", prefill_rate, 0.9),
            ("decode of one stream", decode_rate, 0.8),
            ("16 clients", throughput, 0.9),
        ):
            alone, *grouped = take_turns(targets, ROUNDS, rate)
            yield Figure(f"{format.name}: {name}, one rank", alone, "tokens/s")
            for exchange, own in zip(exchanges, grouped, strict=True):
                target = AtLeast(least) if exchange == "shm" else None
                yield Figure(f"  two ranks, by {exchange}", ratios(own, alone), "x", 2, target)
