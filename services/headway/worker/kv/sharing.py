"""Carries out a scheduler's commands that move KV blocks."""

import threading
from functools import partial
from pathlib import Path

from prometheus_client import Histogram

from headway.common.network import rpc
from headway.v1.transfer_pb2 import StartTransfer
from headway.v1.worker_pb2 import AttachResponse, CommandRequest, WorkerInfo
from headway.worker.kv.disk import Disk
from headway.worker.kv.fetching import Fetching
from headway.worker.kv.lending import Lending
from headway.worker.kv.store import Store
from headway.worker.kv.transfers import Cache, Transfer
from headway.worker.scheduler_link import SchedulerLink
from headway.worker.settings import Storing
from headway.worker.sockets import Sockets


class Sharing:
    def __init__(
        self,
        scheduler: SchedulerLink,
        info: WorkerInfo,
        storing: Storing,
        network: rpc.Network,
        sockets: Sockets | None,
        seconds: Histogram,
    ) -> None:
        self._scheduler = scheduler
        self._seconds = seconds
        self._lock = threading.Lock()  # Of `_open`, and of every transfer's blocks.
        self._open: dict[tuple[int, int], Transfer] = {}  # By session and id.
        self._disk = None
        if storing.kv_cache_dir:
            store = Store(Path(storing.kv_cache_dir), int(storing.kv_cache_gib * 2**30))
            self._disk = Disk(store, scheduler, info)
        self._fetching = Fetching(scheduler, self._disk, info.fingerprint, network, sockets)
        self.lending = Lending(scheduler, info.fingerprint, sockets)
        scheduler.watchers.append(self._close_all)

    def attach(self, kv: Cache) -> None:
        self._kv = kv

    def on_command(self, command: CommandRequest) -> None:
        match command.WhichOneof("kind"):
            case "find":
                self._fetching.find(command.session, command.find)
            case "answer":
                self.lending.answer(command.answer.id, command.answer.blocks)
            case "start_transfer":
                self._start(command.session, command.start_transfer)
            case "abort_transfer":
                if transfer := self._open.get((command.session, command.abort_transfer)):
                    transfer.close()

    def _start(self, session: int, order: StartTransfer) -> None:
        with self._lock:
            if not session or session != self._scheduler.session:
                return
            transfer = Transfer(order, self._kv, self._lock)
            self._open[session, order.id] = transfer
            transfer.when_closed(partial(self._report, session, transfer))
        match order.WhichOneof("kind"):
            case "fetch":
                self._fetching.fetch(transfer)
            case "lease":
                self.lending.lease(transfer)
            case "lend":
                if not self.lending.answer(order.lend, transfer):
                    transfer.close()
            case "save" if self._disk is not None:
                self._disk.save(transfer)

    def _report(self, session: int, transfer: Transfer) -> None:
        with self._lock:
            del self._open[session, transfer.order.id]
        if transfer.report.whole:
            self._seconds.observe(transfer.report.seconds)
        self._scheduler.tell(session, AttachResponse(transfer_ended=transfer.report))

    def _close_all(self, new_session: int) -> None:
        with self._lock:
            transfers = [*self._open.values()]
        for transfer in transfers:
            transfer.close()
