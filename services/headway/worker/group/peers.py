"""The links between the workers of a group: the handshake, dialling and reading."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial

import grpc

from headway.common.errors import HeadwayError
from headway.common.model.fingerprint import differences
from headway.common.network import protocol, rpc
from headway.common.service.process import DETAIL
from headway.engine.exchange.channels import PeerOutbox
from headway.v1.exchange_pb2 import Hello, PeerMessage
from headway.v1.exchange_pb2_grpc import ExchangeServicer, ExchangeStub
from headway.worker.group.carrying import Carrier
from headway.worker.group.shared import SharedMember
from headway.worker.group.traffic import ENGINE_KINDS, Traffic
from headway.worker.sockets import DIAL_SECONDS, Sockets
from headway.worker.threads import Threads

log = logging.getLogger(__name__)

HELLO_SECONDS = 10.0
REFUSED_REDIAL_SECONDS = 2.0
VERSION_KEY = "headway-protocol-version"  # Of a refusal, which comes in place of a hello.


class Peers(ExchangeServicer):
    """Takes links from higher ranks and dials lower ones.

    A link is a gRPC stream and a carrier for rows, and ends when either does. The stream has one
    thread that reads and one that writes, so two workers that both send more than the connection
    holds cannot block each other.
    """

    def __init__(
        self,
        shared: SharedMember,
        traffic: Traffic,
        hello: Hello,
        network: rpc.Network,
        sockets: Sockets | None,
        addresses: list[str],
        threads: Threads,
    ) -> None:
        self._shared = shared
        self._traffic = traffic
        self._hello = hello
        self._network = network
        self._sockets = sockets
        self._failed: dict[int, bool] = {}  # Whether the last dial of a peer's socket did.
        self._addresses = addresses
        self._threads = threads

    def dial_lower_ranks(self) -> None:
        for peer, address in enumerate(self._addresses[: self._hello.rank]):
            log.log(DETAIL, "waiting for rank %d at %s", peer, address)
            self._threads.repeat(partial(self._dial, peer, address))

    def Link(
        self, request_iterator: Iterator[PeerMessage], context: grpc.ServicerContext
    ) -> Iterator[PeerMessage]:
        def hear() -> PeerMessage:
            silence = threading.Timer(HELLO_SECONDS, context.cancel)
            silence.start()
            try:
                return next(request_iterator, PeerMessage())
            finally:
                silence.cancel()

        theirs = hear().hello
        if refusal := self._refusal(theirs):
            log.error("refused a peer: %s", refusal)
            context.set_trailing_metadata(((VERSION_KEY, str(protocol.PROTOCOL_VERSION)),))
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        if theirs.rank in self._traffic.outboxes:
            context.abort(grpc.StatusCode.ALREADY_EXISTS, f"rank {theirs.rank} is linked already")
        with self._sockets.invite() if self._sockets else nullcontext() as invited:
            hello = PeerMessage(hello=self._hello)
            if invited:
                hello.hello.invitation.CopyFrom(invited[0])
            yield hello
            if (choice := hear()).WhichOneof("kind") != "has_socket":
                return
            connection = invited[1](DIAL_SECONDS) if invited and choice.has_socket else None
        outbox = PeerOutbox()
        if choice.has_socket == bool(connection) and (
            carrier := self._link(theirs, outbox, connection)
        ):
            self._threads.start(partial(self._read, theirs.rank, request_iterator, outbox, carrier))
            yield from iter(outbox.get, None)

    def _dial(self, peer: int, address: str) -> None:
        with closing(self._network.channel(address)) as channel:
            refusal = self._serve_dialled(ExchangeStub(channel), peer)
        if refusal and not self._shared.member.last_epoch:
            raise HeadwayError(f"refused at {address}: {refusal}")
        if refusal:  # This worker has served; the newcomer is the one that is wrong.
            log.error("refused at %s: %s", address, refusal)
        time.sleep(REFUSED_REDIAL_SECONDS if refusal else rpc.REDIAL_SECONDS)

    def _serve_dialled(self, stub: ExchangeStub, peer: int) -> str:
        """Serves one link until it ends. Returns the reason if the handshake failed for good."""
        outbox = PeerOutbox()
        outbox.put(PeerMessage(hello=self._hello))
        call = stub.Link(iter(outbox.get, None))
        try:
            theirs = next(call, PeerMessage()).hello
            if theirs.rank != peer:
                return f"it is rank {theirs.rank}, but --peers has it as rank {peer}"
            connection, obstacle = self._connect(theirs)
            has_failed_before, self._failed[peer] = self._failed.get(peer), bool(obstacle)
            if obstacle and not has_failed_before:  # It may pass, so the two begin again.
                return ""
            if obstacle and self._hello.options["--exchange"] == "network":
                return f"--exchange network needs a socket, but {obstacle}"
            if obstacle:
                log.warning("rows for rank %d go by grpc, which is slower: %s", peer, obstacle)
            outbox.put(PeerMessage(has_socket=connection is not None))
            if carrier := self._link(theirs, outbox, connection):
                self._read(peer, call, outbox, carrier)
        except grpc.RpcError as error:
            self._network.refusals.as_dialler(self._addresses[peer], error)
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                trailers = {one.key: one.value for one in error.trailing_metadata() or ()}
                different = protocol.mismatch(int(trailers.get(VERSION_KEY, 0)), f"rank {peer}")
                return different or error.details() or "no reason given"
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                return "it is not a Headway worker"
        finally:
            outbox.put(None)
            call.cancel()
        return ""

    def _connect(self, theirs: Hello) -> tuple[socket.socket | None, str]:
        """The socket to a lower rank, or what stood in its way if this worker wanted one."""
        if self._sockets is None:
            return None, ""
        if not theirs.HasField("invitation"):
            return None, "that worker has no port for them"
        try:
            return self._sockets.dial(self._addresses[theirs.rank], theirs.invitation), ""
        except OSError as error:
            port, cause = theirs.invitation.port, error.strerror or error
            return None, f"its port {port} (--exchange-port) cannot be reached: {cause}"

    def _link(
        self, theirs: Hello, outbox: PeerOutbox, connection: socket.socket | None
    ) -> Carrier | None:
        """None if that peer is linked already."""
        peer, carrier = theirs.rank, Carrier(connection, outbox)

        def end_stream(cause: str) -> None:
            log.log(DETAIL, "the link to rank %d has ended: %s", peer, cause)
            outbox.put(None)

        with self._shared as member:
            if peer in self._traffic.outboxes:
                return None
            carrier.start(self._threads, end_stream)
            self._traffic.outboxes[peer], self._traffic.carriers[peer] = outbox, carrier
            member.peer_linked(peer, theirs.max_step_tokens)
        log.log(DETAIL, "linked to rank %d by %s", peer, carrier.name)
        return carrier

    def _read(
        self, peer: int, messages: Iterator[PeerMessage], outbox: PeerOutbox, carrier: Carrier
    ) -> None:
        try:
            for message in messages:
                if (kind := message.WhichOneof("kind")) == "frames":
                    carrier.feed(message.frames)
                elif kind in ENGINE_KINDS:
                    self._traffic.receive(peer, message)
                else:
                    with self._shared as member:
                        member.on_peer_message(peer, message)
        except grpc.RpcError:
            pass  # However the link ends, the peer is lost.
        finally:
            outbox.put(None)
            where = f"rank {peer} at {self._addresses[peer]}"
            with self._shared as member:
                del self._traffic.outboxes[peer], self._traffic.carriers[peer]
                member.peer_lost(peer, f"the worker of {where} died or stopped answering")
            carrier.close()

    def _refusal(self, theirs: Hello) -> str:
        ours = self._hello
        pair = f"rank {ours.rank} and rank {theirs.rank}"
        if different := protocol.mismatch(theirs.protocol_version, f"rank {theirs.rank}"):
            return different
        for name, value in sorted(ours.options.items()):
            if value != theirs.options[name]:
                return f"{pair} differ: {name} {value} against {theirs.options[name]}"
        if not ours.rank < theirs.rank < len(self._addresses):
            return f"rank {theirs.rank} dialled rank {ours.rank}: check --rank and --peers"
        if different := differences(ours.fingerprint, theirs.fingerprint):
            return f"{pair} differ: {different}"
        return ""
