"""A group of ranks and a router inside the test's process, joined by gRPC on loopback.

They are the services' own classes, without signals, probes or HTTP. A request with a constraint
still starts a process, in which the router tries the grammar.
"""

import asyncio
import dataclasses
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from unittest.mock import patch

import grpc

from headway import Client
from headway.common.network import rpc
from headway.common.network.addresses import LOOPBACK, reserve
from headway.common.network.settings import Links
from headway.common.service.process import until_first
from headway.common.service.tracing import Tracer
from headway.common.steps.cost import StepCost
from headway.engine.settings import Compute
from headway.router.api.grpc_services import add_services
from headway.router.core import Router
from headway.router.ranks.metrics import RankCollector
from headway.router.settings import Listening, Presenting, Routing
from headway.router.tenants import Tenants
from headway.router.text.vocabulary import Vocabulary
from headway.scheduler.main import _keep_worker
from headway.scheduler.rank import Rank
from headway.scheduler.service import SchedulerService
from headway.scheduler.settings import SchedulerPlace, Scheduling
from headway.scheduler.telemetry import Telemetry
from headway.v1.scheduler_pb2_grpc import add_SchedulerServicer_to_server
from headway.worker.settings import Storing, WorkerPlace
from headway.worker.worker import Worker
from tests.support import cluster

PATIENCE = 30  # Seconds. Only a failing test waits this long.
BRAKE_SECONDS = 0.005
DEFAULTS = {"threads": 1, "kv_blocks": 128, "device": "cpu"}
SETTINGS = (Compute, Storing, Scheduling, Routing, Links)


def wait_until(condition, what="the condition"):
    return cluster.wait_until(condition, what, PATIENCE, pause=0.005)


class KilledError(Exception):
    """Ends a thread of a worker that has been killed."""


class MortalNetwork(rpc.Network):
    """Its servers and channels can be ended at once, as by the end of their process."""

    def __init__(self, links):
        super().__init__(links)
        self.is_dead, self._lock, self._opened = False, threading.Lock(), ExitStack()

    def server(self, calls):
        server = super().server(calls)
        self._opened.callback(lambda: server.stop(None).wait())
        return server

    def channel(self, address):
        with self._lock:
            if self.is_dead:
                raise KilledError
            return self._opened.enter_context(super().channel(address))

    def kill(self):
        with self._lock:
            self.is_dead = True
        self._opened.close()


class MortalWorker(Worker):
    def __init__(self, place, compute, links):
        self.network = network = MortalNetwork(links)
        super().__init__(place, compute, network)
        wait_for = self.shared.wait_for

        def wait_while_alive(due, seconds=None):
            answer = wait_for(lambda: (network.is_dead and KilledError) or due(), seconds)
            if answer is KilledError:
                raise KilledError
            return answer

        self.shared.wait_for = wait_while_alive

    def kill(self):
        with self.shared.lock:  # It says no more while its links close, one after another.
            self._traffic.outboxes |= {peer: SimpleQueue() for peer in self._traffic.outboxes}
        self.network.kill()
        if self.sockets:
            self.sockets.close()
        with self.shared:  # An event, after which every wait ends.
            pass

    def raise_failure(self):
        while not self.threads.ending.empty():
            failure = self.threads.ending.get()
            if not (isinstance(failure, KilledError) or "closed channel" in str(failure)):
                raise failure


