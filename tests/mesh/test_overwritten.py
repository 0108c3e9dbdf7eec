"""The served folder is overwritten, and then a worker is lost."""

import pytest

from headway.common.model.fingerprint import differences
from headway.v1.fingerprint_pb2 import Fingerprint
from tests.support import tiny
from tests.support.cluster import bits, wait_until

REQUEST = {"max_tokens": 4, "seed": 1, "logprobs": 1}


def overwrite_and_lose_one(cluster, folder, ranks, *flags, lost="worker"):
    front = cluster.serve(tiny.write(folder), "--kv-blocks", 64, "--threads", 1, *flags)
    wait_until(lambda: "Headway is ready" in front.wait_ready(ranks).service.output)
    before = bits(front.client.complete("hello", **REQUEST))
    tiny.write(folder, seed=1)
    front.service.children(f"headway {lost}")[-1].kill()
    return front, before


def wait_for(front, text):
    wait_until(lambda: text in front.service.output or "again in" in front.service.output)
    assert text in front.service.output


def test_the_worker_is_held_back_until_the_old_files_return(cluster, tmp_path):
    front, before = overwrite_and_lose_one(cluster, tmp_path / "model", 2, "--ranks", 2)
    wait_for(front, "still have the old model in memory, and cannot serve")
    assert f"the weights in {tmp_path / 'model'} changed" in front.service.output
    assert len(front.service.children("headway worker")) == 1
    tiny.write(tmp_path / "model")
    front.wait_ready(2)
    assert bits(front.client.complete("hello", **REQUEST)) == before
    assert "--revision" not in front.service.output


@pytest.mark.slow
def test_another_group_goes_on_serving_the_old_model_alone(cluster, tmp_path):
    flags = ("--ranks", 1, "--groups", 2, "--max-restarts", 1)
    front, before = overwrite_and_lose_one(cluster, tmp_path / "model", 2, *flags)
    wait_for(front, "and serve it (ready ranks: 1)")
    assert bits(front.client.complete("hello", **REQUEST)) == before


@pytest.mark.slow
def test_it_gives_up_with_the_cause_if_nothing_is_served(cluster, tmp_path):
    flags = ("--ranks", 2, "--max-restarts", 1)
    front, _ = overwrite_and_lose_one(cluster, tmp_path / "model", 2, *flags)
    assert front.service.exit_status() == 1
    assert "changed after the server started" in front.service.output.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["worker", "router"])
def test_no_new_process_runs_beside_one_that_has_the_old_model(cluster, tmp_path, lost):
    front, _ = overwrite_and_lose_one(cluster, tmp_path / "model", 1, lost=lost)
    assert front.service.exit_status() == 1
    assert "changed after the server started: restart" in front.service.output.splitlines()[-1]


def test_workers_that_read_a_folder_give_advice_for_a_folder(monkeypatch):
    monkeypatch.setattr("headway.common.model.model_files._commits", {})
    cause = differences(Fingerprint(model_weights="a"), Fingerprint(model_weights="b"))
    assert "overwritten" in cause and "--revision" not in cause
