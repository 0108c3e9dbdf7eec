"""The router's series by tenant, as tenants come and go."""

from headway.router.metrics import MAX_TIMED_TENANTS, OTHER_TENANTS, RequestMetrics
from headway.v1.inference_pb2 import Timings, Usage

TIMED = "headway_tenant_time_to_first_token_seconds_count"


def serve(metrics, tenants):
    for tenant in tenants:
        metrics.first_token(Timings(), tenant)
        metrics.ended("stop", tenant)
        metrics.used(tenant, Usage(completion_tokens=1), with_prompt=True)


def by_tenant(metrics, name=""):
    samples = [one for family in metrics.registry.collect() for one in family.samples]
    labelled = [one for one in samples if "tenant" in one.labels and one.name.startswith(name)]
    return {one.labels["tenant"]: one.value for one in labelled}


def test_a_tenants_histogram_is_there_before_its_first_request():
    assert by_tenant(RequestMetrics(lambda: {"a", "b"}), TIMED) == {"a": 0, "b": 0}


def test_tenants_beyond_the_limit_share_one_histogram_and_keep_their_own_counts():
    names = [f"t{number}" for number in range(MAX_TIMED_TENANTS + 5)]
    metrics = RequestMetrics(lambda: {*names})
    serve(metrics, names)
    assert by_tenant(metrics, TIMED) == dict.fromkeys(names[:-5], 1) | {OTHER_TENANTS: 5}
    assert by_tenant(metrics, "headway_tenant_requests_total") == dict.fromkeys(names, 1)


def test_tenants_that_have_gone_keep_their_series_until_the_room_is_needed():
    current = {"stays"}
    metrics = RequestMetrics(lambda: current)
    serve(metrics, ["stays", *map(str, range(MAX_TIMED_TENANTS - 1))])
    assert len(by_tenant(metrics)) == MAX_TIMED_TENANTS
    current.add("new")
    serve(metrics, ["new"])
    assert by_tenant(metrics).keys() == by_tenant(metrics, TIMED).keys() == current
