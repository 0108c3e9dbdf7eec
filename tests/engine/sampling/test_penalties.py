import pytest

from headway.engine.sampling.penalties import FORCED, Penalties
from headway.v1.sampling_pb2 import Sampling

TEXTS = {3: b"\n", 4: b".</", 5: b"t>a", 6: b"<", 7: b"t>", 8: b"</", 9: b"t>"}


def spell(tokens):
    return b"".join(TEXTS.get(token, b"x") for token in tokens)


def table(penalties):
    return {
        token: (penalties.factors[i], penalties.shifts[i]) for i, token in enumerate(penalties.ids)
    }


def test_repetition_counts_the_prompt_and_the_other_penalties_do_not():
    sampling = Sampling(
        repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={2: 4, 9: -1}
    )
    penalties = Penalties(sampling, prompt=[1, 1, 2], output=[2, 3], spell=spell)
    penalties.count(3)
    assert table(penalties) == {1: (2, 0), 2: (2, 3.25), 3: (2, -1), 9: (1, -1)}


def test_a_plain_request_has_no_edits():
    assert (
        table(Penalties(Sampling(repetition_penalty=1), prompt=[1], output=[2], spell=spell)) == {}
    )


def forced(penalties):
    return [token for token, (_, shift) in table(penalties).items() if shift > FORCED / 2]


@pytest.mark.parametrize(
    ("opener", "tokens", "output", "due"),
    [
        ([], 5, [1, 1], []),
        ([], 5, [1, 1, 1], [8]),
        ([], 5, [1, 1, 1, 8], [9]),
        ([], 5, [1, 1, 1, 8, 9], []),
        ([], 5, [1, 1, 1, 2], [8]),  # A grammar first had a character finished.
        ([], 5, [8, 9, 1, 1, 1], []),
        ([], 0, [], [8]),
        ([6, 7], 0, [6], []),
        ([6, 7], 0, [6, 7], [8]),
        ([6, 7], 5, [6, 1, 1, 1], []),
        ([], 5, [4, 5, 1, 1, 1], []),  # Other tokens spell the markers.
        ([6, 7], 5, [3, 6, 5], [8]),
    ],
)
def test_a_thought_at_its_budget_gets_its_closer_also_after_a_restart(opener, tokens, output, due):
    budget = {"tokens": tokens, "opener_token_ids": opener, "closer_token_ids": [8, 9]}
    budget |= {"opener": "<t>", "closer": "</t>"}
    sampling = Sampling(repetition_penalty=1, thought_budget=budget)
    stepwise = Penalties(sampling, prompt=[1], output=[], spell=spell)
    for token in output:
        stepwise.count(token)
    assert (
        forced(stepwise)
        == forced(Penalties(sampling, prompt=[1], output=output, spell=spell))
        == due
    )
