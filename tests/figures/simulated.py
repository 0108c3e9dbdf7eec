"""What the scheduling buys, from 1 to 256 ranks. Simulated: no model is run."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from headway.models.spec import ModelSpec
from headway.simulator.compare import LEFT_OUT, without
from headway.simulator.settings import Simulating
from tests.figures.mixes import DEFAULTS, Case, Mix, Outcome, mixes, outcomes, pooled
from tests.figures.report import AtMost, Figure, Figures

ROUTINGS = ("balanced", "round-robin")
RIVALS = {"eager": replace(DEFAULTS, dispatch="eager"), "no slices": replace(DEFAULTS, slice_ms=0)}
NO_WORSE = AtMost(1.03)
HALVED = AtMost(0.5)
UNEQUAL = ("unequal", "short and long")
SECTIONS = {"Plain mixes": lambda mix: mix.is_plain, "Other mixes": lambda mix: not mix.is_plain}
FURTHER_SEEDS = 2  # For a mix that seems to be worse. One seed can be several percent off.

PARTS_SIZES = (1, 8, 32, 256)
PARTS_TRAFFIC = ((0.7, "unequal", 64, "costly"), (0.3, "short and long", 64, "experts"))

PINNED = (256, 384, 512, 768, 1100, 1536, 2100, 3072, 4200, 8192)

Cell = tuple[Mix, str]  # With a routing.
Ratios = dict[str, Outcome]  # The defaults' figures over those of each of the `RIVALS`.


def grid(model: str, spec: ModelSpec, rounds: int | None = None) -> Figures:
    """Of each set of ratios, the worst is held to the target."""
    cells = against_rivals([*product(mixes(), ROUTINGS)], rounds or 1)
    for (title, belongs), routing, rival in product(SECTIONS.items(), ROUTINGS, RIVALS):
        own = {mix: cells[mix, routing][rival] for mix in mixes() if belongs(mix)}
        means = {mix: ratio.mean for mix, ratio in own.items()}
        medians = {mix: ratio.median for mix, ratio in own.items()}
        yield from _summary(f"{title}, {routing}: mean over {rival}", means, NO_WORSE)
        yield Figure("  the median TTFT", [*medians.values()], "x", 2)
        if suited := [mix for mix in own if mix.steps == "experts" and mix.prompts in UNEQUAL]:
            name = "  with unequal prompts and costly experts"
            yield from _summary(name, {mix: medians[mix] for mix in suited}, HALVED)


def against_rivals(cells: Sequence[Cell], seeds: int) -> dict[Cell, Ratios]:
    """A ratio is of means over all of its cell's seeds."""
    known: dict[Case, Outcome] = {}

    def measure(cells: Sequence[Cell], seeds: range) -> dict[Cell, Ratios]:
        every = product(cells, (DEFAULTS, *RIVALS.values()), seeds)
        cases = {(*cell, scheduling, seed) for cell, scheduling, seed in every}
        known.update(outcomes([*cases - known.keys()]))
        return {cell: _ratios(known, cell, seeds) for cell in cells}

    found = measure(cells, range(seeds))
    worse = [
        cell for cell in cells if not all(NO_WORSE.met_by(r.mean) for r in found[cell].values())
    ]
    return found | measure(worse, range(seeds + FURTHER_SEEDS))


def _ratios(known: dict[Case, Outcome], cell: Cell, seeds: range) -> Ratios:
    ours, *theirs = (
        pooled(known[*cell, scheduling, seed] for seed in seeds)
        for scheduling in (DEFAULTS, *RIVALS.values())
    )
    return {
        rival: Outcome(*(one / other for one, other in zip(ours, base, strict=True)))
        for rival, base in zip(RIVALS, theirs, strict=True)
    }


def _summary(name: str, ratios: dict[Mix, float], target: AtMost) -> Figures:
    """Then each mix that misses the target, or else the nearest to doing so."""
    yield Figure(name, [*ratios.values()], "x", 2)
    worst, *others = sorted(ratios, key=ratios.__getitem__, reverse=True)
    for mix in (worst, *(mix for mix in others if not target.met_by(ratios[mix]))):
        yield Figure(f"    {mix}", [ratios[mix]], "x", 3, target)


def parts(model: str, spec: ModelSpec, rounds: int | None = None) -> Figures:
    """The defaults against themselves with one part off, seed by seed."""
    seeds = range(rounds or 3)

    def cases(mix: Mix, off: Sequence[str]) -> list[Case]:
        simulating, scheduling = without(off, Simulating(), DEFAULTS)
        return [(mix, simulating.routing, scheduling, seed) for seed in seeds]

    for traffic, ranks in product(PARTS_TRAFFIC, PARTS_SIZES):
        mix = Mix(ranks, *traffic)
        rivals = {name: off for name, off in LEFT_OUT.items() if ranks > 1 or name != "routing"}
        known = outcomes([case for off in ((), *rivals.values()) for case in cases(mix, off)])
        for figure in ("mean", "median"):
            ours = [getattr(known[case], figure) for case in cases(mix, ())]
            yield Figure(f"Simulated {figure} TTFT: {mix}", [1000 * t for t in ours], "ms", 0)
            for name, off in rivals.items():
                theirs = [getattr(known[case], figure) for case in cases(mix, off)]
                cuts = [100 * (1 - one / other) for one, other in zip(ours, theirs, strict=True)]
                yield Figure(f"  cut by {name}", cuts, "%", 0)


def budget(model: str, spec: ModelSpec) -> Figures:
    """The default token budget against the best pinned one."""
    pinned = {tokens: replace(DEFAULTS, max_step_tokens=tokens) for tokens in PINNED}
    ttfts, gaps = {}, []
    for mix in (mix for mix in mixes() if mix.is_plain and mix.ranks <= 64):
        known = outcomes([(mix, "balanced", one, 0) for one in (DEFAULTS, *pinned.values())])
        ours = known.pop((mix, "balanced", DEFAULTS, 0))
        best = min(known.values())
        ttfts[mix] = ours.mean / best.mean
        gaps.append(ours.gap / best.gap)
    yield from _summary("Simulated mean TTFT over the best pinned budget's", ttfts, AtMost(1.05))
    yield Figure("  the p99 token gap", gaps, "x", 2)
