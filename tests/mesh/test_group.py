"""Four ranks, started separately and back to front, each behind a router of its own."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from headway.common.responses import join_responses
from headway.v1.scheduler_pb2 import ServeRequest, Submission
from headway.v1.scheduler_pb2_grpc import SchedulerStub
from headway.v1.worker_pb2_grpc import WorkerStub
from tests.support import tiny
from tests.support.cluster import bits, wait_until
from tests.support.workload import alone, together


@pytest.fixture(scope="module")
def group(shared_cluster, tiny_model):
    peers = [shared_cluster.address() for _ in range(4)]
    counted = ("--speculate", "off")  # A step for each token.
    schedulers = [shared_cluster.scheduler_for(rank, peers[rank], *counted) for rank in range(4)]
    fronts = [shared_cluster.router(tiny_model, [scheduler]) for scheduler in schedulers]
    wait_until(lambda: "its worker at" in fronts[3].get("/ready")[1])
    assert (fronts[3].get("/health")[0], fronts[3].get("/ready")[0]) == (200, 503)
    workers = [shared_cluster.worker(tiny_model, rank, ",".join(peers)) for rank in (3, 2, 1, 0)]
    for front in fronts:
        front.wait_ready()
    return SimpleNamespace(fronts=fronts, schedulers=schedulers, workers=workers[::-1], peers=peers)


def counts(group, name):
    return [front.total(name) for front in group.fronts]


def settle(group):
    """Waits until every rank has reported the group's last step."""
    for front in group.fronts:
        front.wait_idle()
    wait_until(lambda: len(set(counts(group, "steps_total"))) == 1, "equal step counts")
    return counts(group, "steps_total")[0], counts(group, "empty_steps_total")


def test_one_token_sent_to_the_last_rank_while_three_run_empty(group, reference):
    options = {"max_tokens": 6, "temperature": 0, "logprobs": 2, "ignore_eos": True}
    steps, empty = settle(group)
    response = group.fronts[3].client.complete([7], **options)
    assert bits(response) == bits(reference.client.complete([7], **options))
    assert settle(group) == (steps + 6, [empty[0] + 6, empty[1] + 6, empty[2] + 6, empty[3]])


def test_an_idle_mesh_runs_no_step(group):
    group.fronts[0].client.complete("wake up", max_tokens=3)
    before = settle(group)
    time.sleep(2)
    assert settle(group) == before


def test_concurrent_traffic_on_four_queues_is_one_group(group, workload):
    requests, expected = workload
    steps, _ = settle(group)
    assert together([front.client for front in group.fronts], requests) == expected
    assert all(counts(group, "prefill_tokens_total"))
    assert settle(group)[0] - steps < sum(len(tokens) for tokens, _, _ in expected) / 2


def test_requests_to_alternating_ranks_as_the_group_falls_idle(group, reference):
    options = {"max_tokens": 2, "temperature": 0, "logprobs": 1, "ignore_eos": True, "timeout": 60}
    expected, rng, sent = bits(reference.client.complete([9], **options)), random.Random(0), []
    steps, empty = settle(group)
    with ThreadPoolExecutor(4) as pool:
        for index in range(300):
            sent.append(pool.submit(group.fronts[index % 4].client.complete, [9], **options))
            if index % 2:
                sent[-2].result()
            time.sleep(rng.uniform(0, 0.005))
    assert [bits(future.result()) for future in sent] == [expected] * 300
    steps_after, empty_after = settle(group)
    assert steps_after - steps <= 4 * (steps_after - steps) - (sum(empty_after) - sum(empty)) <= 600


def test_a_scheduler_talks_to_its_own_worker_and_its_router_only(group):
    for rank, scheduler in enumerate(group.schedulers):
        own_port = int(scheduler.flag("--grpc-port"))
        dialled = {
            c.raddr.port
            for c in scheduler.process.net_connections()
            if c.raddr and c.laddr.port != own_port
        }
        assert dialled == {int(group.peers[rank].rpartition(":")[2])}


def test_every_service_has_health_and_reflection(group):
    for address, service in (
        (group.fronts[0].address, "Inference"),
        (f"127.0.0.1:{group.schedulers[0].flag('--grpc-port')}", "Scheduler"),
        (group.peers[0], "Worker"),
        (group.peers[0], "Exchange"),
    ):
        name = f"headway.v1.{service}"
        with grpc.insecure_channel(address) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=name)
            )
            assert reply.status == reply.SERVING
            ask = reflection_pb2.ServerReflectionRequest
            questions = iter([ask(list_services=""), ask(file_containing_symbol=name)])
            listed, file = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
                questions
            )
            assert name in [entry.name for entry in listed.list_services_response.service]
            assert file.file_descriptor_response.file_descriptor_proto


def test_a_worker_takes_one_scheduler(group):
    with (
        grpc.insecure_channel(group.peers[0]) as channel,
        pytest.raises(grpc.RpcError, match="already"),
    ):
        next(WorkerStub(channel).Attach(iter(())))


def test_a_scheduler_shields_its_worker_from_a_bad_submission(group):
    bad, done = Submission(id=1, prompt_token_ids=[tiny.VOCAB], max_tokens=1), []

    def requests():
        yield ServeRequest(submit=bad)
        wait_until(lambda: done)

    with grpc.insecure_channel(f"127.0.0.1:{group.schedulers[0].flag('--grpc-port')}") as channel:
        done.append(next(o for r in SchedulerStub(channel).Serve(requests()) for o in r.outputs))
    assert "outside the vocabulary" in done[0].failure.message


def test_a_router_with_another_model_sends_nothing(group, cluster, tmp_path):
    front = cluster.router(tiny.write(tmp_path / "other", rope_theta=5.0), group.schedulers[:1])
    wait_until(lambda: "another model" in front.get("/ready")[1])


def test_a_lost_worker_is_named_and_joins_again(group, workload, reference):
    options = {"max_tokens": 600, "seed": 1, "logprobs": 1, "ignore_eos": True}
    stream = group.fronts[0].client.generate("x", **options)
    first = next(stream)
    group.workers[2].kill()
    wait_until(lambda: counts(group, "group_ranks") == [3, 3, 0, 3])
    assert "the worker of rank 2" in group.workers[0].output
    assert f"its worker at {group.peers[2]} is away" in group.fronts[2].get("/ready")[1]
    group.workers[2].start()
    assert bits(join_responses([first, *stream])) == bits(reference.client.complete("x", **options))
    assert group.fronts[0].total("replays_total") == 0
    requests, expected = workload
    for front in group.fronts:
        assert alone(front.wait_ready().client, requests[:2]) == expected[:2]
    assert group.workers[0].output.count("loaded") == 1
