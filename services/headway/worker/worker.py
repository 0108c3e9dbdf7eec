"""A worker: its parts, and the order in which they start."""

import logging
import secrets
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from headway.common.errors import HeadwayError
from headway.common.network import rpc
from headway.common.network.addresses import is_loopback, reserve
from headway.common.network.protocol import PROTOCOL_VERSION
from headway.common.service.process import DETAIL, report
from headway.common.steps.cost import StepCost
from headway.engine.emulated import EmulatedEngine
from headway.engine.settings import Compute
from headway.engine.startup import Startup
from headway.v1.exchange_pb2 import Hello
from headway.v1.exchange_pb2_grpc import add_ExchangeServicer_to_server
from headway.v1.transfer_pb2_grpc import add_TransferServicer_to_server
from headway.v1.worker_pb2 import WorkerInfo
from headway.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from headway.worker.group.log import GroupLog
from headway.worker.group.member import Ends, Member
from headway.worker.group.peers import Peers
from headway.worker.group.placement.holdings import Holdings
from headway.worker.group.planner import plan_next_round
from headway.worker.group.recent_load import RecentLoad
from headway.worker.group.shared import SharedMember
from headway.worker.group.traffic import Traffic
from headway.worker.kv.lending import MAX_FETCH_CALLS, MAX_FIND_CALLS
from headway.worker.kv.sharing import Sharing
from headway.worker.loader import Loader
from headway.worker.metrics import WorkerMetrics
from headway.worker.scheduler_link import SchedulerLink
from headway.worker.service import WorkerService
from headway.worker.settings import EXCHANGE_PORT_OFFSET, Storing, WorkerPlace
from headway.worker.sockets import Sockets
from headway.worker.steps import Steps, connect_next_epoch
from headway.worker.threads import Threads
from headway.worker.watchdog import Watchdog

if TYPE_CHECKING:
    from headway.engine.engine import Engine

log = logging.getLogger(__name__)

SPARE_CALLS = 32  # The scheduler's calls, health checks and reflection.


