"""Traces, logs, detailed metrics and `headway top`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from headway.terminal.scrape import Change, Page
from tests.support import tiny
from tests.support.cluster import HTTP, wait_until

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for batch in request.resource_spans:
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def mesh(shared_cluster, tiny_model):
    collector, server, address = (
        Collector(),
        grpc.server(ThreadPoolExecutor(2)),
        shared_cluster.address(),
    )
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    server.add_insecure_port(address)
    server.start()
    flags = ("--otlp-endpoint", f"http://{address}", "--log-format", "json", "--log-requests")
    flags += ("--speculate", "off")  # A step for each token.
    front = shared_cluster.serve(tiny_model, "--prefill-ranks", 1, "--decode-ranks", 1, *flags)
    body = {"prompt": "private words", "max_tokens": 6, "ignore_eos": True}
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    reply = front.wait_ready(2).post("/v1/completions", body, headers=headers).json()
    front.wait_idle()
    yield SimpleNamespace(front=front, spans=collector.spans, id=reply["id"])
    server.stop(None)


def test_spans_follow_a_request_across_services_under_its_callers_trace(mesh):
    wait_until(lambda: len(mesh.spans) >= 9, "the spans")
    names = {span.span_id.hex(): span.name for span in mesh.spans} | {PARENT: "caller"}
    assert {span.trace_id.hex() for span in mesh.spans} == {TRACE}
    assert sorted((names[span.parent_span_id.hex()], span.name) for span in mesh.spans) == [
        ("caller", "generate"),
        *[("generate", "rank")] * 2,
        *(
            ("rank", name)
            for name in ("decode", "kv_transfer", "lease", "prefill", "queue", "queue")
        ),
    ]
    assert "private" not in str(mesh.spans)


def test_log_lines_are_json_with_the_request_id_and_rank_and_no_text(mesh):
    lines = [json.loads(line) for line in mesh.front.service.output.splitlines() if line[:1] == "{"]
    own = [line for line in lines if line.get("request_id") == mesh.id]
    assert {(line["service"], line.get("group"), line.get("rank")) for line in own} == {
        ("router", None, None),
        ("scheduler", "prefill", 0),
        ("scheduler", "decode", 0),
    }
    assert "private" not in mesh.front.service.output


def test_schedulers_and_workers_serve_their_detail(mesh):
    [found], totals = json.loads(mesh.front.get("/metrics/targets")[1]), {}
    for target in found["targets"]:
        page = HTTP.get(f"http://{target}/metrics").text
        for sample in (
            s for family in text_string_to_metric_families(page) for s in family.samples
        ):
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    assert totals["headway_scheduler_batch_tokens_sum"] == 13 + 5
    assert totals["headway_worker_step_seconds_count"] == 6
    assert totals["headway_worker_step_gap_seconds_count"] == 4
    assert totals["headway_worker_kv_transfer_seconds_count"] == 1
    # Of a prompt, only the last token goes through the last layer's experts.
    assert totals["headway_worker_expert_tokens_total"] == tiny.CONFIG["num_experts_per_tok"] * (
        18 + 6
    )


def top(url):
    command = [sys.executable, "-m", "headway", "top", "--url", url]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_top_shows_every_rank_and_names_a_router_that_is_not_there(mesh, cluster):
    *head, decode, prefill = top(mesh.front.url).stdout.splitlines()
    assert decode.split()[:8] == ["decode", "0", "decode", "ready", "0", "0", "1.0", "0%"]
    assert prefill.split()[:8] == ["prefill", "0", "prefill", "ready", "0", "0", "13.0", "0%"]
    assert "1 length" in head[1] and "1 of 1 ranks" in head[2] and "p99" in head[3]
    assert "Connection refused" in top(cluster.address()).stderr


def test_percentiles_cover_only_what_came_between_two_readings():
    def page(*counts):
        buckets = {(("le", le),): n for le, n in zip(("1", "2", "+Inf"), counts, strict=True)}
        return Page(0, {"t_bucket": buckets, "t_count": {(): counts[-1]}})

    change = Change(page(100, 100, 100), page(100, 108, 110))
    assert [change.quantile("t", fraction) for fraction in (0.4, 0.99)] == [1.5, 2]
