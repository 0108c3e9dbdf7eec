"""The gRPC links between the workers of a group: the handshake, dialling and reading."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing

import grpc

from headway.common.errors import HeadwayError
from headway.common.model.fingerprint import differences
from headway.common.network import protocol, rpc
from headway.common.service.process import DETAIL
from headway.engine.exchange.channels import PeerOutbox
from headway.v1.exchange_pb2 import Hello, PeerMessage
from headway.v1.exchange_pb2_grpc import ExchangeServicer, ExchangeStub
from headway.worker.group.membership import Group

log = logging.getLogger(__name__)

HELLO_SECONDS = 10.0
REFUSED_REDIAL_SECONDS = 2.0


class Peers(ExchangeServicer):
    """Takes links from higher ranks and dials lower ones.

    Each link has one thread that reads and one that writes, so two workers that both send more
    than the connection holds cannot block each other.
    """

    def __init__(
        self,
        group: Group,
        hello: Hello,
        addresses: list[str],
        network: rpc.Network,
        fail: Callable[[Exception], None],
    ) -> None:
        self._group = group
        self._hello = hello
        self._addresses = addresses
        self._network = network
        self._fail = fail

    def dial_lower_ranks(self) -> None:
        for peer in range(self._hello.rank):
            threading.Thread(target=self._keep_dialling, args=(peer,), daemon=True).start()

    def Link(
        self, request_iterator: Iterator[PeerMessage], context: grpc.ServicerContext
    ) -> Iterator[PeerMessage]:
        silence = threading.Timer(HELLO_SECONDS, context.cancel)
        silence.start()
        try:
            theirs = next(request_iterator, PeerMessage()).hello
        finally:
            silence.cancel()
        if refusal := self._refusal(theirs):
            log.error("refused a peer: %s", refusal)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        outbox = self._new_outbox()
        if not self._group.link(theirs.rank, outbox, theirs.max_step_tokens):
            context.abort(grpc.StatusCode.ALREADY_EXISTS, f"rank {theirs.rank} is linked already")
        reader = (theirs.rank, request_iterator, outbox)
        threading.Thread(target=self._read, args=reader, daemon=True).start()
        yield from iter(outbox.get, None)

    def _refusal(self, theirs: Hello) -> str:
        ours = self._hello
        pair = f"rank {ours.rank} and rank {theirs.rank}"
        if different := protocol.mismatch(theirs.protocol_version, f"rank {theirs.rank}"):
            return different
        if theirs.ranks != ours.ranks:
            return f"{pair} differ: group size {ours.ranks} against {theirs.ranks}"
        for flag in ("role", "exchange"):
            here, there = getattr(ours, flag) or "unset", getattr(theirs, flag) or "unset"
            if here != there:
                return f"{pair} differ: --{flag} {here} against {there}"
        if theirs.redundant_experts != ours.redundant_experts:
            counts = f"{ours.redundant_experts} against {theirs.redundant_experts}"
            return f"{pair} differ: --redundant-experts {counts}"
        if not ours.rank < theirs.rank < ours.ranks:
            return f"rank {theirs.rank} dialled rank {ours.rank}: check --rank and --peers"
        if different := differences(ours.fingerprint, theirs.fingerprint):
            return f"{pair} differ: {different}"
        return ""

    def _keep_dialling(self, peer: int) -> None:
        address = self._addresses[peer]
        log.log(DETAIL, "waiting for rank %d at %s", peer, address)
        while True:
            with closing(self._network.channel(address)) as channel:
                refusal = self._dial(ExchangeStub(channel), peer)
            if refusal and not self._group.has_formed:
                self._fail(HeadwayError(f"refused at {address}: {refusal}"))
                return
            if refusal:  # This worker has served; the newcomer is the one that is wrong.
                log.error("refused at %s: %s", address, refusal)
            time.sleep(REFUSED_REDIAL_SECONDS if refusal else rpc.REDIAL_SECONDS)

    def _dial(self, stub: ExchangeStub, peer: int) -> str:
        """Serves one link until it ends. Returns the reason if the handshake failed for good."""
        outbox = self._new_outbox()
        call = stub.Link(iter(outbox.get, None))
        try:
            theirs = next(call, PeerMessage()).hello
            if theirs.rank != peer:
                return f"it is rank {theirs.rank}, but --peers has it as rank {peer}"
            self._group.link(peer, outbox, theirs.max_step_tokens)
            self._read(peer, call, outbox)
        except grpc.RpcError as error:
            self._network.refusals.as_dialler(self._addresses[peer], error)
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                return error.details() or "no reason given"
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                return "it is not a Headway worker"
        finally:
            outbox.put(None)
            call.cancel()
        return ""

    def _new_outbox(self) -> PeerOutbox:
        outbox = PeerOutbox()
        outbox.put(PeerMessage(hello=self._hello))
        return outbox

    def _read(self, peer: int, messages: Iterator[PeerMessage], outbox: PeerOutbox) -> None:
        try:
            for message in messages:
                self._group.on_peer_message(peer, message)
        except grpc.RpcError:
            pass  # However the link ends, the peer is lost.
        finally:
            outbox.put(None)
            where = f"rank {peer} at {self._addresses[peer]}"
            self._group.unlink(peer, f"the worker of {where} died or stopped answering")
