"""The life of a segment, between two ranks in this process."""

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


def pair(model):
    spec = ModelConfig(model).spec
    return [shared_memory.SharedExchange(spec, rank, CpuOps(1), 1) for rank in range(2)]


def begin_epoch(transports, epoch):
    def deliver(sender, message):
        channels[1 - sender].deliver(sender, message)

    def step(rank):
        transports[rank].begin(
            Step(Batch(), dict.fromkeys((0, 1), StepHeader(tokens=1))), channels[rank]
        )
        transports[rank].end()

    outboxes = [SimpleNamespace(put=partial(deliver, rank)) for rank in range(2)]
    channels = [PeerChannels(epoch, {1 - rank: outboxes[rank]}) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(step, range(2)))
    return [channels.pop(), channels.pop()]


def test_a_new_epoch_ends_the_mappings_of_the_last(tiny_model, mappings):
    transports = pair(tiny_model)
    for epoch in (1, 2, 3):
        begin_epoch(transports, epoch)
    assert [memory() is None for memory in mappings] == [True] * 4 + [False] * 2


def test_a_mapping_does_not_end_with_its_tensors_inside_paddles_lock(tiny_model, mappings):
    transports = pair(tiny_model)
    begin_epoch(transports, 1)
    exchanges = [weakref.ref(transport) for transport in transports]
    transports.clear()
    gc.collect()
    assert [exchange() for exchange in exchanges] == [None, None]
    assert [memory().closed for memory in mappings] == [False, False]


def test_whoever_keeps_the_channels_of_an_old_epoch_keeps_no_mapping(tiny_model, mappings):
    """As the watchdog does between two checks."""
    transports, kept = pair(tiny_model), []
    for epoch in (1, 2):
        kept += begin_epoch(transports, epoch)
    assert [memory() is None for memory in mappings] == [True] * 2 + [False] * 2
