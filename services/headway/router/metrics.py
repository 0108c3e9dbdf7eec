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
        Gauge(
            "headway_router_start_time_seconds", "When this router started.", registry=self.registry
        ).set_to_current_time()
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
        self.replays = Counter(
            "headway_replays", "Times that a request lost its rank.", registry=self.registry
        )
        self.generated_tokens = Counter(
            "headway_generated_tokens", "Tokens that have left the router.", registry=self.registry
        )
        ended = Counter(
            "headway_requests", "Requests, by how they ended.", ["outcome"], registry=self.registry
        )
        self._outcomes = {outcome: ended.labels(outcome) for outcome in OUTCOMES}
        self._tenant_requests = Counter(
            "headway_tenant_requests",
            "Each tenant's requests, by how they ended.",
            ["tenant", "outcome"],
            registry=self.registry,
        )
        self._tenant_tokens = Counter(
            "headway_tenant_tokens",
            "The usage of each tenant's ended requests. Cached tokens are a part of the prompt's.",
            ["tenant", "kind"],
            registry=self.registry,
        )

    def watch(self, budget: MemoryBudget) -> None:
        Gauge(
            "headway_request_memory_bytes",
            "Memory that calls hold in this router, as its budget counts it.",
            registry=self.registry,
        ).set_function(lambda: budget.used)
        Gauge(
            "headway_request_memory_limit_bytes", "This router's budget.", registry=self.registry
        ).set(budget.limit)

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

    def _histogram(self, name: str, help: str, *labels: str) -> Histogram:
        return Histogram(
            f"headway_{name}_seconds", help, labels, buckets=_SECONDS, registry=self.registry
        )
