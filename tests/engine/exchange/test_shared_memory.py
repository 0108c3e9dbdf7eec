"""The life of a segment, between ranks in this process."""

import gc
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from headway.engine.exchange import shared_memory
from headway.engine.exchange.channels import PeerChannels
from headway.engine.step import Step
from headway.models.loading.source import ModelConfig
from headway.ops.cpu import CpuOps
from headway.v1.batch_pb2 import Batch
from headway.v1.exchange_pb2 import StepHeader


@pytest.fixture
def mappings(monkeypatch):
    """A weak reference to each that is made."""
    made = []

    def noting(*arguments):
        memory = mmap.mmap(*arguments)
        made.append(weakref.ref(memory))
        return memory

    monkeypatch.setattr(shared_memory, "mmap", SimpleNamespace(mmap=noting))
    return made


def transports_of(model, ranks=2):
    spec = ModelConfig(model).spec
    return {rank: shared_memory.SharedExchange(spec, rank, CpuOps(1), 1) for rank in range(ranks)}


def run_epoch(transports, epoch, rank_0="completes"):
    """Of one step. `rank_0` says what becomes of that rank's."""

    def deliver(sender, peer, message):
        channels[peer].deliver(sender, message)

    def outboxes(rank):
        peers = transports.keys() - {rank}
        return {peer: SimpleNamespace(put=partial(deliver, rank, peer)) for peer in peers}

    def step(rank):
        fate = "completes" if rank else rank_0
        for number in (1, 2) if fate == "runs another" else (1,):
            transports[rank].begin(Step(Batch(), headers, number), channels[rank])
            if fate == "outlives the epoch":
                channels[rank].close("a link is lost")
            transports[rank].end(completed=fate != "breaks")

    headers = dict.fromkeys(transports, StepHeader(tokens=1))
    channels = {rank: PeerChannels(epoch, outboxes(rank)) for rank in transports}
    with ThreadPoolExecutor(len(transports)) as pool:
        list(pool.map(step, transports))
    return [channels.pop(rank) for rank in transports]


def ended(mappings):
    return [memory() is None for memory in mappings]


def test_ranks_that_completed_the_same_step_keep_their_segment(tiny_model, mappings):
    transports = transports_of(tiny_model, 3)
    for epoch in (1, 2, 3):
        for channels in run_epoch(transports, epoch):
            channels.close("experts have moved")
    assert ended(mappings) == [False] * 3


@pytest.mark.parametrize("rank_0", ["breaks", "outlives the epoch", "runs another"])
def test_after_any_other_step_a_new_segment_ends_the_last(tiny_model, mappings, rank_0):
    transports = transports_of(tiny_model)
    for epoch in (1, 2, 3):
        run_epoch(transports, epoch, rank_0)
    assert ended(mappings) == [True] * 4 + [False] * 2


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_rank_that_may_only_be_frozen_is_left_with_the_old_segment(
    tiny_model, mappings, is_replaced
):
    transports = transports_of(tiny_model, 3)
    run_epoch(transports, 1)
    frozen = transports.pop(2)
    if is_replaced:
        transports[2] = transports_of(tiny_model, 3)[2]
    run_epoch(transports, 2)
    assert sorted(ended(mappings[:3])) == [False, True, True]
    assert ended(mappings[3:]) == [False] * len(transports)
    del frozen


def test_a_rank_that_returns_from_an_older_epoch_keeps_no_segment(tiny_model, mappings):
    transports = transports_of(tiny_model)
    run_epoch(transports, 1)
    run_epoch(transports | {1: transports_of(tiny_model)[1]}, 2)
    run_epoch(transports, 3)
    assert len(mappings) == 6


def test_a_mapping_does_not_end_with_its_tensors_inside_paddles_lock(tiny_model, mappings):
    transports = transports_of(tiny_model)
    run_epoch(transports, 1)
    exchanges = [weakref.ref(transport) for transport in transports.values()]
    transports.clear()
    gc.collect()
    assert [exchange() for exchange in exchanges] == [None, None]
    assert [memory().closed for memory in mappings] == [False, False]


def test_whoever_keeps_the_channels_of_an_old_epoch_keeps_no_mapping(tiny_model, mappings):
    """As the watchdog does between two checks."""
    transports, kept = transports_of(tiny_model), []
    for epoch in (1, 2):
        kept += run_epoch(transports, epoch, "breaks")
    assert ended(mappings) == [True] * 2 + [False] * 2
