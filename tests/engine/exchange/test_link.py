"""Frames on a link. The test holds the socket's other end, and so can send any bytes."""

import fcntl
import socket
import struct
import termios
import threading
from concurrent.futures import Future
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from headway.ops import cpu_modules
from tests.support import cluster
from tests.support.links import tcp_pair

module = cpu_modules.load()

HEADER = struct.Struct("<3Q")
ARRAY, TOKENS, RESULTS, INPUTS, COLUMNS = range(1, 6)
MOST_QUEUED = 8 << 30
PATIENCE = 30
UNTOUCHED = 0xA5
WIDTH, TOP_K, EXPERTS = 3, 2, 4  # Rank 0 has places 0 to 3, and rank 1 the next four.
ROW_BYTES, TOKEN_BYTES = 4 * WIDTH, 4 * (TOP_K + WIDTH)
PLAIN = module.NarrowRows("bfloat16", False, WIDTH)


def frame(payload, epoch=1, kind=ARRAY, size=None):
    return HEADER.pack(epoch, kind, len(payload) if size is None else size) + payload


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def wait_until(condition):
    cluster.wait_until(condition, patience=PATIENCE, pause=0.001)


def in_thread(task, *arguments):
    """A wait that never ends fails its test, and does not keep the process alive."""

    def run():
        try:
            future.set_result(task(*arguments))
        except Exception as error:
            future.set_exception(error)

    future = Future()
    threading.Thread(target=run, daemon=True).start()
    return future


class Guarded:
    """An array in the middle of memory that nothing may write."""

    def __init__(self, *shape, dtype=np.float32):
        self._memory = np.full(np.prod(shape) * np.dtype(dtype).itemsize + 512, UNTOUCHED, np.uint8)
        self.array = self._memory[256:-256].view(dtype).reshape(shape)

    def is_kept_to(self):
        return {*self._memory[:256], *self._memory[-256:]} == {UNTOUCHED}

    def is_untouched(self):
        return (self._memory == UNTOUCHED).all()


class End(ExitStack):
    """A link in epoch 1."""

    def __init__(self, near, pumps=True):
        super().__init__()
        self.near = self.enter_context(near)
        self.link = module.Link(near.fileno())
        self.link.set_epoch(1)
        self.callback(self.link.close)
        self.cause = in_thread(self.link.pump) if pumps else None

    def receive(self, size, epoch=1):
        target = Guarded(size, dtype=np.uint8)
        self.link.receive(epoch, target.array)
        assert target.is_kept_to()
        return target.array.tobytes()


class Tap(End):
    """And the socket at its far end."""

    def __init__(self, pair, pumps=True):
        near, self.far = pair()
        super().__init__(near, pumps)
        self.enter_context(self.far).settimeout(PATIENCE)

    def feed(self, data):
        """Returns once a waiting reader has taken it all, and has gone back to sleep."""
        self.far.sendall(data)
        queues = (self.far, termios.TIOCOUTQ), (self.near, termios.FIONREAD)
        wait_until(lambda: not any(any(fcntl.ioctl(*queue, bytes(4))) for queue in queues))
        wait_until(lambda: self.link.is_waiting)

    def sent(self):
        """Closes the link, and returns every byte that it has sent."""
        self.link.close()
        with self.far.makefile("rb") as stream:
            return stream.read()


@pytest.fixture(params=[socket.socketpair, tcp_pair], ids=["unix", "tcp"])
def pair(request):
    return request.param


@pytest.fixture
def tap(pair):
    with Tap(pair) as tap:
        yield tap


def dispatch_on(link, rank=0, own_rows=2, peer_rows=2):
    peers = [(link, 1 - rank, peer_rows)]
    return module.Dispatch(1, peers, rank, EXPERTS, WIDTH, TOP_K, own_rows, turns=1)


