"""Two workers' ends of a fetch, on loopback. The test plays both schedulers."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from types import SimpleNamespace

import grpc
import pytest
from prometheus_client import Histogram

from headway.common.network import rpc
from headway.common.network.settings import Links
from headway.v1.transfer_pb2_grpc import add_TransferServicer_to_server
from headway.v1.worker_pb2 import AttachResponse, CommandRequest, WorkerInfo
from headway.worker.kv import fetching, lending, transfers
from headway.worker.kv.sharing import Sharing
from headway.worker.kv.transfers import Transfer
from headway.worker.scheduler_link import SchedulerLink
from headway.worker.settings import Storing
from tests.support.cluster import wait_until
from tests.support.listening import bound_socket, listening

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


class LayeredPool:
    """Eight blocks, in layers of different sizes. Without a seed, they are zeros."""

    def __init__(self, layer_bytes, seed=None):
        self.layers, self.layer_bytes = len(layer_bytes), layer_bytes
        self.block_bytes = sum(layer_bytes)
        fill = bytes if seed is None else random.Random(seed).randbytes
        self.blocks = [[*map(fill, layer_bytes)] for _ in range(8)]

    def read(self, layer, blocks):
        return b"".join(self.blocks[block][layer] for block in blocks)

    def write(self, layer, blocks, data):
        size = self.layer_bytes[layer]
        assert len(data) == len(blocks) * size
        for index, block in enumerate(blocks):
            self.blocks[block][layer] = data[index * size : (index + 1) * size]

    def blocks_of(self, slot):
        return [2 * slot, 2 * slot + 1]


class Worker:
    def __init__(self, folder=None, contents=bytes(8), block_size=16, sockets=None, pools=None):
        self.scheduler, self.messages = SchedulerLink(), SimpleQueue()
        info = WorkerInfo(fingerprint={"block_size": block_size})
        seconds = Histogram("seconds", "", registry=None)
        network, self.sockets = rpc.Network(Links()), sockets
        self.sharing = Sharing(self.scheduler, info, Storing(folder), network, sockets, seconds)
        pools = pools or {name: Pool(contents) for name in ("full", "windowed", "recurrent")}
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


@contextmanager
def serving(peer, calls=4):
    server = grpc.server(ThreadPoolExecutor(calls))
    add_TransferServicer_to_server(peer.sharing.lending, server)
    peer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    peer.lease = {"lease": {"address": peer.address, "key": b"key"}}
    server.start()
    try:
        yield peer
    finally:
        server.stop(None).wait()


@pytest.fixture
def peer():
    with serving(Worker(contents=b"abcdefgh")) as peer:
        yield peer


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
    monkeypatch.setattr(transfers, "CHUNK_BYTES", 1)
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


# A chunk has three full blocks, or two windowed ones. A recurrent block is larger than a chunk.
LAYER_BYTES = {"full": (200_000, 100_001), "windowed": (400_000,), "recurrent": (7, 1 << 20)}
LENT = {"ids": [7, 6, 5, 4, 3, 2, 1, 0], "window_ids": [5, 1, 3], "state_slot": 1}
FETCHED = {"ids": range(8), "window_ids": range(3), "state_slot": 0}


class HandOff(ExitStack):
    """Each end has one thread for fetches, so one that is not freed holds up the next."""

    def __init__(self, lender_listens=True, fetcher_listens=True):
        super().__init__()
        self.lender = self.enter_context(serving(self._worker(lender_listens, True), calls=1))
        self.fetcher = self._worker(fetcher_listens, False)

    def _worker(self, listens, is_filled):
        sockets = self.enter_context(listening()) if listens else None
        pools = {
            name: LayeredPool(sizes, name if is_filled else None)
            for name, sizes in LAYER_BYTES.items()
        }
        return Worker(sockets=sockets, pools=pools)

    def start(self, lent=LENT, fetched=FETCHED):
        for name, sizes in LAYER_BYTES.items():
            getattr(self.fetcher.kv, name).blocks = LayeredPool(sizes).blocks
        self.lender.command(start_transfer={"id": 1, "blocks": lent, "lease": b"key"})
        fetch = {"source": self.lender.lease}
        self.fetcher.command(start_transfer={"id": 1, "blocks": fetched, "fetch": fetch})

    def ended(self):
        """The fetcher's report, once both ends have given their blocks back."""
        assert self.lender.told().transfer_ended.id == 1
        return self.fetcher.told().transfer_ended

    def arrived(self):
        """For each pool, the lender's block that each written block equals. None is for neither."""
        return [
            [
                theirs.blocks.index(block) if block in theirs.blocks else None
                for block in getattr(self.fetcher.kv, name).blocks
                if any(layer != bytes(len(layer)) for layer in block)
            ]
            for name, theirs in vars(self.lender.kv).items()
        ]

    def run_whole(self):
        self.start()
        assert self.ended().whole
        assert self.arrived() == [LENT["ids"], LENT["window_ids"], [2, 3]]


@pytest.fixture
def carried(monkeypatch):
    """What the lender's gRPC messages have held."""
    carried, fetch = SimpleNamespace(invitations=0, bytes=0), lending.Lending.Fetch

    def noting(*arguments):
        for response in fetch(*arguments):
            carried.invitations += response.HasField("invitation")
            carried.bytes += sum(map(len, response.layers))
            yield response

    monkeypatch.setattr(lending.Lending, "Fetch", noting)
    return carried


