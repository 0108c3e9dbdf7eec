"""The router's Prometheus series of the ranks behind it."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headway.common.network.addresses import join_address
from headway.router.ranks.discovery import Mesh
from headway.router.ranks.link import RankLink

# Each is a field of Counters, and is served as headway_<field>.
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
# Each has a name after "headway_", where a RankLink has its value, and its help.
_GAUGES = (
    ("kv_blocks", "info.worker.capacity.kv_blocks", "KV blocks in the pool."),
    (
        "kv_blocks_in_use",
        "status.load.kv_blocks_in_use",
        "KV blocks that requests and transfers hold, not merely cached ones.",
    ),
    ("step_token_budget", "status.load.step_token_budget", "The token budget of the last batch."),
    ("rank_ready", "ready", "1 while the rank takes requests from this router."),
    ("rank_requests_waiting", "status.load.requests_waiting", "Requests in the rank's queue."),
    ("rank_requests_running", "status.load.requests_running", "Requests that run at the rank."),
    (
        "rank_backlog_tokens",
        "status.load.backlog_tokens",
        "Tokens that the rank's requests must compute before they draw their next.",
    ),
)
# Each is a field of Membership. Of a group that has split in two, they give the larger part.
_GROUP_GAUGES = {
    "ranks": "Members of the group's present epoch; 0 while it can run no step.",
    "configured_ranks": "The ranks that the group has when it is whole.",
}


class RankCollector(Collector):
    """Repeats what the schedulers last said."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def collect(self) -> Iterator[Metric]:
        links = [link for link in self._mesh.links.values() if link.info.role]
        # Prometheus refuses a page with one series twice, so ranks with equal labels are added up.
        by_label: dict[tuple[str, str], list[RankLink]] = {}
        for link in links:
            by_label.setdefault((link.info.group, str(link.info.rank)), []).append(link)
        counters = [(name, f"status.counters.{name}", help) for name, help in _COUNTERS.items()]
        for kind, series in ((CounterMetricFamily, counters), (GaugeMetricFamily, _GAUGES)):
            for name, path, help in series:
                family = kind(f"headway_{name}", help, labels=["group", "rank"])
                for labels, same in by_label.items():
                    family.add_metric(labels, _total(same, path))
                yield family
        fetched = CounterMetricFamily(
            "headway_prefix_fetched_tokens",
            "Prompt tokens that were fetched, and not computed.",
            labels=["group", "rank", "source"],
        )
        for labels, same in by_label.items():
            for source in ("peer", "disk"):
                tokens = _total(same, f"status.counters.{source}_fetched_tokens")
                fetched.add_metric([*labels, source], tokens)
        yield fetched
        info = GaugeMetricFamily("headway_rank_info", "Always 1.", labels=["group", "rank", "role"])
        for labels, same in by_label.items():
            info.add_metric([*labels, same[0].info.role], 1)
        yield info

        for field, help in _GROUP_GAUGES.items():
            largest: dict[str, int] = {}
            for link in links:
                group, ranks = link.info.group, getattr(link.status.membership, field)
                largest[group] = max(largest.get(group, 0), ranks)
            family = GaugeMetricFamily(f"headway_group_{field}", help, labels=["group"])
            for group, ranks in largest.items():
                family.add_metric([group], ranks)
            yield family

        waiting = _total(links, "status.load.requests_waiting") + self._mesh.held.shares.total
        running = _total(links, "status.load.requests_running")
        blocks = _total(links, "info.worker.capacity.kv_blocks")
        usage = _total(links, "status.load.kv_blocks_in_use") / max(1, blocks)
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
        if link.info.http_port:
            targets.append(join_address(host, link.info.http_port))
        if link.info.worker.http_address:
            targets.append(link.info.worker.http_address)
    return [{"targets": targets}]


def _total(links: list[RankLink], path: str) -> float:
    return float(sum(map(attrgetter(path), links)))
