"""The default token budget against one that aims at steps of a second, on the real model."""

from headway.bench.settings import Traffic
from headway.models.spec import ModelSpec
from tests.figures.loads import latencies, measure
from tests.figures.report import Figure, Figures, ratios
from tests.figures.served import served
from tests.figures.turns import take_turns, warm

ROUNDS = 4
FLAGS = ("--ranks", "2", "--kv-blocks", "512")


def timed_budget(model: str, spec: ModelSpec) -> Figures:
    with (
        served(model, *FLAGS) as default,
        served(model, *FLAGS, "--target-step-ms", "1000") as timed,
    ):
        targets = [*warm(default, None), *warm(timed, None)]
        rounds = take_turns(
            targets, ROUNDS, lambda target, seed: latencies(measure(target, Traffic(seed=seed)))
        )
    for name, which, figure in (
        ("mean TTFT", 0, "mean"),
        ("p90 TTFT", 0, "p90"),
        ("p99 token gap", 1, "p99"),
    ):
        ours, base = ([1000 * getattr(run[which], figure) for run in own] for own in rounds)
        yield Figure(f"Mixed traffic on two ranks, {name}", ours, "ms", 0)
        yield Figure("  against --target-step-ms 1000", ratios(ours, base), "x", 2)