@pytest.fixture
def hand_off(carried, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_FETCHES", 1)
    monkeypatch.setattr(lending, "DIAL_SECONDS", 60)
    with HandOff() as hand_off:
        yield hand_off


def bytes_of(full, windowed=0, recurrent=0):
    counts = zip((full, windowed, recurrent), LAYER_BYTES.values(), strict=True)
    return sum(count * sum(sizes) for count, sizes in counts)


def test_a_large_fetch_goes_by_a_socket_in_every_pool(hand_off, carried):
    hand_off.run_whole()
    assert (carried.invitations, carried.bytes) == (1, 0)


@pytest.mark.parametrize(("blocks", "by_grpc"), [(3, bytes_of(3)), (4, 0)])
def test_a_fetch_of_one_chunk_goes_by_grpc(hand_off, carried, blocks, by_grpc):
    hand_off.start({"ids": range(blocks)}, {"ids": range(blocks)})
    ended = hand_off.ended()
    assert (ended.whole, ended.received_bytes) == (True, bytes_of(blocks))
    assert hand_off.arrived() == [[*range(blocks)], [], []]
    assert (carried.invitations, carried.bytes) == (not by_grpc, by_grpc)


@pytest.mark.parametrize("listens", [(True, False), (False, True), (False, False)], ids=str)
def test_a_fetch_goes_by_grpc_unless_both_workers_have_sockets(carried, listens):
    with HandOff(*listens) as hand_off:
        hand_off.run_whole()
    assert (carried.invitations, carried.bytes) == (0, bytes_of(8, 3, 2))


@pytest.mark.parametrize(("seconds", "dials"), [(fetching.BLOCKED_SECONDS, 1), (0, 2)])
def test_an_unreachable_port_costs_no_fetch_and_is_left_alone_for_a_while(
    hand_off, carried, monkeypatch, caplog, seconds, dials
):
    monkeypatch.setattr(lending, "DIAL_SECONDS", 0.1)
    monkeypatch.setattr(fetching, "BLOCKED_SECONDS", seconds)
    with bound_socket() as refusing:
        hand_off.lender.sockets.port = refusing.getsockname()[1]
        for _ in range(2):
            hand_off.run_whole()
    assert (carried.invitations, carried.bytes) == (dials, 2 * bytes_of(8, 3, 2))
    assert caplog.text.count("(--exchange-port) cannot be reached") == dials


def test_a_prefix_that_is_shorter_than_was_asked_for_comes_by_a_socket_too(hand_off, carried):
    hand_off.start({"ids": range(5)}, {"ids": range(8)})
    ended = hand_off.ended()
    assert (ended.whole, ended.leading_blocks, carried.bytes) == (False, 5, 0)
    assert hand_off.arrived() == [[*range(5)], [], []]


def test_more_blocks_than_were_asked_for_are_not_read_from_a_socket(hand_off, caplog):
    hand_off.start({"ids": range(8)}, {"ids": range(5)})
    assert not hand_off.ended().received_bytes
    assert "other blocks came than were asked for" in caplog.text


def interrupt_second_chunk(monkeypatch, sent_bytes, interruption):
    """The lender's socket takes so many bytes of it, and is then given to `interruption`."""
    send = lending._send

    def send_once(transfer, connection):
        monkeypatch.setattr(lending, "_send", send)
        chunks = []

        def sendall(data):
            chunks.append(data)
            if len(chunks) == 2:
                connection.sendall(data[:sent_bytes])
                interruption(connection)
                data = data[sent_bytes:]
            connection.sendall(data)

        return send(transfer, SimpleNamespace(sendall=sendall))

    monkeypatch.setattr(lending, "_send", send_once)


@pytest.mark.parametrize("sent_bytes", [0, 1, 3 * 200_000, bytes_of(3) - 1])
def test_a_socket_that_closes_early_leaves_only_whole_blocks(
    hand_off, carried, monkeypatch, caplog, sent_bytes
):
    interrupt_second_chunk(monkeypatch, sent_bytes, lambda end: end.shutdown(socket.SHUT_WR))
    hand_off.start()
    ended = hand_off.ended()
    assert (ended.whole, ended.leading_blocks, ended.received_bytes) == (False, 3, bytes_of(3))
    assert hand_off.arrived() == [[7, 6, 5], [], []]
    assert caplog.text.count("failed") == caplog.text.count("its socket closed early") == 1

    hand_off.run_whole()
    assert (carried.invitations, carried.bytes) == (2, 0)


@pytest.mark.parametrize("aborted", ["lender", "fetcher"])
def test_an_abort_frees_both_ends_of_a_socket_that_has_stalled(hand_off, monkeypatch, aborted):
    stalled = threading.Event()

    def stall(connection):
        """Like a send to a peer that takes nothing, it lasts until either end hangs up."""
        stalled.set()
        connection.recv(1)

    interrupt_second_chunk(monkeypatch, 1, stall)
    hand_off.start()
    wait_until(lambda: stalled.is_set() and hand_off.arrived()[0] == [7, 6, 5])
    getattr(hand_off, aborted).command(abort_transfer=1)
    ended = hand_off.ended()
    assert (ended.whole, ended.leading_blocks) == (False, 3)
    assert hand_off.arrived() == [[7, 6, 5], [], []]
    hand_off.run_whole()