def numbered(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def test_a_frame_is_its_epoch_kind_and_size_and_then_its_bytes(tap):
    tap.link.send(7, np.arange(5, dtype=np.uint8))
    assert tap.sent() == frame(bytes(range(5)), epoch=7)


def test_frames_that_come_a_byte_at_a_time_arrive_whole(tap):
    payloads = [noise(5), b"", noise(9, seed=1)]
    received = in_thread(lambda: [tap.receive(len(payload)) for payload in payloads])
    stream = b"".join(map(frame, payloads))
    for byte in stream[:-1]:
        tap.feed(bytes([byte]))
    assert not received.done()
    tap.far.sendall(stream[-1:])
    assert received.result(PATIENCE) == payloads


@pytest.mark.parametrize("before_the_edge", [0, 1, 8, 23, 24, 25])
def test_a_header_may_lie_across_two_of_the_links_buffers(tap, before_the_edge):
    payloads = [noise((256 << 10) - HEADER.size - before_the_edge), noise(600_001, seed=1), b"end"]
    tap.far.sendall(b"".join(map(frame, payloads)))
    assert [tap.receive(len(payload)) for payload in payloads] == payloads


def test_frames_of_other_epochs_are_skipped_whatever_they_hold(tap):
    tap.link.set_epoch(5)
    lookalike = frame(b"fake", epoch=5)
    others = frame(lookalike, 4) + frame(b"", 0, kind=99) + frame(noise(700_000), 5 + 2**32, TOKENS)
    tap.far.sendall(others + frame(b"real", 5) + others + frame(b"next", 5))
    assert [tap.receive(4, epoch=5) for _ in range(2)] == [b"real", b"next"]


@pytest.mark.parametrize("cut", [0, 1, 8, 20, 23, 24, 25, 50])
@pytest.mark.parametrize("epoch", [1, 9], ids=["due", "being skipped"])
def test_the_next_epoch_reads_on_from_the_middle_of_a_frame(tap, epoch, cut):
    stale = frame(frame(b"fake", epoch=2), epoch)
    ended = in_thread(tap.receive, len(stale) - HEADER.size)
    tap.feed(stale[:cut])
    tap.link.set_epoch(2)
    with pytest.raises(ConnectionAbortedError, match="the epoch has ended"):
        ended.result(PATIENCE)
    tap.far.sendall(stale[cut:] + frame(b"real", epoch=2))
    assert tap.receive(4, epoch=2) == b"real"


def test_a_frame_that_has_arrived_is_not_read_once_its_epoch_has_ended(tap):
    tap.far.sendall(frame(b"one") + frame(b"two"))
    assert tap.receive(3) == b"one"
    tap.link.set_epoch(0)
    with pytest.raises(ConnectionAbortedError, match="the epoch has ended"):
        tap.receive(3)


@pytest.mark.parametrize(
    "wrong",
    [
        *({"size": size} for size in (0, 15, 17, 2**32 + 16, 2**63, 2**63 + 16, 2**64 - 1)),
        *({"kind": kind} for kind in (0, TOKENS, 2**32 + ARRAY)),
        *({"epoch": 2, "size": size} for size in (MOST_QUEUED + 1, 2**64 - 1)),
    ],
    ids=str,
)
def test_a_wrong_frame_ends_the_link_and_writes_nothing(tap, wrong):
    target = Guarded(16, dtype=np.uint8)
    tap.far.sendall(frame(noise(16), **wrong) + frame(noise(16)) * 20)
    with pytest.raises(ConnectionError, match="wrong kind or size") as raised:
        tap.link.receive(1, target.array)
    assert raised.type is ConnectionError
    assert "wrong kind or size" in tap.cause.result(PATIENCE)
    assert tap.far.recv(1) == b""
    with pytest.raises(ConnectionAbortedError, match="has failed"):
        tap.link.receive(1, target.array)
    assert target.is_untouched()


@pytest.mark.parametrize("cut", [0, 1, 23, 24, 39])
def test_a_close_in_the_middle_of_a_frame_aborts_it_but_not_those_before(tap, cut):
    tap.far.sendall(frame(b"whole") + frame(noise(16))[:cut])
    tap.far.close()
    assert tap.cause.result(PATIENCE) == "it is closed"
    assert tap.receive(5) == b"whole"
    with pytest.raises(ConnectionAbortedError, match="it is closed"):
        tap.receive(16)


@pytest.mark.parametrize("pumps", [True, False], ids=["pumped", "moved by the readers"])
def test_two_ends_may_both_send_much_before_either_reads(pair, pumps):
    arrays = [np.frombuffer(bytearray(noise(24 << 20, seed)), np.uint8) for seed in range(2)]
    near, far = pair()
    with End(near, pumps) as one, End(far, pumps) as other:
        for end, array in zip((one, other), arrays, strict=True):
            in_thread(end.link.send, 1, array).result(PATIENCE)

        def receive_and_stay(end, received):
            received.set_result(end.receive(24 << 20))
            end.receive(1)  # With no pump, only a wait sends what is left.

        received = [Future(), Future()]
        for end, future in zip((other, one), received, strict=True):
            in_thread(receive_and_stay, end, future)
        for future, array in zip(received, arrays, strict=True):
            assert np.array_equal(np.frombuffer(future.result(PATIENCE), np.uint8), array)


def test_the_pump_moves_bytes_both_ways_while_nobody_waits(tap):
    payload = noise(24 << 20)
    tap.link.send(1, np.frombuffer(bytearray(payload), np.uint8))
    tap.far.sendall(frame(payload))
    with tap.far.makefile("rb") as stream:
        is_whole = stream.read(HEADER.size + len(payload)) == frame(payload)
    assert is_whole


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (lambda tap: tap.link.set_epoch(2), "the epoch has ended"),
        (lambda tap: tap.link.set_epoch(0), "the epoch has ended"),
        (lambda tap: tap.link.close(), "it is closed"),
        (lambda tap: tap.far.close(), "it is closed"),
    ],
    ids=["the next epoch", "no epoch", "a close", "the peer's close"],
)
def test_another_thread_ends_a_sleeping_wait(tap, end, cause):
    received = in_thread(tap.receive, 4)
    wait_until(lambda: tap.link.is_waiting)
    end(tap)
    with pytest.raises(ConnectionAbortedError, match=cause):
        received.result(PATIENCE)
    assert not tap.link.is_waiting


