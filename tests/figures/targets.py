"""The defaults' speed against the machine's ceilings, and against a peer on the same machine."""

from collections.abc import Mapping
from statistics import fmean, median

from headway.bench.settings import Target, Traffic
from headway.common.host.resources import cpu_quota
from headway.engine.memory import weight_bytes
from headway.models.spec import ModelSpec
from tests.figures.ceilings import Machine
from tests.figures.formats import FORMATS, Format
from tests.figures.loads import keep, latencies
from tests.figures.peer import Peer
from tests.figures.report import AtLeast, AtMost, Figure, Figures
from tests.figures.served import served
from tests.figures.turns import (
    compare,
    decode_rate,
    prefill_rate,
    sent_token_by_token,
    take_turns,
    throughput,
    turn,
    warm,
)

ROUNDS, CLIENTS_ROUNDS, MIXED_ROUNDS = 7, 3, 2
MIXED_RATE = "0.5"  # Requests a second.
CEILING_SHARE = 0.85  # No prefill target lies above this, and decode must reach it.


def contest(
    model: str, spec: ModelSpec, format: Format, peers: Mapping[str, Peer], rounds: int | None
) -> Figures:
    """`peers` are by their weights. `rounds` replaces each part's own number."""
    name, goals, peer = format.name, format.targets, peers.get(format.peer_weights)
    if format.quantize == "int4":
        size = weight_bytes(spec, spec.experts, format.compute) / 1e6
        sizes = [[size], [peer.weight_bytes / 1e6]] if peer else [[size]]
        yield from compare("int4: size of the weights", "MB", sizes, AtMost(1.1))
    with served(model, *format.flags) as mesh:
        targets = warm(mesh, peer)
        ceiling = Machine(cpu_quota()).measure().prefill(spec, format.compute)
        rates = take_turns(targets, rounds or ROUNDS, prefill_rate)
        least = prefill_target(goals.prefill, ceiling, median(rates[1])) if peer else goals.prefill
        yield from compare(f"{name}: prefill of 256 tokens", "tokens/s", rates, AtLeast(least))
        for part, rate, count, least in (
            ("decode of one stream", decode_rate, ROUNDS, goals.decode),
            ("16 clients, 32 in and 32 out", throughput, CLIENTS_ROUNDS, goals.clients),
        ):
            rates = take_turns(targets, rounds or count, rate)
            yield from compare(f"{name}: {part}", "tokens/s", rates, AtLeast(least))
        if goals.ttft:
            yield from _mixed(name, targets, goals.ttft, rounds or MIXED_ROUNDS)


def prefill_target(multiple: float, ceiling: float, peers_rate: float) -> float:
    return min(multiple, round(CEILING_SHARE * ceiling / peers_rate, 2))


def _mixed(name: str, targets: list[Target], most: tuple[float, float], count: int) -> Figures:
    runs = take_turns(
        targets, count, lambda target, seed: turn(target, Traffic(rate=MIXED_RATE, seed=seed))
    )
    rounds = [sent_token_by_token(same) for same in zip(*runs, strict=True)]
    keep(f"mixed-{name}", [run for same in rounds for run in same])
    name = f"{name}: mixed traffic"
    yield Figure(f"{name}, requests counted", [len(same[0].samples) for same in rounds], "", 0)
    spreads = [[latencies(run) for run in own] for own in zip(*rounds, strict=True)]
    for rank, bound in zip(("p50", "p90"), most, strict=True):
        ttfts = [[getattr(ttft, rank) for ttft, _ in own] for own in spreads]
        yield from compare(f"{name}, TTFT at {rank}", "s", ttfts, AtMost(bound))
    gaps = [[1000 * between.mean for _, between in own] for own in spreads]
    yield from compare(f"{name}, mean inter-token latency", "ms", gaps)


def ceilings(model: str, spec: ModelSpec, rounds: int | None = None) -> Figures:
    """The machine is measured before and after each request."""
    machine = Machine(cpu_quota())
    rates = []
    for format in FORMATS:
        compute, prefill, decode = format.compute, [], []
        with served(model, *format.flags) as mesh:
            [target] = warm(mesh, None)
            rates.append(machine.measure())
            for seed in range(rounds or ROUNDS):
                rate = prefill_rate(target, seed)
                rates.append(machine.measure())
                prefill.append(100 * rate / fmean(r.prefill(spec, compute) for r in rates[-2:]))
                rate = decode_rate(target, seed)
                rates.append(machine.measure())
                decode.append(100 * rate / fmean(r.decode(spec, compute) for r in rates[-2:]))
        yield Figure(f"{format.name}: prefill of 256 tokens, of the ceiling", prefill, "%")
        least = AtLeast(100 * CEILING_SHARE)
        yield Figure(f"{format.name}: decode, of the ceiling", decode, "%", target=least)
    yield Figure("Float32 multiply-add ceiling", [one.flops / 1e9 for one in rates], "GFLOP/s")
    yield Figure("Memory read ceiling", [one.bytes / 1e9 for one in rates], "GB/s")
