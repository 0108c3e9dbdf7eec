"""The router's Prometheus series of its own requests."""

from prometheus_client import Counter, Gauge, Histogram

from headway.common.service.probes import new_registry, seconds_buckets
from headway.router.memory import MemoryBudget
from headway.v1.inference_pb2 import Timings, Usage

# Each is about 15% above the last, so that a change of 20% always shows.
_SECONDS = seconds_buckets(-3, 3, 16)

TTFT_PARTS = ("router", "step_wait", "room_wait", "prefill")  # Timings has each, as <part>_seconds.
FAILURES = ("invalid_argument", "resource_exhausted", "unavailable", "aborted", "internal")
REFUSALS = ("unauthenticated", "permission_denied")
OUTCOMES = ("stop", "length", "tool_calls", "cancelled", *FAILURES, *REFUSALS)


class RequestMetrics:
    def __init__(self) -> None:
        self.registry = new_registry()
        self._gauge("router_start_time_seconds", "When this router started.").set_to_current_time()
        self._time_to_first_token = self._histogram(
            "time_to_first_token", "From arrival at the router to the first token leaving it."
        )
        parts = self._histogram(
            "ttft_part", "Parts that add up to the time to first token.", "part"
        )
        self._parts = {f"{part}_seconds": parts.labels(part) for part in TTFT_PARTS}
        self.inter_token_latency = self._histogram(
            "inter_token_latency", "Between two tokens of one stream leaving the router."
        )
        self.duration = self._histogram(
            "request_duration", "From arrival at the router to the last token leaving it."
        )
        self.replays = self._counter("replays", "Times that a request lost its rank.")
        self.generated_tokens = self._counter(
            "generated_tokens", "Tokens that have left the router."
        )
        ended = self._counter("requests", "Requests, by how they ended.", "outcome")
        self._outcomes = {outcome: ended.labels(outcome) for outcome in OUTCOMES}
        self._tenant_requests = self._counter(
            "tenant_requests", "Each tenant's requests, by how they ended.", "tenant", "outcome"
        )
        self._tenant_tokens = self._counter(
            "tenant_tokens",
            "The usage of each tenant's ended requests. Cached tokens are a part of the prompt's.",
            "tenant",
            "kind",
        )

    def watch(self, budget: MemoryBudget) -> None:
        self._gauge(
            "request_memory_bytes",
            "Memory that calls hold in this router, as its budget counts it.",
        ).set_function(lambda: budget.used)
        self._gauge("request_memory_limit_bytes", "This router's budget.").set(budget.limit)

    def first_token(self, timings: Timings) -> None:
        self._time_to_first_token.observe(timings.time_to_first_token_seconds)
        for field, histogram in self._parts.items():
            histogram.observe(getattr(timings, field))

    def ended(self, outcome: str, tenant: str = "") -> None:
        outcome = outcome if outcome in OUTCOMES else "internal"
        self._outcomes[outcome].inc()
        if tenant:
            self._tenant_requests.labels(tenant, outcome).inc()

    def used(self, tenant: str, usage: Usage, *, with_prompt: bool) -> None:
        """A prompt counts once it has given a token."""
        self._tenant_tokens.labels(tenant, "completion").inc(usage.completion_tokens)
        if with_prompt and usage.completion_tokens:
            self._tenant_tokens.labels(tenant, "prompt").inc(usage.prompt_tokens)
            self._tenant_tokens.labels(tenant, "cached").inc(usage.cached_tokens)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"headway_{name}", help, labels, registry=self.registry)

    def _gauge(self, name: str, help: str) -> Gauge:
        return Gauge(f"headway_{name}", help, registry=self.registry)

    def _histogram(self, name: str, help: str, *labels: str) -> Histogram:
        return Histogram(
            f"headway_{name}_seconds", help, labels, buckets=_SECONDS, registry=self.registry
        )
