"""One rank's speed against the machine's ceilings, and against a peer on the same machine."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from headway.bench.settings import Target, Traffic
from headway.common.resources import cpu_quota
from headway.models.spec import ModelSpec
from headway.ops.weights import INT4_BYTES, INT8_BYTES
from tests.figures.ceilings import Machine
from tests.figures.formats import Format, formats
from tests.figures.loads import keep, latencies
from tests.figures.peer import Peer
from tests.figures.report import AtLeast, AtMost, Figure, Figures
from tests.figures.served import served
from tests.figures.turns import (
    ONE_RANK,
    compare,
    decode_rate,
    prefill_rate,
    sent_token_by_token,
    take_turns,
    throughput,
    turn,
    warm,
)

ROUNDS, LONG_ROUNDS = 9, 3
MIXED_RATE = "0.5"  # Requests a second.

Part = Callable[[list[Target], Format], Figures]


def contest(
    model: str, spec: ModelSpec, name: str, peers: Mapping[str, Peer], parts: Sequence[Part]
) -> Figures:
    """Of the format with this name. `peers` are by their weights."""
    format = next((one for one in formats() if one.name == name), None)
    if format is None:
        print(f"{name}: NOT MEASURED, as this processor lacks the instructions")
        return
    peer = peers.get(format.peer_weights)
    if name == "int4":
        size = spec.weight_bytes(spec.experts, INT8_BYTES, INT4_BYTES) / 1e6
        sizes = [[size], [peer.weight_bytes / 1e6]] if peer else [[size]]
        yield from compare("int4: size of the weights", "MB", sizes, AtMost(1.1))
    with served(model, *ONE_RANK, *format.flags) as mesh:
        targets = warm(mesh, peer)
        for part in parts:
            yield from part(targets, format)


def alone(targets: list[Target], format: Format) -> Figures:
    """One request at a time."""
    for name, rate, least in (
        ("prefill of 256 tokens", prefill_rate, format.targets.prefill),
        ("decode of one stream", decode_rate, format.targets.decode),
    ):
        rounds = take_turns(targets, ROUNDS, rate)
        yield from compare(f"{format.name}: {name}", "tokens/s", rounds, AtLeast(least))


def clients(targets: list[Target], format: Format) -> Figures:
    rounds = take_turns(targets, LONG_ROUNDS, throughput)
    name = f"{format.name}: 16 clients, 32 in and 32 out"
    yield from compare(name, "tokens/s", rounds, AtLeast(format.targets.clients))


def mixed(targets: list[Target], format: Format) -> Figures:
    if format.targets.ttft is None:
        return
    runs = take_turns(
        targets,
        LONG_ROUNDS,
        lambda target, seed: turn(target, Traffic(rate=MIXED_RATE, seed=seed)),
    )
    rounds = [sent_token_by_token(same) for same in zip(*runs, strict=True)]
    keep(f"mixed-{format.name}", [run for same in rounds for run in same])
    name = f"{format.name}: mixed traffic"
    yield Figure(f"{name}, requests counted", [len(same[0].samples) for same in rounds], "", 0)
    spreads = [[latencies(run) for run in own] for own in zip(*rounds, strict=True)]
    for rank in ("p50", "p90"):
        ttfts = [[getattr(ttft, rank) for ttft, _ in own] for own in spreads]
        yield from compare(f"{name}, TTFT at {rank}", "s", ttfts, AtMost(format.targets.ttft))
    gaps = [[1000 * between.mean for _, between in own] for own in spreads]
    yield from compare(f"{name}, mean inter-token latency", "ms", gaps)


def ceilings(model: str, spec: ModelSpec) -> Figures:
    """The machine is measured before and after each request."""
    machine = Machine(cpu_quota())
    rates, prefill, decode = [], [], []
    with served(model, *ONE_RANK) as mesh:
        [target] = warm(mesh, None)
        rates.append(machine.measure())
        for seed in range(ROUNDS):
            rate = prefill_rate(target, seed)
            rates.append(machine.measure())
            prefill.append(100 * rate / fmean(one.prefill(spec) for one in rates[-2:]))
            rate = decode_rate(target, seed)
            rates.append(machine.measure())
            decode.append(100 * rate / fmean(one.decode(spec) for one in rates[-2:]))
    yield Figure("Multiply-add ceiling", [one.flops / 1e9 for one in rates], "GFLOP/s")
    yield Figure("Memory read ceiling", [one.bytes / 1e9 for one in rates], "GB/s")
    yield Figure("Prefill of 256 tokens, of the ceiling", prefill, "%", target=AtLeast(70))
    yield Figure("Decode of one stream, of the ceiling", decode, "%", target=AtLeast(80))
