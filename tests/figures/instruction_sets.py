"""One MoE layer of the model on each instruction set of this processor, in turns."""

import numpy as np

from headway.common.errors import HeadwayError
from headway.common.host.resources import cpu_quota
from headway.engine.hardware import runtime
from headway.engine.settings import Compute
from headway.ops import cpu_modules
from headway.ops.precision import PRECISIONS
from headway.ops.quantised_oracle import QuantisedOracle
from tests.figures.layer import Layer, Model, Plan, checked_output, random_batch, random_weights
from tests.figures.report import Figure, ratios

ROUNDS = 5
CALLS = {1: 40, 256: 4}  # In one sample, by the tokens of the batch.
COPIES = 4


def layer(name, spec):
    if not spec.experts:
        raise HeadwayError(f"the benchmark 'layer' needs a model with experts, and {name} has none")
    runtime.start_paddle(Compute(), cpu_quota())
    from headway.ops.checks.known_answers import driver_for
    from headway.ops.cpu import CpuOps

    model = Model(name, spec.hidden_size, spec.expert_size, spec.experts, spec.top_k)
    rng = np.random.default_rng(0)
    stacks = random_weights(rng, model)
    best, *others = cpu_modules.instruction_sets()
    for precision in PRECISIONS:
        layers = {}
        for isa in (best, *others):
            driver = driver_for(CpuOps(cpu_quota(), isa, precision), as_experts=True)
            layers[isa] = Layer(driver, model, *stacks, COPIES)
        for tokens, calls in CALLS.items():
            batch = random_batch(rng, model, tokens)
            for one in layers.values():
                checked_output(one, *batch, *stacks, QuantisedOracle(precision))
            plan = Plan(copies=COPIES, calls=calls, samples=1)
            milliseconds = {isa: [] for isa in layers}
            for _ in range(ROUNDS):
                for isa, one in layers.items():
                    milliseconds[isa].append(1000 * one.seconds(plan))
            yield Figure(
                f"A layer, {precision}, {tokens} tokens, {best}", milliseconds[best], "ms", 2
            )
            for isa in others:
                slower = ratios(milliseconds[isa], milliseconds[best])
                yield Figure(f"  {isa}, as a multiple of that", slower, "x", 2)
