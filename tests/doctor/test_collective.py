import pytest

from headway.doctor import collective, main

pytestmark = pytest.mark.processes


def test_three_processes_exchange_rows():
    assert collective.check(["cpu"] * 3) == ""


def test_a_device_that_fails_is_named_and_nobody_waits_for_it(capfd):
    assert collective.check(["cpu", "99"]) == "the collective exchange failed on device 99"
    assert "device 99: " in capfd.readouterr().err


def test_each_further_gpu_is_checked_and_so_is_the_exchange():
    problems = main._check_other_gpus(range(98, 100))
    assert problems[0].startswith("GPU 99: ") and "GPU" in problems[0][8:]
    assert problems[1].startswith("the collective exchange failed on device 9")
