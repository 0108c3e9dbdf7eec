"""Loads experts into free slots, on a thread beside the forward pass."""

import logging
import threading
from typing import TYPE_CHECKING

from prometheus_client import Counter

from headway.common.errors import HeadwayError
from headway.worker.group.placement.holdings import FREE, Job
from headway.worker.group.shared import SharedMember

if TYPE_CHECKING:
    from headway.models.decoder import Decoder

log = logging.getLogger(__name__)

TIDY_SECONDS = 15.0  # An expert that is no longer used keeps its memory for up to twice this.
RETRY_SECONDS = 5.0  # Between two looks at a checkpoint that could not be read.


class Loader:
    def __init__(
        self, shared: SharedMember, model: "Decoder", loads: Counter, stall_seconds: float
    ) -> None:
        self._shared = shared
        self._model = model
        self._layers = sorted(model.spec.sparse_layers)  # A job counts only these.
        self._ops = model.ops.beside()
        self._loads = loads
        self._stall_seconds = stall_seconds

    def run_next_job(self) -> None:
        with self._shared as member:
            job = member.take_job()
        if job is None:
            self._idle()
            return
        refusal = self._run_in_time(job)
        with self._shared as member:
            member.end_job(job, refusal)

    def _idle(self) -> None:
        """Returns when there may be a job. If none comes, it tidies or looks at the checkpoint."""
        shared, holdings = self._shared, self._shared.member.holdings
        shared.wait_for(lambda: holdings.has_job or holdings.has_unused or holdings.refusal)
        try:
            seconds = RETRY_SECONDS if holdings.refusal else TIDY_SECONDS
            shared.wait_for(lambda: holdings.has_job, seconds)
        except TimeoutError:
            if holdings.refusal:
                self._set_refusal(self._check_checkpoint())
            else:
                with shared:
                    holdings.tidy()

    def _set_refusal(self, refusal: str) -> None:
        with self._shared as member:
            member.set_refusal(refusal)

    def _check_checkpoint(self) -> str:
        try:
            self._model.weights.tensors.verify()
        except HeadwayError as error:
            return str(error)
        return ""

    def _run_in_time(self, job: Job) -> str:
        """Returns why the job failed, if it did. A read cannot be interrupted, but the group need
        not wait for it."""
        slow = f"reading one expert has taken over {self._stall_seconds:g} s (--stall-seconds)"
        timer = threading.Timer(self._stall_seconds, self._set_refusal, [slow])
        timer.start()
        try:
            if job.expert == FREE:
                self._model.release_expert(self._ops, self._layers[job.layer], job.slot)
            else:
                self._model.load_expert(self._ops, self._layers[job.layer], job.slot, job.expert)
                self._loads.inc()
        except HeadwayError as error:
            log.error("cannot load an expert: %s", error)
            return str(error)
        finally:
            timer.cancel()
        return ""
