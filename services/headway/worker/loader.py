"""Loads experts into free slots, on a thread beside the forward pass."""

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from headway.common.errors import HeadwayError
from headway.models.loading.source import ModelSource
from headway.worker.group.membership import Group
from headway.worker.group.placement.holdings import FREE, Job
from headway.worker.metrics import WorkerMetrics

if TYPE_CHECKING:
    from headway.models.decoder import Decoder

log = logging.getLogger(__name__)

TIDY_SECONDS = 15.0  # An expert that is no longer used keeps its memory for up to twice this.
RETRY_SECONDS = 5.0  # Between two looks at a checkpoint that could not be read.


class Loader:
    def __init__(
        self, source: ModelSource, model: "Decoder", metrics: WorkerMetrics, stall_seconds: float
    ) -> None:
        self._source = source
        self._layers = list(model.expert_slots.values())
        self._ops = model.ops.beside()
        self._metrics = metrics
        self._stall_seconds = stall_seconds

    def start(self, group: Group, fail: Callable[[Exception], None]) -> None:
        threading.Thread(target=self._serve, args=(group, fail), daemon=True).start()

    def _serve(self, group: Group, fail: Callable[[Exception], None]) -> None:
        try:
            while True:
                if (job := group.wait_for_job(TIDY_SECONDS, RETRY_SECONDS)) is None:
                    group.set_refusal(self._check_checkpoint())
                else:
                    group.end_job(job, self._run_in_time(job, group))
        except Exception as error:
            fail(error)

    def _check_checkpoint(self) -> str:
        try:
            self._source.tensors.verify()
        except HeadwayError as error:
            return str(error)
        return ""

    def _run_in_time(self, job: Job, group: Group) -> str:
        """Returns why the job failed, if it did. A read cannot be interrupted, but the group need
        not wait for it."""
        slow = f"reading one expert has taken over {self._stall_seconds:g} s (--stall-seconds)"
        timer = threading.Timer(self._stall_seconds, group.set_refusal, [slow])
        timer.start()
        try:
            self._run(job)
        except HeadwayError as error:
            log.error("cannot load an expert: %s", error)
            return str(error)
        finally:
            timer.cancel()
        return ""

    def _run(self, job: Job) -> None:
        slots = self._layers[job.layer]
        if job.expert == FREE:
            slots.release(self._ops, job.slot)
            return
        slots.load(self._ops, job.slot, job.expert)
        self._metrics.expert_loads.inc()
