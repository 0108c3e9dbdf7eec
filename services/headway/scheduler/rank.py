"""Joins the scheduling core to its worker's messages and its routers' requests."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import Protocol

from grpc import StatusCode

from headway.common.errors import RequestError, invalid
from headway.common.process import DETAIL
from headway.scheduler.core import Counters, Scheduler
from headway.scheduler.dispatch import Dispatcher
from headway.scheduler.request import Progress, Request
from headway.scheduler.settings import SchedulerPlace, Scheduling
from headway.v1.scheduler_pb2 import RankStatus, Submission
from headway.v1.worker_pb2 import AttachResponse, Batch, ForwardComplete, GroupState, WorkerInfo

log = logging.getLogger(__name__)


class Owner(Protocol):
    """The stream of the router that a request came from."""

    def progress(self, progress: Progress, result: ForwardComplete) -> None: ...

    def fail(self, request_id: int, error: RequestError) -> None: ...


class Rank:
    """It lives as long as the process; its dispatcher, only as long as an epoch."""

    def __init__(self, place: SchedulerPlace, settings: Scheduling) -> None:
        self._place, self._settings = place, settings
        self._counters = Counters()
        self._ids = itertools.count(1)
        self._info = WorkerInfo()
        self._max_model_len = 0
        self._cause = f"its worker at {place.worker} has not answered yet"
        self._dispatcher: Dispatcher | None = None
        self._owners: dict[int, Owner] = {}
        self.watchers: set[Callable[[], None]] = set()  # Called when the status may have changed.

    @property
    def ready(self) -> bool:
        return self._dispatcher is not None

    def submit(self, submission: Submission, owner: Owner) -> int:
        """Returns the request's id at this rank."""
        if self._dispatcher is None:
            raise self._unavailable()
        self._check(submission)
        if self._dispatcher.waiting >= self._settings.max_queue:
            raise RequestError(
                StatusCode.RESOURCE_EXHAUSTED,
                f"the queue of {self._name} is full: {self._settings.max_queue} requests "
                "are waiting (--max-queue)",
            )
        request = Request.of(next(self._ids), submission, time.monotonic())
        self._owners[request.id] = owner
        self._dispatcher.submit(request, request.arrived)
        self._changed()
        return request.id

    def cancel(self, request_id: int) -> None:
        if self._owners.pop(request_id, None) is not None and self._dispatcher is not None:
            self._dispatcher.cancel(request_id)
            self._changed()

    def on_worker_message(self, message: AttachResponse, send: Callable[[Batch], None]) -> None:
        kind, now = message.WhichOneof("kind"), time.monotonic()
        if kind == "info":
            self._meet(message.info)
        elif kind == "group":
            self._regroup(message.group, send)
        elif kind == "wake" and self._dispatcher is not None:
            self._dispatcher.wake(message.wake, now)
            return
        elif kind == "forward_complete" and self._dispatcher is not None:
            result = message.forward_complete
            for progress in self._dispatcher.complete(result, now):
                ended = progress.finish or progress.token == -1
                owners = self._owners.pop if ended else self._owners.__getitem__
                owners(progress.request.id).progress(progress, result)
        self._changed()

    def leave_group(self, cause: str) -> None:
        """Fails every request and forgets the cache, as the worker does."""
        if cause != self._cause:
            log.log(logging.WARNING if self.ready else DETAIL, "not ready: %s", cause)
        self._dispatcher, self._cause = None, cause
        owners, self._owners = self._owners, {}
        for request_id, owner in owners.items():
            owner.fail(request_id, self._unavailable())
        self._changed()

    def status(self) -> RankStatus:
        status = RankStatus(
            group=self._place.group,
            rank=self._place.rank,
            cause=self._cause,
            fingerprint=self._info.fingerprint,
            max_model_len=self._max_model_len,
            kv_blocks=self._info.kv_blocks,
            **vars(self._counters),
        )
        if self._dispatcher is not None:
            status.ready = True
            status.requests_waiting = self._dispatcher.waiting
            status.requests_running = len(self._dispatcher.scheduler.running)
            status.kv_blocks_in_use = self._dispatcher.scheduler.pool.in_use
        return status

    @property
    def _name(self) -> str:
        return f"rank {self._place.rank} of group {self._place.group}"

    def _unavailable(self) -> RequestError:
        return RequestError(StatusCode.UNAVAILABLE, f"{self._name} is not ready: {self._cause}")

    def _meet(self, info: WorkerInfo) -> None:
        self._info = info
        asked, size = self._settings.max_model_len, info.fingerprint.block_size
        limits = [
            (asked or info.context_length + 1, "--max-model-len"),
            (info.context_length, "the model's context"),
            (info.kv_blocks * size, f"the KV pool, {info.kv_blocks} blocks of {size} tokens"),
        ]
        self._max_model_len, source = min(limits, key=lambda limit: limit[0])
        level = logging.WARNING if asked and asked > self._max_model_len else logging.INFO
        log.log(level, "the context limit is %d tokens, set by %s", self._max_model_len, source)

    def _regroup(self, state: GroupState, send: Callable[[Batch], None]) -> None:
        if not state.epoch:
            self.leave_group(state.cause)
            return
        size = self._info.fingerprint.block_size
        scheduler = Scheduler(self._settings, self._info.kv_blocks, size, self._counters)
        eager = self._settings.dispatch == "eager"
        self._dispatcher, self._cause = Dispatcher(scheduler, state.epoch, send, eager=eager), ""
        log.log(DETAIL, "ready")

    def _check(self, submission: Submission) -> None:
        """The router checks requests. This repeats only what would bring the worker down."""
        prompt, sampling = submission.prompt_token_ids, submission.sampling
        if not 0 < len(prompt) < len(prompt) + submission.max_tokens <= self._max_model_len:
            raise invalid(
                f"{len(prompt)} prompt tokens and max_tokens {submission.max_tokens} do not fit "
                f"the context of {self._max_model_len} tokens"
            )
        ids = [*prompt, *sampling.logit_bias, sampling.logprobs, sampling.prompt_logprobs]
        if min(ids) < 0 or max(ids) >= self._info.vocab_size:
            raise invalid(
                f"a token id or count is outside the vocabulary of {self._info.vocab_size}"
            )

    def _changed(self) -> None:
        for watcher in self.watchers:
            watcher()
