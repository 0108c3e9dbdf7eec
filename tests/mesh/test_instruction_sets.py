"""Ranks on different processors form one group under the defaults, and give the bits of one."""

import sys

import pytest

from headway.ops import cpu_modules
from tests.support.cluster import HEADWAY
from tests.support.workload import alone, random_requests, together

WITHOUT_DOTS = """
from headway import cli
from headway.ops import cpu_modules

cpu_modules.load().use_dots(False)
cli.main()
"""
BEST = cpu_modules.resolve()
OTHER = {"avx512": "avx2", "avx2": cpu_modules.instruction_sets()[0]}.get(BEST, BEST)


def mixed_group(cluster, model, *flags):
    """The best set, the same without dot products, and the other x86 set if there is one."""
    peers = ",".join(cluster.address() for _ in range(3))
    plain = (sys.executable, "-c", WITHOUT_DOTS)
    workers = [
        cluster.worker(model, rank, peers, "--cpu-isa", isa, *flags, program=program)
        for rank, (isa, program) in enumerate([(BEST, HEADWAY), (BEST, plain), (OTHER, HEADWAY)])
    ]
    return cluster.router(model, [cluster.scheduler(worker) for worker in workers])


def assert_every_rank_gives(front, requests, expected):
    assert together([front.wait_ready(3).client], requests * 2, spread=0) == expected * 2
    assert all(front.series("prefill_tokens_total"))


def test_with_16_bit_weights(cluster, tiny_model, workload):
    assert_every_rank_gives(mixed_group(cluster, tiny_model), *workload)


@pytest.mark.slow
def test_with_quantised_weights(cluster, tiny_model):
    one = cluster.serve(tiny_model, "--ranks", 1, "--quantize", "int4", "--no-prefix-cache")
    three = mixed_group(cluster, tiny_model, "--quantize", "int4")
    requests = random_requests(21)
    assert_every_rank_gives(three, requests, alone(one.wait_ready().client, requests))