class Ranks(ExitStack):
    """`with Ranks(model, 3, kv_blocks=64) as ranks:` is ready for `ranks.client`. The options are
    the flags of any service. A thread that fails, or outlives the block, fails the test."""

    def __init__(self, model, size, **options):
        super().__init__()
        assert options.keys() <= {f.name for kind in SETTINGS for f in dataclasses.fields(kind)}
        self._model, self._size, self._options = model, size, DEFAULTS | options
        self._network = rpc.Network(self._settings(Links))
        self.workers = {}  # By rank: those that are alive.
        self.brake = threading.Event()  # While it is set, each layer of a pass takes longer.
        self._schedulers = {}  # By rank: the task of each that is alive.
        self._all_workers = []

    def __enter__(self):
        try:
            self.callback(self._check_workers)
            self.enter_context(_leaving_no_thread())
            self.peers = [self._address() for _ in range(self._size)]
            self._scheduler_addresses = [self._address() for _ in range(self._size)]
            self._loop = self.enter_context(_event_loop())
            self.callback(self._kill_all)
            for rank in range(self._size):
                self.start_worker(rank)
            for rank in range(self._size):
                self.start_scheduler(rank)
            address = self._address()
            self.callback(self._cancel, self._serve(self._route, address))
            self.client = self.enter_context(Client(address))
            self.wait_ready(self._size)
        except BaseException:
            self.close()
            raise
        return self

    def start_worker(self, rank, **options):
        place = WorkerPlace(rank=rank, peers=",".join(self.peers))
        worker = MortalWorker(place, self._settings(Compute, **options), self._settings(Links))
        self.workers[rank] = worker
        self._all_workers.append(worker)
        worker.watchdog.note_progress = lambda: self.brake.is_set() and time.sleep(BRAKE_SECONDS)
        worker.start(str(self._model), self._settings(Storing), StepCost(), http_port=0)
        return worker

    def kill_worker(self, rank):
        self.workers.pop(rank).kill()

    def start_scheduler(self, rank):
        self._schedulers[rank] = self._serve(self._schedule, rank)

    def kill_scheduler(self, rank):
        self._cancel(self._schedulers.pop(rank))

    def series(self, name):
        """The values of one of the router's metrics, in order of rank."""

        async def read():
            return _samples(self.router.metrics.registry, f"headway_{name}")

        samples = sorted(self._call(read()), key=lambda one: int(one.labels.get("rank", 0)))
        return [sample.value for sample in samples]

    def total(self, name):
        return sum(self.series(name))

    def worker_samples(self, name):
        """Of a metric of the workers that are alive."""
        registries = [worker.metrics.registry for worker in self.workers.values()]
        return [one for each in registries for one in _samples(each, f"headway_worker_{name}")]

    def worker_total(self, name):
        return sum(sample.value for sample in self.worker_samples(name))

    def wait_for(self, name, values):
        wait_until(lambda: self.series(name) == values, f"{name} to be {values}")

    def wait_ready(self, ranks):
        """Until so many ranks are ready, in a group of that size."""
        self.wait_for("group_ranks", [ranks])
        wait_until(lambda: self.total("rank_ready") == ranks, f"{ranks} ready ranks")

    def wait_idle(self):
        gauges = ("requests_waiting", "requests_running", "kv_blocks_in_use")
        wait_until(lambda: not any(map(self.total, gauges)), "all blocks to return")

    def _settings(self, kind, **changes):
        names = {field.name for field in dataclasses.fields(kind)}
        return kind(
            **{name: self._options[name] for name in names & self._options.keys()} | changes
        )

    def _address(self):
        return f"{LOOPBACK}:{self.enter_context(reserve(LOOPBACK, 0)).getsockname()[1]}"

    async def _schedule(self, rank, listening):
        place = SchedulerPlace(rank=rank, worker=self.peers[rank])
        scheduler = Rank(place, self._settings(Scheduling), Telemetry(place, Tracer()))
        server = grpc.aio.server()
        add_SchedulerServicer_to_server(SchedulerService(scheduler), server)
        work = _keep_worker(scheduler, self._network, place.worker)
        await _serve_during(work, server, self._scheduler_addresses[rank], listening)

    async def _route(self, address, listening):
        defaults = Listening()
        self.router = router = Router(
            Vocabulary(self._model, Presenting()),
            ["model"],
            defaults,
            self._settings(Routing),
            self._network,
            Tracer(),
            Tenants(defaults),
        )
        router.metrics.registry.register(RankCollector(router.mesh))
        server = grpc.aio.server()
        add_services(server, router)
        await _serve_during(router.mesh.run(self._scheduler_addresses), server, address, listening)

    def _serve(self, service, which):
        """Returns its task, once it listens."""

        async def start():
            listening = asyncio.Event()
            task = asyncio.create_task(service(which, listening))
            await until_first(listening.wait(), _result(asyncio.shield(task)))
            return task

        return self._call(start())

    def _cancel(self, task):
        """Raises what the task did, if it has failed."""

        async def cancel():
            task.cancel()
            await asyncio.wait([task])
            return task.cancelled() or task.result()

        self._call(cancel())

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)

    def _kill_all(self):
        with ExitStack() as kills:
            for rank in self.workers:
                kills.callback(self.kill_worker, rank)
            for rank in self._schedulers:
                kills.callback(self.kill_scheduler, rank)

    def _check_workers(self):
        for worker in self._all_workers:
            worker.raise_failure()


def _samples(registry, name):
    return [one for family in registry.collect() for one in family.samples if one.name == name]


async def _result(future):
    return await future


async def _serve_during(work, server, address, listening):
    server.add_insecure_port(address)
    await server.start()
    listening.set()
    try:
        await work
    finally:
        await server.stop(None)


@contextmanager
def _event_loop():
    """One that runs on a thread of its own."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop, ended = runner.get_loop(), asyncio.Event()

    def run():
        with runner:
            runner.run(ended.wait())

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(ended.set)
        thread.join()


@contextmanager
def _leaving_no_thread():
    """A service leaves its pools of threads to the end of its process, and freezes its objects."""
    before, pools, make_pool = set(threading.enumerate()), [], ThreadPoolExecutor.__init__

    def make_and_keep(pool, *arguments, **options):
        make_pool(pool, *arguments, **options)
        pools.append(pool)

    with patch.object(ThreadPoolExecutor, "__init__", make_and_keep), patch.object(gc, "freeze"):
        try:
            yield
        finally:
            for pool in pools:
                pool.shutdown(wait=False, cancel_futures=True)

    def have_ended():
        names = [thread.name for thread in set(threading.enumerate()) - before]
        return all("_poll_wrapper" in name for name in names)  # grpc.aio has one for the process.

    wait_until(have_ended, "the threads of the ranks to end")
