"""What is guessed, and when checking it pays."""

import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.common.steps.cost import StepCost
from headway.scheduler.policy.cost.drafts import Drafts
from headway.scheduler.policy.lookup import Lookup
from tests.support.costs import taught_model
from tests.support.fake_worker import request

TEXT = list(range(100, 160))


def decoding(tokens, max_tokens=100, **fields):
    one = request(1, tokens, max_tokens, **fields)
    one.drawn = 1
    return one


def timed(token_share=0.0, ranks=1, **group):
    """Each token after the first adds this share to a step's time."""
    cost = StepCost(1e3 * (1 - token_share), 0, 1e6 * token_share * ranks)
    return Drafts(taught_model(cost, ranks, **group))


def guessed(lookup):
    lookup.search()
    return list(lookup.guesses())


def draft(drafts, one, most=100):
    return drafts.choose([one], most).get(one, [])


@given(st.lists(st.lists(st.sampled_from([0, 1, 256, 1 << 16]), max_size=9), max_size=12))
def test_a_guess_has_followed_the_last_two_tokens_before_or_one_after_an_edit(steps):
    tokens = [1]
    lookup = Lookup(tokens)
    guesses, edited = [], False
    for new in steps:
        tokens += new
        edited |= bool(guesses) and new != [token for token, _ in guesses[: len(new)]]
        guesses = guessed(lookup)
        chances = [1, *(chance for _, chance in guesses), 0]
        assert chances == sorted(chances, reverse=True)
        if guesses:
            run = [*tokens[-1 if edited else -2 :], guesses[0][0]]
            assert run in (tokens[at : at + len(run)] for at in range(len(tokens)))


@pytest.mark.parametrize(("written", "dropped"), [([7], 1), ([7], 2), ([7, 8, 9], 0), ([], 3)])
def test_a_copy_is_taken_up_one_token_after_an_edit(written, dropped):
    tokens = TEXT + TEXT[:20]
    lookup = Lookup(tokens)
    for token in [*written, TEXT[20 + dropped]]:
        guessed(lookup)
        tokens.append(token)
    assert [token for token, _ in guessed(lookup)] == TEXT[21 + dropped :][:16]


def test_a_copy_that_broke_off_long_ago_is_not_taken_up():
    tokens = TEXT + TEXT[:20]
    lookup = Lookup(tokens)
    for token in [*range(5000, 5030), TEXT[21]]:
        guessed(lookup)
        tokens.append(token)
    assert not guessed(lookup)


def test_a_real_match_comes_before_a_broken_copy():
    elsewhere = [5000, 5001, 5002, TEXT[21]]
    tokens = [*elsewhere, 6000, *TEXT, *TEXT[:20]]
    lookup = Lookup(tokens)
    guessed(lookup)
    tokens += elsewhere
    assert guessed(lookup)[0][0] == 6000


def test_the_longest_match_counts_and_not_the_latest():
    guess, _ = guessed(Lookup([1, 2, 3, 4, 50, 3, 4, 60, 1, 2, 3, 4]))[0]
    assert guess == 50


def test_a_loop_is_guessed_beyond_its_period():
    assert [token for token, _ in guessed(Lookup([7, 8, 9] * 9))][:6] == [7, 8, 9] * 2


def test_guesses_that_keep_failing_are_no_longer_drafted():
    drafts, one = timed(1 / 15), decoding([1, 2, 3, 1, 2], 1000)
    assert draft(drafts, one) == [3]
    for unseen in range(10, 40):
        one.tokens += [unseen, 1, 2]
        last = draft(drafts, one)
    assert not last


def test_dearer_tokens_make_drafts_shorter():
    one = decoding(TEXT + TEXT[:20])
    cheap, dear, dearest = (draft(timed(share), one) for share in (0.006, 0.3, 0.999))
    assert cheap == TEXT[20:36]
    assert 0 < len(dear) < len(cheap)
    assert not dearest


def test_the_first_drafts_of_a_step_cost_the_most_experts():
    one = decoding([1, 2, 3, 1, 2])
    cost = StepCost(step_ms=1, token_us=0, experts_ms=100, expert_share=1 / 32)
    assert not draft(Drafts(taught_model(cost)), one)
    assert draft(Drafts(taught_model(replace(cost, expert_share=0.9))), one) == [3]


def test_no_draft_delays_a_peers_prompt_or_many_of_its_streams():
    one = decoding(TEXT + TEXT[:20])
    assert draft(timed(0.2, 2), one)
    assert not draft(timed(0.2, 2, prefill_tokens=1), one)
    assert not draft(timed(0.2, 2, decoding=63), one)


def test_a_draft_stops_short_of_every_limit():
    drafts, copying = timed(), TEXT + TEXT[:20]
    assert draft(drafts, decoding(copying), most=2) == TEXT[20:22]
    assert draft(drafts, decoding(copying, max_tokens=4)) == TEXT[20:23]
    assert draft(drafts, decoding(copying, stop_token_ids=[TEXT[24]])) == TEXT[20:24]


class Counted(list):
    """Counts the tokens that are read from it."""

    read = 0

    def __iter__(self):
        Counted.read += len(self)
        return super().__iter__()

    def __getitem__(self, index):
        found = super().__getitem__(index)
        Counted.read += len(found) if isinstance(index, slice) else 1
        return found


def test_a_step_reads_little_of_many_long_prompts_and_each_still_finds_its_copy():
    drafts, prompt = timed(), list(range(1000, 101_000))
    requests = [decoding([1], 1 << 20) for _ in range(32)]
    for one in requests:
        one.tokens = Counted(prompt)
    for token in prompt[70_000:70_200]:
        for one in requests:
            one.tokens.append(token)
        Counted.read = 0
        chosen = drafts.choose(requests, 4096)
        assert Counted.read < 15_000
    assert [chosen.get(one) for one in requests] == [prompt[70_200:70_216]] * 32


def test_the_memory_of_a_search_does_not_grow_with_the_text():
    tokens = list(range(100_000))
    more = list(range(100_000, 300_000))
    tracemalloc.start()
    try:
        lookup = Lookup(tokens)
        for start in range(0, len(more), 1000):
            tokens += more[start : start + 1000]
            guessed(lookup)
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/lookup.py")])
    finally:
        tracemalloc.stop()
    assert 0 < sum(trace.size for trace in kept.traces) < 300_000
    tokens += more[-5000:-4998]
    assert guessed(lookup)[0][0] == more[-4998]