def test_a_link_is_waiting_until_its_frame_comes_even_if_its_epoch_is_set_again(tap):
    assert not tap.link.is_waiting
    received = in_thread(tap.receive, 4)
    wait_until(lambda: tap.link.is_waiting)
    tap.link.set_epoch(1)
    tap.feed(frame(b"late")[:-1])
    tap.far.sendall(b"e")
    assert received.result(PATIENCE) == b"late"
    assert not tap.link.is_waiting


def test_a_frame_with_a_part_of_a_token_ends_the_link(tap):
    dispatch, x = dispatch_on(tap.link, 1, own_rows=0, peer_rows=1), numbered(1, WIDTH)
    tap.far.sendall(frame(x.tobytes(), kind=TOKENS))
    with pytest.raises(ConnectionError, match="wrong kind or size"):
        dispatch.gather(None, None, PLAIN, x)
    assert "wrong kind or size" in tap.cause.result(PATIENCE)


@pytest.mark.parametrize("places", [(4, 7), (5, 1), (0, 3)], ids=["both", "one", "neither"])
def test_a_token_costs_one_frame_out_and_one_back_if_the_peer_has_an_expert_of_it(pair, places):
    x, ids = numbered(1, WIDTH), np.array([places], np.int32)
    theirs, results = ids >= EXPERTS, -numbered(1, TOP_K, WIDTH)
    with Tap(pair) as owner, Tap(pair) as helper:
        own = dispatch_on(owner.link, rank=0, own_rows=1, peer_rows=0)
        own.send(x, ids, PLAIN)
        own.gather(x, ids, PLAIN, np.empty_like(x))
        own.choose(0, np.empty_like(ids))
        own.give_back(results)
        there = frame(ids.tobytes() + x.tobytes() if theirs.any() else b"", kind=TOKENS)

        helper.far.sendall(there)
        helping, chosen = dispatch_on(helper.link, 1, own_rows=0, peer_rows=1), np.empty_like(ids)
        helping.gather(None, None, PLAIN, np.empty_like(x))
        helping.choose(0, chosen)
        helping.give_back(results)
        assert_array_equal(chosen, np.where(theirs, ids, -1))
        back = helper.sent()
        assert back == (frame(results[theirs].tobytes(), kind=RESULTS) if theirs.any() else b"")

        owner.far.sendall(back)
        owner.far.shutdown(socket.SHUT_WR)
        out = np.zeros_like(results)
        own.collect(out)
        assert_array_equal(out, results * theirs[..., None])
        assert owner.sent() == there


