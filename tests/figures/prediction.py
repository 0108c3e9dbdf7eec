"""The simulator's error: it is fitted on runs of two real ranks, and predicts another."""

from dataclasses import replace
from statistics import fmean

from headway.bench.settings import Target, Traffic
from headway.bench.summary import summarize
from headway.models.spec import ModelSpec
from headway.scheduler.settings import Scheduling
from headway.simulator import fit, mesh
from headway.simulator.settings import Simulating
from headway.simulator.traffic import offering, replayed
from tests.figures.loads import at_once, latencies, measure
from tests.figures.report import AtMost, Figure, Figures
from tests.figures.served import served

LOADS = (0.3, 0.6, 0.85)  # Of the prompt tokens a second at which the mesh clears a burst.
ROUNDS = 2
TRAFFIC = Traffic(output_tokens="8")
KV_BLOCKS = 512


def prediction(model: str, spec: ModelSpec) -> Figures:
    """A run is predicted from the others of its round, which have other lengths and arrivals."""
    with served(model, "--ranks", "2", "--kv-blocks", str(KV_BLOCKS)) as real:
        target = Target(address=real.address)
        measure(target, at_once(2, 256, 4, 0))
        burst = measure(target, replace(TRAFFIC, workload="burst", burst_size=TRAFFIC.requests))
        capacity = summarize(burst).prompt_tokens_per_second
        runs = []
        for seed, load in enumerate(LOADS * ROUNDS):
            traffic = replace(TRAFFIC, seed=seed)
            rate, _ = offering(traffic, load * capacity)
            runs.append(measure(target, replace(traffic, rate=str(rate))))
    shape = Simulating(
        ranks=2, kv_blocks=KV_BLOCKS, layers=spec.layers, expert_share=spec.top_k / spec.experts
    )
    errors = []
    for first in range(0, len(runs), len(LOADS)):
        own = runs[first : first + len(LOADS)]
        for run in own:
            costs = fit.fit([other for other in own if other is not run], shape, Scheduling())
            samples = mesh.run(replayed(run), costs, Scheduling())
            ttft = fmean(sample.ttft or 0 for sample in samples)
            errors.append(100 * abs(ttft / latencies(run)[0].mean - 1))
    yield Figure("Simulator's error in mean TTFT", errors, "%", target=AtMost(20))
