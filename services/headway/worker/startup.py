"""From a model's name to a runner that can take steps."""

import logging
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING

from headway.common.errors import HeadwayError
from headway.common.host.resources import cpu_quota, format_bytes
from headway.common.model import model_files
from headway.common.model.fingerprint import tokenizer_digest
from headway.common.model.versions import NUMERICS_VERSION
from headway.common.service.process import report
from headway.engine import devices, gpu_memory, runtime
from headway.engine.memory import (
    losses_outlived,
    plan_memory,
    pool_bytes,
    state_slots,
    weight_bytes,
    window_blocks,
)
from headway.engine.settings import Compute
from headway.models.loading.source import ModelConfig, ModelSource
from headway.v1.batch_pb2 import Capacity
from headway.v1.fingerprint_pb2 import Fingerprint
from headway.v1.worker_pb2 import WorkerInfo
from headway.worker.group.membership import Group
from headway.worker.group.placement.holdings import Holdings
from headway.worker.group.recent_load import RecentLoad
from headway.worker.metrics import WorkerMetrics
from headway.worker.watchdog import Watchdog

if TYPE_CHECKING:
    from headway.engine.exchange.transport import Transport
    from headway.engine.runner import Runner

log = logging.getLogger(__name__)


class Startup:
    """Checks the model and starts Paddle. `info` is known before any weight is loaded."""

    def __init__(self, model: str, rank: int, addresses: list[str], compute: Compute) -> None:
        self._rank = rank
        self._addresses = addresses
        self._compute = compute = devices.resolve(compute)
        spec = ModelConfig(model_files.fetch(model, weights=False)).spec
        self._experts = spec.expert_shares(len(addresses))[rank]
        gpu = devices.open_gpu(compute, rank)
        self._gpu = gpu
        if gpu:
            devices.check_fit(spec, compute)
        elif compute.device == "auto" and rank == 0 and (mismatch := devices.mismatch()):
            log.warning("running on the CPU, because %s", mismatch)
        free_bytes = gpu.free_bytes if gpu else None
        if compute.redundant_experts and compute.exchange == "collective":
            raise HeadwayError("--redundant-experts does not work with --exchange collective")
        self._memory = plan_memory(spec, len(addresses), compute, free_bytes)
        folder = model_files.fetch(model, weights=compute.load_format != "dummy")
        source = ModelSource(folder, compute.load_format)
        self._source = source
        weights_digest = source.tensors.pin()
        for warning in source.warnings():
            log.warning("%s", warning)
        self._threads = compute.threads or cpu_quota()
        self._ops = runtime.start(compute, self._threads, gpu.number if gpu else None)
        self.info = WorkerInfo(
            fingerprint=Fingerprint(
                model_config=source.config.digest,
                model_weights=weights_digest,
                kernels=self._ops.identity,
                kv_dtype=compute.kv_dtype,
                block_size=compute.block_size,
                tokenizer=tokenizer_digest(folder),
                numerics_version=NUMERICS_VERSION,
                llguidance_version=version("llguidance"),
            ),
            capacity=Capacity(
                kv_blocks=self._memory.kv_blocks,
                window=spec.window,
                window_blocks=window_blocks(spec, self._memory.kv_blocks, compute),
                state_slots=state_slots(spec, self._memory.kv_blocks, compute),
                context_length=spec.context_length,
                vocab_size=spec.vocab_size,
                checks_drafts=True,
                max_step_tokens=self._memory.step_tokens,
            ),
        )

    def load(
        self,
        check: Callable[[], None],
        metrics: WorkerMetrics,
        watchdog: Watchdog,
        group: Group,
        fail: Callable[[Exception], None],
    ) -> "Runner":
        """Ends by joining the group. `check` is called after each layer, and raises to give up."""
        from headway.engine import warm_up
        from headway.engine.exchange.collective import CollectiveExchange
        from headway.engine.kv_cache import KvCache
        from headway.engine.runner import Runner
        from headway.models.decoder import Decoder, Share
        from headway.worker.loader import Loader

        spec, compute, experts = self._source.config.spec, self._compute, self._experts

        def on_layer(loaded: int) -> None:
            check()
            report("loading", done=loaded, total=spec.layers)

        started = time.monotonic()
        kv_blocks = self.info.capacity.kv_blocks
        kv_tokens = kv_blocks * compute.block_size
        positions = min(spec.context_length, kv_tokens)
        share = Share(self._rank, len(self._addresses), experts, self._memory.slots)
        decoder = Decoder(self._source, self._ops, share, positions, on_layer)
        shares_experts = share.ranks > 1 and bool(spec.sparse_layers)
        moves_experts = shares_experts and compute.exchange != "collective"
        load = None
        if moves_experts and compute.rebalance_seconds:
            load = RecentLoad(compute.rebalance_seconds, group.review)
        window_count = self.info.capacity.window_blocks
        state_count = self.info.capacity.state_slots
        kv = KvCache(spec, self._ops, kv_blocks, window_count, compute, state_count)
        if self._gpu and compute.kernels == "native":
            tokens = self.info.capacity.max_step_tokens
            warm_up.warm_up(decoder, kv, compute.block_size, tokens, share.ranks)
            nccl_bytes = gpu_memory.nccl_bytes(spec, share.ranks, compute)
            warm_up.check_room_for_nccl(self._gpu.number, nccl_bytes)
        transport = self._transport()
        if isinstance(transport, CollectiveExchange):
            group.connect_each_epoch(transport.connect, fail)
        runner = Runner(decoder, transport, kv, compute, metrics, watchdog, load)
        log.info(
            "loaded %s%s in %.1f s; formats: %s; %s; KV pool: %d blocks%s%s (%s); "
            "steps of up to %d tokens",
            format_bytes(weight_bytes(spec, len(experts), compute)),
            f" with experts {experts[0]} to {experts[-1]}" if experts else "",
            time.monotonic() - started,
            ", ".join(sorted(decoder.weights.formats)),
            f"GPU {gpu.number}: {gpu.name}" if (gpu := self._gpu) else f"threads: {self._threads}",
            kv_blocks,
            f" and {window_count} window blocks" if window_count else "",
            f" and {state_count} state slots" if state_count else "",
            format_bytes(pool_bytes(spec, kv_blocks, compute)),
            self.info.capacity.max_step_tokens,
        )
        metrics.holdings = Holdings(len(spec.sparse_layers), spec.experts, experts, share.slots)
        if moves_experts:
            self._log_room()
        else:
            metrics.holdings.refuse("--exchange collective does not move experts")
        group.loaded(metrics.holdings, load)
        if moves_experts:
            Loader(self._source, decoder, metrics, compute.stall_seconds).start(group, fail)
        return runner

    def _log_room(self) -> None:
        spec, ranks, slots = self._source.config.spec, len(self._addresses), self._memory.slots
        log.info(
            "there is room for %d of the %d experts of each layer; "
            "with as much on every rank, the group outlives the loss of %d of its %d ranks",
            slots,
            spec.experts,
            losses_outlived(spec, ranks, slots),
            ranks,
        )

    def _transport(self) -> "Transport":
        from headway.engine.exchange.collective import CollectiveExchange
        from headway.engine.exchange.communicator import for_device
        from headway.engine.exchange.grpc_exchange import GrpcExchange
        from headway.engine.exchange.shared_memory import SharedMemoryTransport
        from headway.ops.cpu import CpuOps

        spec, ops, choice = self._source.config.spec, self._ops, self._compute.exchange
        rank, ranks = self._rank, len(self._addresses)
        if ranks > 1 and spec.sparse_layers:
            if choice == "collective":
                return CollectiveExchange(
                    spec, rank, ranks, for_device(rank, self._addresses), ops.copies
                )
            if choice != "grpc" and isinstance(ops, CpuOps):
                return SharedMemoryTransport(spec, rank, ops, self._threads)
            if choice == "auto":
                log.info("the expert exchange uses grpc, because shm needs the native CPU kernels")
        return GrpcExchange(spec, rank, ops.copies)
