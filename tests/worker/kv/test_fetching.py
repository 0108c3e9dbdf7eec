"""Two workers' ends of a fetch, on loopback. The test plays both schedulers."""

import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import pytest
from prometheus_client import Histogram

from headway.common.network import rpc
from headway.common.network.settings import Links
from headway.engine.emulated import EmptyCache
from headway.v1.transfer_pb2_grpc import add_TransferServicer_to_server
from headway.v1.worker_pb2 import CommandRequest, WorkerInfo
from headway.worker.kv import fetching, lending
from headway.worker.kv.sharing import Sharing
from headway.worker.settings import Storing

HASHES = [bytes([number]) * 32 for number in range(8)]


class Worker:
    """It is also its own link to its scheduler."""

    def __init__(self, folder=None):
        self.watchers, self._told = [], SimpleQueue()
        info = WorkerInfo(fingerprint={"block_size": 16})
        seconds = Histogram("seconds", "", registry=None)
        self.sharing = Sharing(self, info, Storing(folder), rpc.Network(Links()), seconds)
        self.sharing.transfers.attach(EmptyCache())
        for watcher in self.watchers:
            watcher(1)

    def tell(self, session, message):
        self._told.put(message)

    def told(self):
        return self._told.get(timeout=30)

    def command(self, **fields):
        self.sharing.on_command(CommandRequest(session=1, **fields))


@pytest.fixture
def peer():
    peer, server = Worker(), grpc.server(ThreadPoolExecutor(4))
    add_TransferServicer_to_server(peer.sharing.lending, server)
    peer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield peer
    server.stop(None).wait()


def find(peer, **hint):
    worker = Worker()
    worker.command(find={"id": 1, "hashes": HASHES, "hint": {"address": peer.address, **hint}})
    return worker


@pytest.mark.parametrize(("computing", "blocks"), [(True, 4), (False, 8)])
def test_a_wait_is_for_no_more_than_the_hint_names(peer, computing, blocks):
    worker = find(peer, tokens=64, computing=computing)
    inquiry = peer.told().inquiry
    peer.command(answer={"key": inquiry.key, "blocks": len(inquiry.hashes)})
    assert (inquiry.wait, worker.told().found.blocks) == (computing, blocks)


def test_a_peer_is_waited_for_once_but_asked_again_if_it_knew_nothing(peer, monkeypatch):
    worker = find(peer, tokens=128, computing=True)
    for blocks in (0, 8):
        peer.command(answer={"key": peer.told().inquiry.key, "blocks": blocks})
    assert worker.told().found.blocks == 8

    for module in (fetching, lending):
        monkeypatch.setattr(module, "WAIT_SECONDS", 1.2)
    began = time.monotonic()
    assert find(peer, tokens=128, computing=True).told().found.blocks == 0
    assert time.monotonic() - began < 2.4


def test_a_prefix_that_a_peer_has_partly_evicted_is_logged_once(peer, caplog):
    worker = Worker()
    lease = {"address": peer.address}
    worker.command(pull={"id": 1, "lease": lease, "hashes": HASHES, "block_ids": range(8)})
    key = peer.told().inquiry.key
    peer.command(offer={"id": 2, "key": key, "hashes": HASHES[:3], "block_ids": range(3)})
    ended = worker.told().transfer_ended
    assert (ended.blocks, ended.whole) == (3, False)
    assert caplog.text.count("evicted") == 1


def test_a_prefix_that_the_store_has_partly_evicted_is_logged_once(tmp_path, caplog):
    worker = Worker(str(tmp_path))
    worker.command(save={"id": 2, "hashes": HASHES[:3], "block_ids": range(3)})
    assert worker.told().transfer_ended.id == 2
    for id, blocks in enumerate((3, 8), 3):
        worker.command(pull={"id": id, "hashes": HASHES[:blocks], "block_ids": range(blocks)})
        assert worker.told().transfer_ended.blocks == 3
    assert caplog.text.count("evicted") == 1
