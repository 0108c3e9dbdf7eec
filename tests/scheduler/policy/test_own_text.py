"""Speculation must tell a request nothing of another's text, not even by its speed."""

from tests.scheduler.policy.test_drafts import TEXT, decoding, timed


def test_a_request_is_guessed_from_its_own_text_alone():
    drafts = timed()
    copier, prober = decoding([*TEXT, *TEXT[:8]]), decoding([7, *TEXT[:8]])
    chosen = drafts.choose([copier, prober], 100)
    assert chosen[copier][:2] == TEXT[8:10]
    assert prober not in chosen
    assert not drafts.choose([prober], 100)
