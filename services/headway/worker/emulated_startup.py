"""The start-up of `--device emulated`, which needs a config and a tokenizer but no weights."""

import logging
from collections.abc import Callable

from headway.common.model import model_files
from headway.common.model.fingerprint import tokenizer_digest
from headway.common.steps.cost import StepCost
from headway.engine import devices
from headway.engine.emulated import EmulatedRunner
from headway.engine.settings import Compute
from headway.models.loading.source import ModelConfig
from headway.v1.batch_pb2 import Capacity
from headway.v1.fingerprint_pb2 import Fingerprint
from headway.v1.worker_pb2 import WorkerInfo
from headway.worker.group.membership import Group
from headway.worker.metrics import WorkerMetrics

log = logging.getLogger(__name__)

DEFAULT_KV_BLOCKS = 8192


class EmulatedStartup:
    def __init__(self, model: str, compute: Compute, cost: StepCost) -> None:
        devices.usable_gpus(compute)  # It refuses flags that do not go together.
        folder = model_files.fetch(model, weights=False)
        config = ModelConfig(folder)
        spec = config.spec
        self._cost = cost
        # The lowest ids are often special tokens, which would give no text.
        ordinary = range(spec.vocab_size // 4, spec.vocab_size)
        self._token = next((token for token in ordinary if token not in config.end_ids), 0)
        self.info = WorkerInfo(
            fingerprint=Fingerprint(
                model_config=config.digest,
                kernels="emulated",
                block_size=compute.block_size,
                tokenizer=tokenizer_digest(folder),
            ),
            capacity=Capacity(
                kv_blocks=compute.kv_blocks or DEFAULT_KV_BLOCKS,
                context_length=spec.context_length,
                vocab_size=spec.vocab_size,
            ),
        )

    def load(
        self,
        check: Callable[[], None],
        metrics: WorkerMetrics,
        watchdog: object,
        group: Group,
        fail: object,
    ) -> EmulatedRunner:
        check()
        log.warning("the device is emulated: no model runs, and every output is the same token")
        group.loaded(metrics.holdings, None)
        return EmulatedRunner(self._cost, self._token, metrics)
