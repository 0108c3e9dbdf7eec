"""`headway serve` with no flag against each plausible rival, in turns.

A few rounds screen each rival. The best of many noisy figures lies above the truth, so a rival that
seems to lead is measured again, and only those fresh rounds count.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from statistics import median

from headway.bench.settings import Target
from headway.common.host.resources import available_memory, cpu_quota
from headway.models.spec import ModelSpec
from tests.figures.report import AtLeast, Figure, Figures, ratios
from tests.figures.served import Served, served
from tests.figures.speculation import TOPICS
from tests.figures.turns import prefill_rate, take_turns, throughput, warm

SCREENING_ROUNDS, CONFIRMING_ROUNDS = 2, 5
LEAST_SHARE, SUSPECT_SHARE = 0.95, 0.97  # Of a rival's rate.
MOST_AT_ONCE = 4  # Rivals that run beside the defaults.
STORY_TOKENS = 33


def rivals() -> list[str]:
    """Half of the threads is one for each core, where a core has two."""
    return [
        "--activations float32",
        "--speculate off",
        "--kv-dtype bfloat16",
        "--kv-dtype float32",
        "--max-step-tokens 2048",
        "--block-size 64",
        "--kv-blocks 128",
        f"--threads {max(1, cpu_quota() // 2)}",
        "--ranks 2",
        "--groups 2 --ranks 1",
    ]


def story_rate(mesh: Served, seed: int) -> float:
    """Of prose. The answer to a random prompt often loops, which would flatter speculation."""
    chat = [{"role": "user", "content": f"Write a story about a {TOPICS[seed % len(TOPICS)]}."}]
    responses = mesh.client.generate(chat, max_tokens=STORY_TOKENS, temperature=0, ignore_eos=True)
    times = [time.perf_counter() for response in responses for _ in response.token_ids]
    return (len(times) - 1) / (times[-1] - times[0])


RATES: dict[str, Callable[[Served, int], float]] = {
    "prefill": lambda mesh, seed: prefill_rate(Target(url=mesh.url), seed),
    "decode": story_rate,
    "16 clients": lambda mesh, seed: throughput(Target(url=mesh.url), seed),
}


def defaults(model: str, spec: ModelSpec, rounds: int | None = None) -> Figures:
    room = available_memory() // (spec.weight_bytes(spec.experts) * 3 // 2) - 1
    waiting, at_once = rivals(), min(max(1, room), MOST_AT_ONCE)
    shares: dict[str, dict[str, list[float]]] = {name: {} for name in RATES}
    for start in range(0, len(waiting), at_once):
        wave = waiting[start : start + at_once]
        with ExitStack() as stack:
            meshes = [
                stack.enter_context(served(model, *flags.split(), speculate=True))
                for flags in ("", *wave)
            ]
            for mesh in meshes:
                warm(mesh, None)
            for name, rate in RATES.items():
                own, found = against_rivals(meshes, rate, rounds or SCREENING_ROUNDS)
                yield Figure(f"No flag: {name}", own, "tokens/s")
                for flags, share in zip(wave, found, strict=True):
                    shares[name][flags] = share
                    yield Figure(f"  against {flags}", share, "x", 2)
    for name, by_flags in shares.items():
        flags, share = min(by_flags.items(), key=lambda rival: median(rival[1]))
        yield Figure(f"{name}, against the best: {flags}", share, "x", 2, AtLeast(LEAST_SHARE))


def against_rivals(
    meshes: Sequence[Served], rate: Callable[[Served, int], float], rounds: int
) -> tuple[list[float], list[list[float]]]:
    """The rates of the first mesh, and those as shares of each other's."""
    own, *others = take_turns(meshes, rounds, rate)
    shares = [ratios(own, other) for other in others]
    suspects = [index for index, share in enumerate(shares) if median(share) < SUSPECT_SHARE]
    if suspects:
        again = [meshes[0], *(meshes[1 + index] for index in suspects)]
        fresh, *others = take_turns(again, CONFIRMING_ROUNDS, rate, first_seed=rounds)
        for index, other in zip(suspects, others, strict=True):
            shares[index] = ratios(fresh, other)
    return own, shares