class Model:
    """What a reader in epoch 1 makes of a stream that is then closed."""

    def __init__(self, stream):
        self._rest = stream

    def read(self, kind, least, most, unit=1):
        while True:
            epoch, found, size = HEADER.unpack(self._take(HEADER.size))
            is_due = found == kind and least <= size <= most
            if not is_due if epoch == 1 else size > MOST_QUEUED:
                raise ConnectionError
            if epoch == 1 and size % unit:
                raise PartOfARowError
            payload = self._take(size)
            if epoch == 1:
                return payload

    def _take(self, size):
        if size > len(self._rest):
            raise ConnectionAbortedError
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


class PartOfARowError(Exception):
    """The frame is wrong, but the stream may end before the reader finds that out."""


@st.composite
def streams(draw, *due):
    """Noise, or frames that are `due` among those of other epochs, with a few faults.

    Each of `due` is a kind and its right sizes."""
    faults = draw(st.lists(st.sampled_from(["size", "kind", "byte", "cut", "gap"]), max_size=2))
    if draw(st.integers(0, 9)) == 9:
        return draw(st.binary(max_size=200))
    frames = []
    for kind, sizes in due:
        stale = st.tuples(st.sampled_from([0, 2, 2**32 + 1]), st.integers(0, 6), st.integers(0, 40))
        frames += map(list, draw(st.lists(stale, max_size=1)))
        frames.append([1, kind, draw(st.sampled_from(sizes))])
    for fault in faults:
        header = draw(st.sampled_from(frames))
        if fault == "kind":
            header[1] = draw(st.integers(0, 6))
        if fault == "size":
            steps = [-TOKEN_BYTES, -ROW_BYTES, -4, -1, 1, 4, ROW_BYTES, TOKEN_BYTES, 2**32, 2**63]
            header[2] = (header[2] + draw(st.sampled_from(steps))) % 2**64
    rng, stream = np.random.default_rng(draw(st.integers(0, 9))), bytearray()
    for epoch, kind, size in frames:
        words = rng.choice([*range(-1, 2 * EXPERTS), -(2**31), 2**31 - 1, 0x3F800000], 64)
        stream += frame(words.astype(np.int32).tobytes()[:size], epoch, kind, size)
    for fault in faults:
        at = draw(st.integers(0, len(stream)))
        if fault == "byte":
            stream[at : at + 1] = draw(st.binary(min_size=1, max_size=1))
        if fault == "cut":
            del stream[at:]
        if fault == "gap":
            del stream[at : at + draw(st.integers(1, 30))]
    return bytes(stream)


def agree(stream, real, modelled, *targets):
    """Each is a generator of what its reads give. They must also fail alike."""

    def outcome(reads):
        results = []
        try:
            for result in reads:
                results.append(result)
        except (ConnectionError, PartOfARowError) as error:
            return results, type(error)
        return results, None

    with Tap(socket.socketpair, pumps=False) as tap:
        tap.far.sendall(stream)
        tap.far.shutdown(socket.SHUT_WR)
        found, error = outcome(real(tap.link))
    expected, expected_error = outcome(modelled(Model(stream)))
    assert found == expected
    if expected_error is PartOfARowError:
        assert error in (ConnectionError, ConnectionAbortedError)
    else:
        assert error is expected_error
    assert all(target.is_kept_to() for target in targets)


