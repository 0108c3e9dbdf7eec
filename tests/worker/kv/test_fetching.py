"""Two workers' ends of a fetch, on loopback. The test plays both schedulers."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import grpc
import pytest
from prometheus_client import Histogram

from headway.common.network import rpc
from headway.common.network.settings import Links
from headway.v1.transfer_pb2_grpc import add_TransferServicer_to_server
from headway.v1.worker_pb2 import AttachResponse, CommandRequest, WorkerInfo
from headway.worker.kv import fetching, lending
from headway.worker.kv.sharing import Sharing
from headway.worker.kv.transfers import Transfer
from headway.worker.scheduler_link import SchedulerLink
from headway.worker.settings import Storing
from tests.support.cluster import wait_until

HASHES = [bytes([number]) * 32 for number in range(8)]


class Pool(bytearray):
    """It has one layer, and a block is one byte."""

    layers, block_bytes, layer_bytes = 1, 1, (1,)

    def read(self, layer, blocks):
        return bytes(self[block] for block in blocks)

    def write(self, layer, blocks, data):
        for block, value in zip(blocks, data, strict=True):
            self[block] = value

    def blocks_of(self, slot):
        return [slot]


class Worker:
    def __init__(self, folder=None, contents=bytes(8), block_size=16):
        self.scheduler, self.messages = SchedulerLink(), SimpleQueue()
        info = WorkerInfo(fingerprint={"block_size": block_size})
        seconds = Histogram("seconds", "", registry=None)
        self.sharing = Sharing(self.scheduler, info, Storing(folder), rpc.Network(Links()), seconds)
        pools = {name: Pool(contents) for name in ("full", "windowed", "recurrent")}
        self.kv = SimpleNamespace(**pools)
        self.sharing.attach(self.kv)
        self.scheduler.put(AttachResponse(session_began=1))
        self.scheduler.stream = self.messages

    def told(self):
        return self.messages.get(timeout=30)

    def command(self, **fields):
        self.sharing.on_command(CommandRequest(session=1, **fields))

    def start(self, id, blocks, **fields):
        self.command(start_transfer={"id": id, "blocks": {"ids": range(blocks)}, **fields})


@pytest.fixture
def peer():
    peer, server = Worker(contents=b"abcdefgh"), grpc.server(ThreadPoolExecutor(4))
    add_TransferServicer_to_server(peer.sharing.lending, server)
    peer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    peer.lease = {"lease": {"address": peer.address, "key": b"key"}}
    server.start()
    yield peer
    server.stop(None).wait()


def find(peer, worker=None, **hint):
    worker = worker or Worker()
    worker.command(find={"id": 1, "hashes": HASHES, "hint": {"address": peer.address, **hint}})
    return worker


def fetch_prefix(peer, **fetch):
    """Returns the worker, and the id of the inquiry that the peer's scheduler has got."""
    worker = Worker()
    worker.start(1, 8, hashes=HASHES, fetch={"source": {"peer": peer.address}, **fetch})
    return worker, peer.told().inquiry.id


@pytest.mark.parametrize(("computing", "blocks"), [(True, 4), (False, 8)])
def test_a_wait_is_for_no_more_than_the_hint_names(peer, computing, blocks):
    worker = find(peer, tokens=64, computing=computing)
    inquiry = peer.told().inquiry
    peer.command(answer={"id": inquiry.id, "blocks": len(inquiry.find.hashes)})
    found = worker.told().found
    assert (inquiry.find.wait, found.blocks, found.source.peer) == (computing, blocks, peer.address)


def test_a_peer_is_waited_for_once_but_asked_again_if_it_knew_nothing(peer, monkeypatch):
    worker = find(peer, tokens=128, computing=True)
    for blocks in (0, 8):
        peer.command(answer={"id": peer.told().inquiry.id, "blocks": blocks})
    assert worker.told().found.blocks == 8

    for module in (fetching, lending):
        monkeypatch.setattr(module, "WAIT_SECONDS", 1.2)
    assert find(peer, tokens=128, computing=True).told().found.blocks == 0
    assert peer.messages.qsize() == 1


def test_a_peer_that_loses_its_session_keeps_nobody_waiting_and_ends_its_leases(peer):
    peer.start(7, 8, lease=b"key")
    worker = find(peer, tokens=128, computing=True)
    peer.told()
    peer.scheduler.detach()
    found = worker.told().found
    assert (found.blocks, found.peer_failed) == (0, False)
    peer.start(8, 8, lease=b"key")
    worker.start(1, 8, fetch={"source": peer.lease})
    assert not worker.told().transfer_ended.received_bytes


