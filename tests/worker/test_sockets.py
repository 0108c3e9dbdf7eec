"""Who gets a connection of the network carrier, on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from headway.common.errors import HeadwayError
from headway.common.network.addresses import join_address, reserve
from headway.v1.transfer_pb2 import Invitation
from headway.worker import sockets as sockets_module
from headway.worker.sockets import MAX_UNPROVEN, SECRET_BYTES, Sockets
from headway.worker.threads import Threads
from tests.support.listening import LIVENESS_SECONDS, bound_socket, listening

ADDRESS = "127.0.0.1:0"  # Of gRPC. Only its host counts.
PATIENCE = 30


@pytest.fixture
def sockets(monkeypatch):
    """No connection is dropped for being slow, unless a test asks for that."""
    monkeypatch.setattr(sockets_module, "DIAL_SECONDS", 2 * PATIENCE)
    with listening() as sockets:
        yield sockets


@pytest.fixture
def connect(sockets):
    with ExitStack() as stack:
        address = "127.0.0.1", sockets.port
        yield lambda: stack.enter_context(socket.create_connection(address, PATIENCE))


def is_dropped(connection):
    """Waits for that, or for an answer."""
    with suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def assert_gets_in(sockets, invitation, arrival):
    with sockets.dial(ADDRESS, invitation) as dialled, arrival(PATIENCE) as accepted:
        for one, other in (dialled, accepted), (accepted, dialled):
            one.sendall(b"x")
            assert other.recv(2) == b"x"


def test_an_invitation_works_once(sockets):
    with sockets.invite() as (invitation, arrival):
        assert_gets_in(sockets, invitation, arrival)
        with pytest.raises(ConnectionError):
            sockets.dial(ADDRESS, invitation)
        assert arrival(0) is None


def test_an_invitation_ends_with_its_block(sockets):
    with sockets.invite() as (invitation, arrival):
        pass
    with pytest.raises(ConnectionError):
        sockets.dial(ADDRESS, invitation)
    assert arrival(0) is None


@pytest.mark.parametrize("is_taken", [True, False])
def test_a_connection_outlives_the_block_only_if_it_was_taken(sockets, is_taken):
    with ExitStack() as stack:
        with sockets.invite() as (invitation, arrival):
            dialled = stack.enter_context(sockets.dial(ADDRESS, invitation))
            accepted = is_taken and stack.enter_context(arrival(PATIENCE))
        if accepted:
            accepted.sendall(b"x")
        dialled.settimeout(PATIENCE)
        assert is_dropped(dialled) != is_taken


def test_each_connection_goes_to_its_own_invitation(sockets):
    with sockets.invite() as first, sockets.invite() as second:
        assert len({first[0].secret, first[0].answer, second[0].secret, second[0].answer}) == 4
        assert_gets_in(sockets, *second)
        assert first[1](0) is None
        assert_gets_in(sockets, *first)


def test_both_ends_send_at_once_and_notice_a_host_that_has_gone(sockets):
    with (
        sockets.invite() as (invitation, arrival),
        sockets.dial(ADDRESS, invitation) as dialled,
        arrival(PATIENCE) as accepted,
    ):
        for end in dialled, accepted:
            assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            assert end.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            milliseconds = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
            assert milliseconds == 1000 * LIVENESS_SECONDS


SHOWN = {
    "nothing": lambda invitation: b"",
    "one wrong bit": lambda invitation: invitation.secret[:-1] + bytes([invitation.secret[-1] ^ 1]),
    "a part": lambda invitation: invitation.secret[:-1],
    "a byte too late": lambda invitation: b"\0" + invitation.secret,
    "the answer": lambda invitation: invitation.answer,
    "another protocol": lambda invitation: b"GET / HTTP/1.1\r\n\r\n" * 10,
}


@pytest.mark.parametrize("shown", SHOWN)
def test_a_connection_without_the_secret_is_dropped_and_spoils_nothing(sockets, connect, shown):
    with sockets.invite() as (invitation, arrival):
        stranger = connect()
        if data := SHOWN[shown](invitation):
            stranger.sendall(data)
        else:
            stranger.shutdown(socket.SHUT_WR)
        assert is_dropped(stranger)
        assert arrival(0) is None
        assert_gets_in(sockets, invitation, arrival)


@pytest.mark.parametrize("count", [1, MAX_UNPROVEN + 10])
def test_silent_connections_are_dropped(sockets, connect, monkeypatch, count):
    with sockets.invite() as (invitation, arrival):
        with monkeypatch.context() as patch:
            patch.setattr(sockets_module, "DIAL_SECONDS", 0.2)
            assert all(map(is_dropped, [connect() for _ in range(count)]))
        assert arrival(0) is None
        assert_gets_in(sockets, invitation, arrival)


def test_a_flood_of_silent_connections_loses_its_oldest_and_keeps_nobody_out(sockets, connect):
    oldest, kept = ([connect() for _ in range(count)] for count in (10, MAX_UNPROVEN - 1))
    with sockets.invite() as invited:
        assert_gets_in(sockets, *invited)
    assert all(map(is_dropped, oldest))
    for connection in kept:
        connection.setblocking(False)
        with pytest.raises(BlockingIOError):
            connection.recv(1)


def test_a_silent_connection_holds_up_no_other(sockets, connect):
    silent = connect()
    with sockets.invite() as invited:
        assert_gets_in(sockets, *invited)
    with sockets.invite() as (invitation, _):
        silent.sendall(invitation.secret)
        assert silent.recv(SECRET_BYTES) == invitation.answer


@pytest.mark.parametrize(
    "answer",
    [b"", b"a" * (SECRET_BYTES - 1), b"a" * (SECRET_BYTES - 1) + b"b", b"s" * SECRET_BYTES],
    ids=["none", "a part", "one wrong byte", "an echo"],
)
def test_a_listener_with_the_wrong_answer_is_refused(sockets, answer):
    with bound_socket() as listener, ThreadPoolExecutor(1) as pool:
        listener.listen()
        listener.settimeout(PATIENCE)
        port = listener.getsockname()[1]
        invitation = Invitation(port=port, secret=b"s" * SECRET_BYTES, answer=b"a" * SECRET_BYTES)
        dialled = pool.submit(sockets.dial, ADDRESS, invitation)
        with listener.accept()[0] as accepted:
            accepted.settimeout(PATIENCE)
            assert accepted.recv(SECRET_BYTES) == invitation.secret
            accepted.sendall(answer)
            accepted.shutdown(socket.SHUT_WR)
            with pytest.raises(ConnectionError, match="another program answers there"):
                dialled.result()
            assert is_dropped(accepted)


def test_a_listener_that_never_answers_is_given_up(sockets, monkeypatch):
    monkeypatch.setattr(sockets_module, "DIAL_SECONDS", 0.1)
    with bound_socket() as listener, pytest.raises(TimeoutError):
        listener.listen()
        sockets.dial(ADDRESS, Invitation(port=listener.getsockname()[1], secret=b"s"))


def test_a_wildcard_port_takes_callers_of_every_family_that_grpc_does():
    hosts = ["127.0.0.1"]
    with suppress(HeadwayError, OSError), reserve("::1", 0):  # Not every machine has IPv6.
        hosts.append("::1")
    with closing(Sockets(reserve("0.0.0.0", 0, like_grpc=True), PATIENCE, Threads())) as sockets:
        for host in hosts:
            with (
                sockets.invite() as (invitation, arrival),
                sockets.dial(join_address(host, 1), invitation),
                arrival(PATIENCE) as arrived,
            ):
                assert arrived.getpeername()[0].endswith(host)