class Worker:
    def __init__(self, place: WorkerPlace, compute: Compute, network: rpc.Network) -> None:
        self._place = place
        self._compute = compute
        self._network = network
        self._addresses = place.addresses()
        self._port = place.grpc_port or int(self._addresses[place.rank].rpartition(":")[2])
        self._scheduler = SchedulerLink()
        self._traffic = Traffic()
        ends = Ends(
            to_peer=lambda peer, message: self._traffic.outboxes[peer].put(message),
            to_scheduler=self._scheduler.put,
            draw_nonce=lambda: secrets.randbits(64) or 1,
        )
        self.shared = SharedMember(Member(place.rank, len(self._addresses), ends))
        self.shared.watchers += [self._traffic.follow_epoch, GroupLog().follow]
        self.threads = Threads()
        self.sockets: Sockets | None = None
        self.watchdog = Watchdog(compute.stall_seconds)
        self.metrics = WorkerMetrics(place, self.shared.member, self._traffic)

    def start(self, model: str, storing: Storing, cost: StepCost, http_port: int) -> None:
        """Checks the model, meets the peers, loads, and then lets a scheduler in."""
        place, compute = self._place, self._compute
        startup = (
            EmulatedEngine(model, compute, cost)
            if compute.device == "emulated"
            else Startup(model, compute, place.rank, self._addresses)
        )
        address = self._addresses[place.rank]
        info = WorkerInfo(
            protocol_version=PROTOCOL_VERSION,
            id=secrets.randbits(64),
            fingerprint=startup.fingerprint,
            capacity=startup.capacity,
            address=address,
            role=place.role or "",
            http_address=f"{address.rpartition(':')[0]}:{http_port}",
            has_store=bool(storing.kv_cache_dir),
        )
        self.sockets, seconds = self._open_sockets(), self.metrics.kv_transfer
        sharing = Sharing(self._scheduler, info, storing, self._network, self.sockets, seconds)
        service = WorkerService(self.shared, self._scheduler, sharing, self.threads)
        self._listen(info, service, sharing)
        engine = startup.load(self._on_layer_loaded)
        self.metrics.engine = engine
        sharing.attach(engine.kv)
        service.open(info, engine.grammars, self._join_group(engine))

    def leave(self, seconds: float) -> None:
        """Returns once this rank's requests have ended and the others can do without its experts,
        or the time is up."""
        with self.shared as member:
            member.leave()
        with suppress(TimeoutError):
            self.shared.wait_for(lambda: member.may_exit, seconds)

    def _open_sockets(self) -> Sockets | None:
        """Sockets are not encrypted, so under mutual TLS it neither takes nor makes any."""
        place, exchange, network = self._place, self._compute.exchange, self._network
        if network.identity and exchange != "grpc" and len(self._addresses) > 1:
            log.info("rows between hosts go by grpc, because mutual TLS would not cover sockets")
        if exchange == "grpc" or network.identity:
            return None
        usual = 0 if is_loopback(place.host) else self._port + EXCHANGE_PORT_OFFSET
        try:
            if usual > 65535 and not place.exchange_port:
                raise HeadwayError(f"there is no port {usual}")
            listener = reserve(place.host, place.exchange_port or usual, like_grpc=True)
        except HeadwayError as error:
            if place.exchange_port or exchange == "network":
                raise HeadwayError(f"{error}: choose another --exchange-port") from None
            log.warning("rows go by grpc, which is slower: %s (--exchange-port)", error)
            return None
        return Sockets(listener, network.liveness_seconds, self.threads)

    def _listen(self, info: WorkerInfo, service: WorkerService, sharing: Sharing) -> None:
        place, network = self._place, self._network
        hello = Hello(
            protocol_version=PROTOCOL_VERSION,
            rank=place.rank,
            options={
                "group size": str(len(self._addresses)),
                "--role": place.role or "unset",
                "--exchange": self._compute.exchange,
                "--share-rows": self._compute.share_rows,
                "--redundant-experts": str(self._compute.redundant_experts),
            },
            fingerprint=info.fingerprint,
            max_step_tokens=info.capacity.max_step_tokens,
        )
        peers = Peers(
            self.shared, self._traffic, hello, network, self.sockets, self._addresses, self.threads
        )
        calls = len(self._addresses) + MAX_FETCH_CALLS + MAX_FIND_CALLS + SPARE_CALLS
        self._server = server = network.server(calls)  # It would stop if it were dropped.
        add_WorkerServicer_to_server(service, server)
        add_ExchangeServicer_to_server(peers, server)
        add_TransferServicer_to_server(sharing.lending, server)
        health = rpc.Health(server, [f"headway.v1.{n}" for n in ("Worker", "Exchange", "Transfer")])
        self.shared.watchers.append(lambda member: health.set(serving=not member.own_cause))
        log.log(DETAIL, "listening on %s", network.listen(server, place.host, self._port))
        server.start()
        peers.dial_lower_ranks()

    def _on_layer_loaded(self, done: int, total: int) -> None:
        ending = self.threads.ending  # A refused handshake need not wait for the whole model.
        if not ending.empty() and (failure := ending.get()) is not None:
            raise failure
        report("loading", done=done, total=total)

    def _join_group(self, engine: "Engine | EmulatedEngine") -> Steps:
        shared, compute, threads = self.shared, self._compute, self.threads
        holdings, load = Holdings(*engine.room), None
        if not engine.moves_experts:
            holdings.refuse("--exchange collective does not move experts")
        elif compute.rebalance_seconds:
            load = RecentLoad(compute.rebalance_seconds, shared)
        with shared as member:
            member.loaded(holdings, load, connects=engine.connect is not None)
        steps = Steps(shared, self._traffic, engine, self.watchdog, self.metrics, load)
        threads.repeat(steps.stand_in)
        threads.repeat(partial(plan_next_round, shared, compute.redundant_experts))
        if engine.connect is not None:
            threads.repeat(partial(connect_next_epoch, shared, self._traffic, engine.connect))
        if engine.moves_experts and not isinstance(engine, EmulatedEngine):
            loader = Loader(shared, engine.model, self.metrics.expert_loads, compute.stall_seconds)
            threads.repeat(loader.run_next_job)
        return steps
