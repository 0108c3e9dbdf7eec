"""tests/matrix/test_groups.py does the same for each family."""

from tests.support.drafts import assert_drafts_change_nothing
from tests.support.workload import together


def test_three_ranks_draft_by_default_and_give_the_bits_of_one_that_does_not(
    cluster, tiny_model, reference, workload
):
    flags = ("--block-size", 4, "--kv-blocks", 40)
    front = cluster.serve(tiny_model, "--ranks", 3, *flags).wait_ready(3)
    assert_drafts_change_nothing(front, reference, rounds=2)
    requests, expected = workload
    assert together([front.client], requests) == expected
    front.wait_idle()
