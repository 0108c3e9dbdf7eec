"""What a scheduler tells operators: metrics of its batches; a log line and spans for a request."""

import time

from prometheus_client import Histogram

from headway.common.service import logs
from headway.common.service.probes import new_registry
from headway.common.service.tracing import Tracer
from headway.scheduler.policy.request import Request
from headway.scheduler.settings import SchedulerPlace
from headway.v1.scheduler_pb2 import Submission


class Telemetry:
    def __init__(self, place: SchedulerPlace, tracer: Tracer) -> None:
        self.registry = new_registry()
        self._tracer = tracer
        self._open: dict[int, tuple[Request, str, str]] = {}

        def histogram(name: str, help: str, buckets: list[float]) -> Histogram:
            family = Histogram(
                f"headway_scheduler_{name}",
                help,
                ["group", "rank"],
                buckets=buckets,
                registry=self.registry,
            )
            return family.labels(place.group, place.rank)

        tenths = [tenth / 10 for tenth in range(11)]
        self._fill = histogram("batch_fill_ratio", "A batch's tokens over its budget.", tenths)
        doubling = [0.0, *(2.0**power for power in range(15))]
        self._tokens = histogram("batch_tokens", "The tokens of a batch.", doubling)

    def batch(self, tokens: int, budget: int) -> None:
        self._fill.observe(tokens / budget)
        self._tokens.observe(tokens)

    def begin(self, request: Request, submission: Submission) -> None:
        if self._tracer.on or logs.logging_requests():
            self._open[request.id] = (request, submission.request_id, submission.traceparent)

    def end(self, id: int, outcome: str) -> None:
        if id not in self._open:
            return
        request, request_id, traceparent = self._open.pop(id)
        admission = request.first_admission
        now = time.monotonic()
        fields: logs.Fields = {"request_id": request_id, "outcome": outcome, "drawn": request.drawn}
        fields |= {"cached_tokens": admission.cached_tokens} if admission else {}
        logs.log_request("a request left the rank", fields)
        if not self._tracer.on:
            return
        stages = [("queue", request.arrived)]
        if admission is not None:
            admitted = request.arrived + admission.queue_seconds
            stages.append(("kv_transfer" if request.fetched_lease else "prefill", admitted))
            if request.drawn:
                stages.append(
                    ("lease" if request.lease else "decode", admitted + admission.prefill_seconds)
                )
        span = self._tracer.start("rank", traceparent, request.arrived)
        for (name, start), (_, end) in zip(stages, [*stages[1:], ("", now)], strict=True):
            self._tracer.start(name, span.traceparent, start).end({}, at=end)
        span.end(fields, failed=outcome in ("lost", "failed"))