@settings(max_examples=200)
@given(streams((ARRAY, [16]), (ARRAY, [0]), (ARRAY, [5])))
def test_any_stream_gives_the_arrays_of_the_model(stream):
    targets = [Guarded(size, dtype=np.uint8) for size in (16, 0, 5)]

    def real(link):
        for target in targets:
            link.receive(1, target.array)
            yield target.array.tobytes()

    def modelled(model):
        for target in targets:
            yield model.read(ARRAY, target.array.size, target.array.size)

    agree(stream, real, modelled, *targets)


@settings(max_examples=200)
@given(streams((TOKENS, [2 * TOKEN_BYTES, TOKEN_BYTES, 0]), (RESULTS, [3 * ROW_BYTES])))
def test_any_stream_gives_the_tokens_and_results_of_the_model(stream):
    x, ids = numbered(2, WIDTH), np.array([[4, 0], [7, 5]], np.int32)
    batch, chosen = Guarded(4, WIDTH), Guarded(4, TOP_K, dtype=np.int32)
    out = Guarded(2, TOP_K, WIDTH)
    blank = bytes([UNTOUCHED])

    def real(link):
        dispatch = dispatch_on(link)
        dispatch.send(x, ids, PLAIN)
        dispatch.gather(x, ids, PLAIN, batch.array)
        dispatch.choose(0, chosen.array)
        dispatch.give_back(numbered(4, TOP_K, WIDTH))
        yield batch.array.tobytes(), chosen.array.tolist()
        dispatch.collect(out.array)
        yield out.array.tobytes()

    def modelled(model):
        payload = model.read(TOKENS, 0, 2 * TOKEN_BYTES, unit=TOKEN_BYTES)
        tokens = np.frombuffer(payload, np.int32).reshape(-1, TOP_K + WIDTH)
        places = np.vstack([ids, tokens[:, :TOP_K], np.full((2 - len(tokens), TOP_K), -1)])
        rows = (x.tobytes() + tokens[:, TOP_K:].tobytes()).ljust(4 * ROW_BYTES, blank)
        yield rows, np.where((places >= 0) & (places < EXPERTS), places, -1).tolist()
        results = model.read(RESULTS, 3 * ROW_BYTES, 3 * ROW_BYTES)
        yield results[:ROW_BYTES] + blank * ROW_BYTES + results[ROW_BYTES:]

    agree(stream, real, modelled, batch, chosen, out)


@settings(max_examples=200)
@given(streams((INPUTS, [2 * ROW_BYTES, ROW_BYTES, 0]), (COLUMNS, [4 * 2 * 5])))
def test_any_stream_gives_the_rows_and_columns_of_the_model(stream):
    x, edges, part = numbered(2, WIDTH), [0, 2, 7], numbered(4, 2)
    rows, out = Guarded(4, WIDTH), Guarded(2, 7)

    def bits(values):
        return np.where(np.isnan(values), np.float32("nan"), values).tobytes()

    def real(link):
        columns = module.Columns(1, [(link, 1, 2)], member=0, own_rows=2)
        count = columns.spread(x, PLAIN, rows.array)
        yield count, rows.array.tobytes()
        columns.join(part[:count], edges, 1.0, False, out.array)
        yield bits(out.array)

    def modelled(model):
        both = x.tobytes() + model.read(INPUTS, 0, 2 * ROW_BYTES, unit=ROW_BYTES)
        yield len(both) // ROW_BYTES, both.ljust(4 * ROW_BYTES, bytes([UNTOUCHED]))
        theirs = np.frombuffer(model.read(COLUMNS, 4 * 2 * 5, 4 * 2 * 5), np.float32)
        yield bits(np.hstack([part[:2], theirs.reshape(2, 5)]))

    agree(stream, real, modelled, rows, out)
