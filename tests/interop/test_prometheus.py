"""A real Prometheus, with the shipped config, over two routers and a disaggregated mesh."""

import json
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.certificates import issue
from tests.support.cluster import HTTP, wait_until
from tests.support.manifests import DEPLOY, program

pytestmark = pytest.mark.interop

REQUESTS = 24
LONG = 3000  # Tokens: seconds of decoding, so that the request is still running at the kill.


def promtool(*arguments, **options):
    done = subprocess.run(
        [program("promtool"), *arguments], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_passes_the_config_and_the_rule_tests():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    promtool("test", "rules", Path(__file__).with_name("rules_test.yml"))


def timed(front, index):
    """The seconds to the first token, as the client saw them, and the response's own timings."""
    sent = time.monotonic()
    stream = front.client.generate([index] * 1500, max_tokens=5, ignore_eos=True)
    next(stream)
    seconds = time.monotonic() - sent
    *_, last = stream
    assert last.finish_reason
    return seconds, last.timings


def decoding_rank(front):
    *decode, _prefill = front.series("rank_requests_running")
    return str(decode.index(1)) if sorted(decode) == [0, 1] else None


def test_it_counts_every_request_once_and_every_query_runs(cluster, tiny_model, tmp_path):
    import yaml  # Only `make test-interop` installs it.

    tls = issue(tmp_path / "mesh", "headway").mesh
    flags = ("--prefill-ranks", 1, "--decode-ranks", 2, "--kv-blocks", 4096, *tls)
    one = cluster.serve(tiny_model, *flags).wait_ready(3)
    two = cluster.router(tiny_model, one.schedulers, *tls).wait_ready(3)
    addresses = [front.url.removeprefix("http://") for front in (one, two)]
    config = (DEPLOY / "prometheus/prometheus.yml").read_text()
    config = config.replace('["127.0.0.1:8000"]', json.dumps(addresses))
    (tmp_path / "prometheus.yml").write_text(config.replace("127.0.0.1:8000", addresses[0]))
    shutil.copy(DEPLOY / "prometheus/rules.yml", tmp_path)
    address = cluster.address()
    cluster.run(
        "prometheus",
        *(program("prometheus"), f"--config.file={tmp_path / 'prometheus.yml'}"),
        *(f"--storage.tsdb.path={tmp_path / 'data'}", f"--web.listen-address={address}"),
    )

    def ask(path, **parameters):
        url = f"http://{address}/api/v1/{path}"
        return HTTP.get(url, params=parameters).raise_for_status().json()["data"]

    def value(query):
        try:
            return next((float(r["value"][1]) for r in ask("query", query=query)["result"]), None)
        except httpx.HTTPError:  # It is still starting.
            return None

    wait_until(lambda: value("sum(up)") == 2 + 6, "both routers, and each scheduler and worker")
    assert value("count(headway_certificate_expiry_time_seconds > time())") == 2 + 6
    with ThreadPoolExecutor(4) as pool:
        requests = list(pool.map(timed, [one, two] * (REQUESTS // 2), range(REQUESTS - 1)))
    two.wait_idle()
    sent = time.monotonic()
    stream = two.client.generate("x", max_tokens=LONG, ignore_eos=True)
    next(stream)
    seconds = time.monotonic() - sent
    next(stream)
    # Its group outlives a rank, so only the loss of its own decode rank replays it.
    rank = wait_until(lambda: decoding_rank(two), "a decode rank to report the request")
    one.service.children(f"headway worker --rank {rank} --role decode")[0].kill()
    *_, last = stream
    assert last.usage.completion_tokens == LONG
    seen, timings = zip(*requests, (seconds, last.timings), strict=True)

    wait_until(lambda: value('sum(headway_requests_total{outcome="length"})') == REQUESTS)
    assert value("sum(headway_time_to_first_token_seconds_count)") == REQUESTS
    assert value("sum(headway_replays_total)") == 1
    total = value("sum(headway_time_to_first_token_seconds_sum)")
    print(f"mean TTFT: {total / REQUESTS:.4f} s here, {sum(seen) / REQUESTS:.4f} s at the client")
    assert total == pytest.approx(sum(seen), rel=0.1)
    for part in ("router", "step_wait", "room_wait", "prefill"):  # test_dispatch.py checks each.
        told = sum(getattr(one, f"{part}_seconds") for one in timings)
        assert value(f'sum(headway_ttft_part_seconds_sum{{part="{part}"}})') == pytest.approx(told)
    wait_until(lambda: value('ALERTS{alertname="HeadwayReplays"}'))

    rules = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())
    panels = json.loads((DEPLOY / "grafana/headway.json").read_text())["panels"]
    shown = [t["expr"].replace("$__rate_interval", "5m") for p in panels for t in p["targets"]]
    known = set(ask("label/__name__/values"))
    for query in [*shown, *(rule["expr"] for group in rules["groups"] for rule in group["rules"])]:
        assert set(re.findall(r"headway[\w:]+", query)) <= known, query
        assert ask("query", query=query)["result"] or query not in shown, query
    assert {rule["health"] for group in ask("rules")["groups"] for rule in group["rules"]} == {"ok"}

    one.wait_ready(3)
    [found] = json.loads(one.get("/metrics/targets")[1])
    for target in [addresses[0], *found["targets"]]:
        promtool("check", "metrics", input=HTTP.get(f"http://{target}/metrics").text)