def test_a_peer_with_another_fingerprint_is_refused(peer, caplog):
    assert find(peer, Worker(block_size=8), tokens=64).told().found.peer_failed
    assert "the ranks differ" in caplog.text


def test_a_lease_is_fetched_once_with_its_window_and_state_but_not_the_skipped_blocks(peer, caplog):
    worker = Worker()
    blocks = {"ids": [4, 3, 2], "window_ids": [1, 0], "state_slot": 0}
    peer.command(start_transfer={"id": 7, "blocks": blocks, "lease": b"key"})
    blocks = {"ids": [0, 1], "window_ids": [2, 3], "state_slot": 4}
    order = {"id": 1, "blocks": blocks, "fetch": {"source": peer.lease, "skipped_blocks": 1}}
    worker.command(start_transfer=order)
    ended = worker.told().transfer_ended
    assert (ended.whole, ended.received_bytes, peer.told().transfer_ended.id) == (True, 5, 7)
    assert [pool.strip(b"\0") for pool in vars(worker.kv).values()] == [b"dc", b"ba", b"a"]

    worker.command(start_transfer=order)
    assert not worker.told().transfer_ended.whole
    assert caplog.text.count("the lease has ended") == 1


def test_a_lease_that_has_been_aborted_is_refused_with_no_wait(peer, monkeypatch, caplog):
    monkeypatch.setattr(lending, "ANSWER_SECONDS", 60)
    peer.start(7, 8, lease=b"key")
    peer.command(abort_transfer=7)
    worker = Worker()
    worker.start(1, 8, fetch={"source": peer.lease})
    assert not worker.told().transfer_ended.received_bytes
    assert "the lease has ended" in caplog.text


def test_a_fetch_may_overtake_its_lease(peer):
    worker = Worker()
    worker.start(1, 8, fetch={"source": peer.lease})
    wait_until(lambda: peer.sharing.lending._answers)
    peer.start(7, 8, lease=b"key")
    assert worker.told().transfer_ended.whole


def test_a_fetch_ends_at_its_limit(peer, caplog):
    worker, _ = fetch_prefix(peer, limit_seconds=0.5)
    assert not worker.told().transfer_ended.whole
    assert caplog.text.count("failed") == caplog.text.count("it took over 0.5 s") == 1


def test_blocks_that_nobody_waits_for_are_given_back(peer):
    peer.start(2, 8, lend=99)
    assert peer.told().transfer_ended.id == 2


@pytest.mark.parametrize("end", ["sender", "receiver"])
def test_no_block_is_touched_once_its_transfer_has_ended(peer, end, monkeypatch):
    monkeypatch.setattr(lending, "CHUNK_BYTES", 1)
    worker, inquiry = fetch_prefix(peer)
    aborted, method = (peer, "read") if end == "sender" else (worker, "write")
    touch, touched = getattr(Transfer, method), SimpleQueue()

    def abort_before_the_fourth(transfer, *arguments):
        if touched.qsize() == 3:
            aborted.command(abort_transfer=1)
        try:
            return touch(transfer, *arguments)
        finally:
            touched.put(None)

    monkeypatch.setattr(Transfer, method, abort_before_the_fourth)
    peer.start(1, 8, lend=inquiry)
    assert worker.told().transfer_ended.leading_blocks == 3
    wait_until(lambda: touched.qsize() > 3)
    assert worker.kv.full.strip(b"\0") == b"abc"


def test_a_prefix_that_a_peer_has_partly_evicted_is_logged_once(peer, caplog):
    worker, inquiry = fetch_prefix(peer)
    peer.start(2, 3, lend=inquiry)
    assert worker.told().transfer_ended.leading_blocks == 3
    assert caplog.text.count("evicted") == 1


def test_a_prefix_that_the_store_has_partly_evicted_is_logged_once(tmp_path, caplog):
    worker, disk = Worker(str(tmp_path)), {"source": {"disk": True}}
    worker.start(2, 3, hashes=HASHES[:3], save=True)
    assert worker.told().transfer_ended.id == 2
    worker.start(3, 3, hashes=HASHES[:3], fetch=disk)
    assert worker.told().transfer_ended.whole
    worker.start(4, 8, hashes=HASHES, fetch=disk)
    assert worker.told().transfer_ended.leading_blocks == 3
    assert caplog.text.count("evicted") == 1
