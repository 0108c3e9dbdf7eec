"""The router's Prometheus series: its own requests, and the ranks behind it."""

from collections.abc import Iterator

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headway.router.mesh import Mesh
from headway.v1.scheduler_pb2 import RankStatus

# 1 ms to 10 minutes, each about 15% above the last, so that a change of 20% always shows.
_SECONDS = [float(f"{10 ** (step / 16):.3g}") for step in range(-48, 46)]

# Each is a field of RankStatus, and is served as headway_<field>.
_RANK_COUNTERS = {
    "steps": "Steps that the rank ran, empty ones included.",
    "empty_steps": "Steps that the rank ran with an empty batch.",
    "prefill_tokens": "Prompt tokens computed.",
    "preemptions": "Times that a request lost its KV blocks and went back to the queue.",
    "prefix_cache_hit_tokens": "Prompt tokens that came from the prefix cache.",
    "kv_transfer_bytes": "Keys and values received from other ranks.",
    "kv_transfers": "KV transfers to the rank that ended, whole or not.",
    "kv_transfer_failures": "KV transfers that failed, so that the rank computed the blocks.",
    "kv_transfer_seconds": "The time that KV transfers to the rank took.",
}
_RANK_GAUGES = {
    "ready": "1 while the rank takes requests from this router.",
    "kv_blocks_in_use": "KV blocks that requests and transfers hold, not merely cached ones.",
    "kv_blocks": "KV blocks in the pool.",
    "step_token_budget": "The token budget of the last batch.",
}
_RENAMED = {"ready": "rank_ready"}


class RequestMetrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()
        self.registry = CollectorRegistry()
        self.time_to_first_token = self._histogram(
            "time_to_first_token", "From arrival at the router to the first token leaving it."
        )
        self.inter_token_latency = self._histogram(
            "inter_token_latency", "Between two tokens of one stream leaving the router."
        )
        self.duration = self._histogram(
            "request_duration", "From arrival at the router to the last token leaving it."
        )
        self.replays = Counter(
            "headway_replays", "Times that a request lost its rank.", registry=self.registry
        )

    def _histogram(self, name: str, help: str) -> Histogram:
        return Histogram(f"headway_{name}_seconds", help, buckets=_SECONDS, registry=self.registry)


class RankCollector(Collector):
    """Repeats what the schedulers last said."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def collect(self) -> Iterator[Metric]:
        statuses = [link.status for link in self._mesh.links.values() if link.status.role]
        # Prometheus refuses a page with one series twice, so ranks with equal labels are added up.
        by_label: dict[tuple[str, str], list[RankStatus]] = {}
        for status in statuses:
            by_label.setdefault((status.group, str(status.rank)), []).append(status)
        for kind, fields in (
            (CounterMetricFamily, _RANK_COUNTERS),
            (GaugeMetricFamily, _RANK_GAUGES),
        ):
            for field, help in fields.items():
                family = kind(
                    f"headway_{_RENAMED.get(field, field)}", help, labels=["group", "rank"]
                )
                for labels, same in by_label.items():
                    family.add_metric(labels, _total(same, field))
                yield family

        waiting, running = (
            _total(statuses, "requests_waiting") + self._mesh.held,
            _total(statuses, "requests_running"),
        )
        usage = _total(statuses, "kv_blocks_in_use") / max(1, _total(statuses, "kv_blocks"))
        yield GaugeMetricFamily("headway_requests_waiting", "Requests in all queues.", waiting)
        yield GaugeMetricFamily(
            "headway_requests_running", "Requests that hold KV blocks.", running
        )
        yield GaugeMetricFamily(
            "headway_kv_cache_usage_ratio", "The share of KV blocks in use.", usage
        )


def _total(statuses: list[RankStatus], field: str) -> float:
    return sum(float(getattr(status, field)) for status in statuses)
