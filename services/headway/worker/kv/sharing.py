"""Carries out a scheduler's commands that move KV blocks."""

from pathlib import Path

from prometheus_client import Histogram

from headway.common.network import rpc
from headway.v1.worker_pb2 import CommandRequest, WorkerInfo
from headway.worker.kv.disk import Disk
from headway.worker.kv.fetching import Fetching
from headway.worker.kv.lending import Lending
from headway.worker.kv.store import Store
from headway.worker.kv.transfers import Transfers
from headway.worker.scheduler_link import SchedulerLink
from headway.worker.settings import Storing


class Sharing:
    def __init__(
        self,
        scheduler: SchedulerLink,
        info: WorkerInfo,
        storing: Storing,
        network: rpc.Network,
        seconds: Histogram,
    ) -> None:
        self.transfers = Transfers(scheduler, seconds)
        self.lending = Lending(self.transfers, info.fingerprint)
        scheduler.watchers.append(self.lending.give_up_inquiries)
        self._disk = None
        if storing.kv_cache_dir:
            store = Store(Path(storing.kv_cache_dir), int(storing.kv_cache_gib * 2**30))
            self._disk = Disk(store, self.transfers, info)
        self._fetching = Fetching(self.transfers, self._disk, info.fingerprint, network)

    def on_command(self, command: CommandRequest) -> None:
        kind, session = command.WhichOneof("kind"), command.session
        if kind == "abort":
            self.transfers.abort(session, command.abort)
        elif kind == "offer":
            self.lending.on_offer(session, command.offer)
        elif kind == "answer":
            self.lending.on_answer(command.answer)
        elif kind == "find":
            self._fetching.on_find(session, command.find)
        elif kind == "pull":
            self._fetching.on_pull(session, command.pull)
        elif kind == "save" and self._disk is not None:
            self._disk.save(session, command.save)
