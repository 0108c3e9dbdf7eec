"""The worker process: check the model, meet the peers, load, and then serve its scheduler."""

import gc
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from queue import SimpleQueue
from typing import NoReturn

import grpc

from headway.common import model_files, rpc
from headway.common.errors import HeadwayError
from headway.common.net import join_address, split_addresses
from headway.common.process import DETAIL, report
from headway.common.resources import cpu_quota, format_bytes
from headway.models.source import ModelConfig, ModelSource
from headway.v1.common_pb2 import Fingerprint
from headway.v1.exchange_pb2 import Hello
from headway.v1.exchange_pb2_grpc import add_ExchangeServicer_to_server
from headway.v1.worker_pb2 import WorkerInfo
from headway.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from headway.worker import runtime
from headway.worker.group import Group
from headway.worker.memory import plan_kv_blocks
from headway.worker.peers import Peers
from headway.worker.service import WorkerService
from headway.worker.settings import MAX_RANKS, Compute, WorkerPlace

log = logging.getLogger(__name__)

DEFAULT_PORT = 50200
SPARE_CALLS = 32  # Beyond one for each peer: the scheduler, health checks and reflection.


def run(model: str, place: WorkerPlace, compute: Compute) -> NoReturn:
    addresses = _group_addresses(place)
    rank, ranks = place.rank, len(addresses)
    spec = ModelConfig(model_files.fetch(model, weights=False)).spec
    experts = spec.expert_shares(ranks)[rank]
    kv_blocks = plan_kv_blocks(spec, len(experts), compute)
    source = ModelSource(model_files.fetch(model, weights=True))
    for warning in source.warnings():
        log.warning("%s", warning)

    threads = compute.threads or cpu_quota()
    ops = runtime.start(compute, threads)
    from headway.models.decoder import Decoder
    from headway.worker.exchange import GrpcExchange
    from headway.worker.runner import Runner

    fingerprint = Fingerprint(
        model_config=source.config.digest,
        model_weights=source.checkpoint.digest(),
        version=version("headway"),
        kernels=ops.identity,
        kv_dtype=compute.kv_dtype,
        block_size=compute.block_size,
    )
    hello = Hello(rank=rank, ranks=ranks, fingerprint=fingerprint)
    failures = SimpleQueue[Exception]()  # From other threads. The first ends the worker.
    server, service = _serve(place, addresses, hello, failures.put)

    def on_layer(loaded: int) -> None:
        if not failures.empty():  # A refused handshake need not wait for the whole model.
            raise failures.get()
        report("loading", done=loaded, total=spec.layers)

    started, kv_tokens = time.monotonic(), kv_blocks * compute.block_size
    decoder = Decoder(source, ops, experts, min(spec.context_length, kv_tokens), on_layer)
    runner = Runner(decoder, GrpcExchange(spec, rank, ranks), kv_blocks, compute)
    log.info(
        "loaded %s with experts %d to %d in %.1f s; threads: %d; KV pool: %d blocks (%s)",
        format_bytes(spec.weight_bytes(len(experts))),
        experts[0],
        experts[-1],
        time.monotonic() - started,
        threads,
        kv_blocks,
        format_bytes(kv_tokens * spec.kv_bytes_per_token(compute.kv_dtype)),
    )
    gc.freeze()  # A full collection over Paddle's modules would stall a step.
    info = WorkerInfo(
        fingerprint=fingerprint,
        kv_blocks=kv_blocks,
        context_length=spec.context_length,
        vocab_size=spec.vocab_size,
    )
    service.open(info, runner.run)
    try:
        raise failures.get()
    finally:
        server.stop(None)


def _group_addresses(place: WorkerPlace) -> list[str]:
    addresses = split_addresses(place.peers, "--peers")
    addresses = addresses or [join_address(place.host, place.grpc_port or DEFAULT_PORT)]
    if len(addresses) > MAX_RANKS:
        raise HeadwayError(f"--peers names {len(addresses)} workers; the limit is {MAX_RANKS}")
    if place.rank >= len(addresses):
        raise HeadwayError(
            f"--rank {place.rank} is outside a group of {len(addresses)}: "
            "--peers must list every worker, this one included"
        )
    return addresses


def _serve(
    place: WorkerPlace, addresses: list[str], hello: Hello, fail: Callable[[Exception], None]
) -> tuple[grpc.Server, WorkerService]:
    calls = len(addresses) + SPARE_CALLS
    server = grpc.server(
        ThreadPoolExecutor(calls), options=rpc.INTERNAL_SERVER, maximum_concurrent_rpcs=calls
    )
    health = rpc.Health(server, ["headway.v1.Worker", "headway.v1.Exchange"])
    group = Group(hello.rank, hello.ranks, lambda whole: health.set(serving=whole))
    service, peers = WorkerService(group, fail), Peers(group, hello, addresses, fail)
    add_WorkerServicer_to_server(service, server)
    add_ExchangeServicer_to_server(peers, server)
    port = place.grpc_port or int(addresses[hello.rank].rpartition(":")[2])
    log.log(DETAIL, "listening on %s", rpc.listen(server, place.host, port))
    server.start()
    peers.dial_lower_ranks()
    return server, service
