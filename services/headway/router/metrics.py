"""The router's Prometheus series of its own requests."""

from collections.abc import Callable, Set

from prometheus_client import Counter, Gauge, Histogram

from headway.common.service.probes import new_registry, seconds_buckets
from headway.router.memory import MemoryBudget
from headway.v1.inference_pb2 import Timings, Usage

# Each is about 15% above the last, so that a change of 20% always shows.
_SECONDS = seconds_buckets(-3, 3, 16)
_TENANT_SECONDS = seconds_buckets(-3, 3, 4)

MAX_TIMED_TENANTS = 256  # The rest share one histogram.
OTHER_TENANTS = "(others)"

TTFT_PARTS = ("router", "step_wait", "room_wait", "prefill")  # Timings has each, as <part>_seconds.
FAILURES = ("invalid_argument", "resource_exhausted", "unavailable", "aborted", "internal")
REFUSALS = ("unauthenticated", "permission_denied")
OUTCOMES = ("stop", "length", "tool_calls", "cancelled", *FAILURES, *REFUSALS)


class RequestMetrics:
    def __init__(self, tenants: Callable[[], Set[str]] = frozenset) -> None:
        """`tenants` gives the names of those that have a key now."""
        self._current_tenants = tenants
        self._tenants: dict[str, str] = {}  # Those that have series, with their histogram's label.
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
        self._tenant_first_token = self._histogram(
            "tenant_time_to_first_token",
            "Each tenant's time to first token.",
            "tenant",
            buckets=_TENANT_SECONDS,
        )
        self._tenant_tokens = self._counter(
            "tenant_tokens",
            "The usage of each tenant's ended requests. Cached tokens are a part of the prompt's.",
            "tenant",
            "kind",
        )
        # Prometheus's rate() misses what a series has counted before its first scrape.
        if len(names := tenants()) <= MAX_TIMED_TENANTS:
            for tenant in names:
                self._note(tenant)

    def watch(self, budget: MemoryBudget) -> None:
        self._gauge(
            "request_memory_bytes",
            "Memory that calls hold in this router, as its budget counts it.",
        ).set_function(lambda: budget.used)
        self._gauge("request_memory_limit_bytes", "This router's budget.").set(budget.limit)

    def first_token(self, timings: Timings, tenant: str) -> None:
        seconds = timings.time_to_first_token_seconds
        self._time_to_first_token.observe(seconds)
        self._note(tenant)
        self._tenant_first_token.labels(self._tenants[tenant]).observe(seconds)
        for field, histogram in self._parts.items():
            histogram.observe(getattr(timings, field))

    def ended(self, outcome: str, tenant: str = "") -> None:
        outcome = outcome if outcome in OUTCOMES else "internal"
        self._outcomes[outcome].inc()
        if tenant:
            self._note(tenant)
            self._tenant_requests.labels(tenant, outcome).inc()

    def used(self, tenant: str, usage: Usage, *, with_prompt: bool) -> None:
        """A prompt counts once it has given a token."""
        self._tenant_tokens.labels(tenant, "completion").inc(usage.completion_tokens)
        if with_prompt and usage.completion_tokens:
            self._tenant_tokens.labels(tenant, "prompt").inc(usage.prompt_tokens)
            self._tenant_tokens.labels(tenant, "cached").inc(usage.cached_tokens)

    def _note(self, tenant: str) -> None:
        """A tenant that has gone keeps its series, so that its last counts are scraped, until a new
        one finds no room."""
        if tenant in self._tenants:
            return
        if len(self._tenants) >= MAX_TIMED_TENANTS:
            for gone in self._tenants.keys() - self._current_tenants():
                del self._tenants[gone]
                for family in self._tenant_requests, self._tenant_tokens, self._tenant_first_token:
                    family.remove_by_labels({"tenant": gone})
        timed = sum(label != OTHER_TENANTS for label in self._tenants.values())
        self._tenants[tenant] = tenant if timed < MAX_TIMED_TENANTS else OTHER_TENANTS
        self._tenant_first_token.labels(self._tenants[tenant])

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"headway_{name}", help, labels, registry=self.registry)

    def _gauge(self, name: str, help: str) -> Gauge:
        return Gauge(f"headway_{name}", help, registry=self.registry)

    def _histogram(
        self, name: str, help: str, *labels: str, buckets: list[float] = _SECONDS
    ) -> Histogram:
        return Histogram(
            f"headway_{name}_seconds", help, labels, buckets=buckets, registry=self.registry
        )
