"""When a pass counts as hung. The test stands in for the watchdog's clock."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from headway.common.errors import HeadwayError
from headway.engine.exchange.channels import PeerChannels
from headway.worker import watchdog
from tests.support.cluster import wait_until


@pytest.fixture
def dog(monkeypatch):
    monkeypatch.setattr(watchdog, "faulthandler", Mock())
    return watchdog.Watchdog(8)


def gives_up(dog, monkeypatch, between=lambda: None):
    """Whether it does within its limit. `between` runs before each check."""
    checks = iter(range(watchdog.CHECKS))

    def sleep(seconds):
        next(checks)
        between()

    monkeypatch.setattr(watchdog, "time", SimpleNamespace(sleep=sleep))
    with pytest.raises((StopIteration, HeadwayError)) as ending:
        dog.watch()
    return ending.type is HeadwayError


def test_it_gives_up_only_on_a_pass_that_ends_no_layer(dog, monkeypatch):
    assert not gives_up(dog, monkeypatch)
    dog.channels = PeerChannels(1, {})
    assert not gives_up(dog, monkeypatch, dog.note_progress)
    assert gives_up(dog, monkeypatch)


@pytest.mark.parametrize(
    "wait", [lambda one: one.receive(1), lambda one: one.sleep(60)], ids=["peer", "emulated"]
)
def test_a_wait_is_no_hang_until_it_is_over(dog, monkeypatch, wait):
    dog.channels = channels = PeerChannels(1, {1: SimpleQueue()})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(wait, channels)
        try:
            wait_until(lambda: channels.is_waiting)
            assert not gives_up(dog, monkeypatch)
        finally:
            channels.close("the peer is lost")
    assert gives_up(dog, monkeypatch)
