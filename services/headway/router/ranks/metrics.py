"""The router's Prometheus series of the ranks behind it."""

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headway.common.network.addresses import join_address
from headway.router.ranks.discovery import Mesh
from headway.v1.scheduler_pb2 import RankStatus

# Each is a field of RankStatus, and is served as headway_<field>.
_COUNTERS = {
    "steps": "Steps that the rank ran, empty ones included.",
    "empty_steps": "Steps that the rank ran with an empty batch.",
    "step_tokens": "Tokens in the rank's batches.",
    "prefill_tokens": "Prompt tokens computed.",
    "preemptions": "Times that a request lost its KV blocks and went back to the queue.",
    "prefix_cache_hit_tokens": "Prompt tokens that came from the prefix cache.",
    "kv_transfer_bytes": "Keys and values received from other ranks.",
    "kv_transfers": "Hand-offs' KV transfers to the rank that ended, whole or not.",
    "kv_transfer_failures": "KV transfers that failed, so that the rank computed the blocks.",
    "prefix_fetch_failures": "Fetches of a prefix that fell short, or whose peer did not answer.",
    "kv_store_errors": "Times that the rank could not read or write the store on disk.",
    "draft_tokens": "Guessed tokens that the rank's steps checked.",
    "accepted_draft_tokens": "Guessed tokens that were right.",
}
_GAUGES = {
    "kv_blocks_in_use": "KV blocks that requests and transfers hold, not merely cached ones.",
    "kv_blocks": "KV blocks in the pool.",
    "step_token_budget": "The token budget of the last batch.",
}
# Of a group that has split in two, these give the larger part.
_GROUP_GAUGES = {
    "group_ranks": "Members of the group's present epoch; 0 while it can run no step.",
    "group_configured_ranks": "The ranks that the group has when it is whole.",
}
# These are served as headway_rank_<field>.
_RANK_GAUGES = {
    "ready": "1 while the rank takes requests from this router.",
    "requests_waiting": "Requests in the rank's queue.",
    "requests_running": "Requests that run at the rank.",
    "backlog_tokens": "Tokens that the rank's requests must compute before they draw their next.",
}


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
        for kind, prefix, fields in (
            (CounterMetricFamily, "headway_", _COUNTERS),
            (GaugeMetricFamily, "headway_", _GAUGES),
            (GaugeMetricFamily, "headway_rank_", _RANK_GAUGES),
        ):
            for field, help in fields.items():
                family = kind(prefix + field, help, labels=["group", "rank"])
                for labels, same in by_label.items():
                    family.add_metric(labels, _total(same, field))
                yield family
        fetched = CounterMetricFamily(
            "headway_prefix_fetched_tokens",
            "Prompt tokens that were fetched, and not computed.",
            labels=["group", "rank", "source"],
        )
        for labels, same in by_label.items():
            for source in ("peer", "disk"):
                fetched.add_metric([*labels, source], _total(same, f"{source}_fetched_tokens"))
        yield fetched
        info = GaugeMetricFamily("headway_rank_info", "Always 1.", labels=["group", "rank", "role"])
        for labels, same in by_label.items():
            info.add_metric([*labels, same[0].role], 1)
        yield info

        for field, help in _GROUP_GAUGES.items():
            largest: dict[str, int] = {}
            for status in statuses:
                largest[status.group] = max(largest.get(status.group, 0), getattr(status, field))
            family = GaugeMetricFamily(f"headway_{field}", help, labels=["group"])
            for group, ranks in largest.items():
                family.add_metric([group], ranks)
            yield family

        waiting = _total(statuses, "requests_waiting") + self._mesh.held
        running = _total(statuses, "requests_running")
        usage = _total(statuses, "kv_blocks_in_use") / max(1, _total(statuses, "kv_blocks"))
        for name, help, value in (
            ("requests_waiting", "Requests in all queues, and held by this router.", waiting),
            ("requests_running", "Requests that run at any rank.", running),
            ("kv_cache_usage_ratio", "The share of KV blocks in use.", usage),
        ):
            yield GaugeMetricFamily(f"headway_{name}", help, value)


def scrape_targets(mesh: Mesh) -> list[dict[str, Any]]:
    """The schedulers' and workers' own metrics, for Prometheus's HTTP service discovery."""
    targets = []
    for link in mesh.links.values():
        host = link.address.rpartition(":")[0].strip("[]")
        if link.status.http_port:
            targets.append(join_address(host, link.status.http_port))
        if link.status.worker_http_address:
            targets.append(link.status.worker_http_address)
    return [{"targets": targets}]


def _total(statuses: list[RankStatus], field: str) -> float:
    return sum(float(getattr(status, field)) for status in statuses)
