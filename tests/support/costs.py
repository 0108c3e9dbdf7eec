"""Teaches a scheduler's cost model what steps take."""

from headway.common.steps.cost import context, measure
from headway.scheduler.policy.cost.model import CostModel
from headway.v1.batch_pb2 import Demand, ForwardComplete
from headway.v1.exchange_pb2 import StepHeader


def step(cost, counts, start=0, gap=0.0, **group):
    """The result of a step in which each rank has so many tokens of one sequence."""
    headers = [StepHeader(tokens=count, context=context(start, count)) for count in counts]
    work = measure(dict(enumerate(headers)), 1, cost.expert_share)
    demand = {"prefilling_ranks": sum(count > 1 for count in counts)} | group
    seconds = cost.seconds(work)
    return ForwardComplete(
        ranks=len(counts), work=work, seconds=seconds, gap_seconds=gap, group_demand=demand
    )


def shapes(ranks):
    """Enough of them to tell all the costs apart. Each is `counts` and `start`."""
    for tokens, start in (1, 9), (4, 4000), (32, 0), (100, 9000), (1000, 0), (4000, 0), (2, 0):
        yield [tokens] * ranks, start
        yield [tokens] + [0] * (ranks - 1), start


def taught_model(cost, ranks=1, **group):
    model = CostModel(cost.expert_share)
    for counts, start in shapes(ranks):
        model.observe(step(cost, counts, start, **group), Demand())
    return model
