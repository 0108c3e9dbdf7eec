"""How time and memory grow with a prompt, and a long prompt against the peer."""

from functools import partial
from pathlib import Path
from statistics import fmean

from headway.bench.settings import Target
from headway.models.spec import ModelSpec
from tests.figures.footprint import peak_bytes
from tests.figures.peer import Peer
from tests.figures.report import AtLeast, AtMost, Figure, Figures
from tests.figures.served import served
from tests.figures.turns import compare, prefill_rate, take_turns, warm

SHORT, LONG = 800, 8000
ROUNDS = 3


def long(model: str, spec: ModelSpec, peer: Peer | None) -> Figures:
    """Each long prompt lies between two short ones."""
    with served(model, "--ranks", "1", "--kv-blocks", "512") as mesh:
        [worker] = mesh.services("headway worker")
        Path(f"/proc/{worker.pid}/clear_refs").write_text("5")  # Forgets the peak of loading.
        idle = peak_bytes(worker)
        short_rate = partial(prefill_rate, Target(url=mesh.url), tokens=SHORT)
        short_rate(2 * ROUNDS)
        short_bytes = peak_bytes(worker) - idle
        targets = warm(mesh, peer)
        slowdowns = []

        def long_rate(target, seed):
            if target is not targets[0]:
                return prefill_rate(target, seed, LONG)
            before = short_rate(2 * seed)
            rate = prefill_rate(target, seed, LONG)
            slowdowns.append(fmean([before, short_rate(2 * seed + 1)]) / rate)
            return rate

        rounds = take_turns(targets, ROUNDS, long_rate)
        long_bytes = peak_bytes(worker) - idle
    yield from compare(f"Prefill of {LONG:,} tokens", "tokens/s", rounds, AtLeast(1.8))
    arithmetic = AtMost(round(multiply_adds(spec, LONG) / multiply_adds(spec, SHORT), 2))
    times = [slowdown * LONG / SHORT for slowdown in slowdowns]
    yield Figure(f"Its time, over that of {SHORT} tokens", times, "x", 2, arithmetic)
    yield Figure("The memory that it adds to the worker's", [long_bytes / 1e6], "MB", 0)
    yield Figure(f"  over that of {SHORT} tokens", [long_bytes / short_bytes], "x", 2, arithmetic)


def multiply_adds(spec: ModelSpec, tokens: int) -> int:
    """Of a prompt, if every layer attends to all of it. A pair costs a score and a value."""
    pairs = tokens * (tokens + 1) // 2
    return tokens * spec.layer_weights(spec.top_k) + 2 * pairs * spec.layers * spec.query_width
