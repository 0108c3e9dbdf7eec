from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from headway.router.requests.validation import prepare
from headway.router.text.thoughts import FORMATS, Thinking, ThoughtParser, thinking_after
from headway.router.text.vocabulary import Vocabulary
from headway.v1.inference_pb2 import GenerateRequest, Tool
from tests.support import thinker
from tests.support.tiny import END

THINK = FORMATS["think"]
OPENER, CLOSER = thinker.IDS["opener"], thinker.IDS["closer"]


def split(pieces, is_open=False, format=THINK):
    parser = ThoughtParser(Thinking(format, is_open))
    parts = [parser.push(piece, last=at == len(pieces)) for at, piece in enumerate(pieces, 1)]
    return tuple(map("".join, zip(*parts, strict=True)))


@pytest.mark.parametrize(
    ("written", "is_open", "thought", "answer"),
    [
        ("\n<think>\na\n\nb\n</think>\n\nc \n", False, "a\n\nb", "c \n"),
        ("a</think>b</think>", True, "a", "b</think>"),
        ("<think></think>b", False, "", "b"),
        (" So <think>a</think>", False, "", " So <think>a</think>"),
        ("<think>a </thi", False, "a </thi", ""),
        (" <thi", False, "", " <thi"),
    ],
)
def test_a_thought_is_split_off_and_unfinished_markup_stays(written, is_open, thought, answer):
    assert split([written], is_open) == split(list(written), is_open) == (thought, answer)


@given(st.sampled_from(sorted(FORMATS.values())), st.booleans(), st.data())
def test_where_the_text_is_cut_makes_no_difference(format, is_open, data):
    parts = st.sampled_from([*format, format.opener[:3], format.closer[:4], *" \na<"])
    written = "".join(data.draw(st.lists(parts, max_size=10)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(written)))))
    pieces = [written[start:end] for start, end in pairwise([0, *cuts, len(written)])]
    assert split(pieces, is_open, format) == split([written], is_open, format)


@pytest.mark.parametrize(
    ("prompt", "begun", "is_open"),
    [
        ("user: <think> assistant:", "", False),
        ("assistant:<think>\n", "", True),
        ("assistant:<think>\n</think>\n", "", None),
        ("assistant:<think>a", "<think>a", True),
        ("assistant:Dear", "Dear", None),
    ],
)
def test_the_prompts_end_says_whether_a_thought_is_open(prompt, begun, is_open):
    expected = None if is_open is None else Thinking(THINK, is_open)
    assert thinking_after(THINK, prompt, begun) == expected


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return Vocabulary(thinker.write(tmp_path_factory.mktemp("thinker")))


DIGITS = {"regex": "[0-9]+"}
FORCED = {"tools": [Tool(name="now")], "tool_choice": "required"}
NOW = b'<tool_call>{"name": "now", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("fields", "effort", "tokens", "allowed"),
    [
        (DIGITS, "", [*b"42"], True),
        (DIGITS, "", [OPENER, *b"any\ntext", CLOSER, *b"\n\n42"], True),
        (DIGITS, "", [*b"<think>any</think>42"], True),
        (DIGITS, "", [OPENER, *b"any", CLOSER, *b"text"], False),
        (DIGITS, "high", [*b"any", CLOSER, *b"42"], True),
        (DIGITS, "high", [*b"42"], False),
        (DIGITS, "high", [*b"a</think>b", CLOSER, *b"42"], False),
        (DIGITS, "none", [OPENER, CLOSER, *b"42"], False),
        ({"grammar": 'start: "4" /[0-9]/'}, "high", [*b"a", CLOSER, *b"42"], True),
        (FORCED, "high", [*b"a", CLOSER, *NOW], True),
        (FORCED, "high", [*b"a", CLOSER, *b"text"], False),
    ],
)
def test_constraints_and_forced_calls_begin_after_the_thought(
    vocabulary, fields, effort, tokens, allowed
):
    request = GenerateRequest(messages=[{"role": "user"}], reasoning_effort=effort, **fields)
    grammar = prepare(request, vocabulary, 8192).submission.grammar
    matcher = LLMatcher(vocabulary.grammar_tokenizer, grammar, log_level=0)
    assert not matcher.is_error()
    assert matcher.consume_tokens([*tokens, END]) == allowed
