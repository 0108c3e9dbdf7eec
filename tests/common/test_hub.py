"""Downloads, by a process of their own, since the hub's library reads its settings once."""

import subprocess
import sys
import threading

import pytest

from tests.support import cases, tiny
from tests.support.cluster import wait_until
from tests.support.hub import MODEL, Hub

FETCH = f"from headway.common.model.model_files import fetch; fetch({MODEL!r}, weights=True)"


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as hub:
        yield hub


def fetch(hub):
    return subprocess.Popen([sys.executable, "-c", FETCH], env=hub.env)


@pytest.mark.processes
def test_a_killed_download_keeps_whole_shards_and_loses_its_parts(hub, tmp_path):
    slow = "model-1.safetensors"
    hub.refs = {"main": [hub.commit(tiny.write(tmp_path / "model", shards=2))]}
    hub.refs["small"] = [hub.commit(tiny.write(tmp_path / "small", seed=1))]
    hub.stalls[slow] = stall = threading.Event()

    def parts():
        return list(hub.cache.glob("*/blobs/*.incomplete"))

    first = fetch(hub)
    try:
        wait_until(lambda: slow in hub.sent and any(hub.cache.glob("*/*/*/model-0.safetensors")))
        hub.refs["main"], main = hub.refs["small"], hub.refs["main"]
        assert fetch(hub).wait() == 0
        assert len(parts()) == 1  # Another process leaves a live download alone.
    finally:
        first.kill()
        first.wait()
        stall.set()
    hub.refs["main"] = main
    assert fetch(hub).wait() == 0
    assert not parts()
    assert (hub.sent.count("model-0.safetensors"), hub.sent.count(slow)) == (1, 2)


@pytest.mark.processes
def test_the_files_beside_the_tokenizer_are_downloaded(hub, tmp_path):
    names = ("added_tokens.json", "special_tokens_map.json", "chat_template.json")
    folder = cases.write(tmp_path / "model", {name: {name: tiny.END} for name in names})
    hub.refs = {"main": [hub.commit(folder)]}
    assert fetch(hub).wait() == 0
    assert {*names} <= {*hub.sent}


@pytest.mark.parametrize("with_base", [True, False])
def test_an_adapter_is_refused_before_any_weights_download(cluster, hub, tmp_path, with_base):
    folder = cases.write(tmp_path / "model", {"adapter_config.json": {"peft_type": "LORA"}})
    if not with_base:
        (folder / "config.json").unlink()
        (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    hub.refs = {"main": [hub.commit(folder)]}
    launcher = cluster.serve(MODEL, "--ranks", 1, env=hub.env).service
    wait_until(lambda: launcher.process.poll() is not None or "model.safetensors" in hub.sent)
    assert "adapter_config.json describes an adapter" in launcher.output
    assert not [name for name in hub.sent if name.endswith(".safetensors")]
