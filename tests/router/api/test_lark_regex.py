"""A custom tool's grammar accepts the same texts as a pattern, inside a call's JSON."""

import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer

from headway import RequestError
from headway.router.api.openai.custom_tools import InputFormat, custom_tool
from headway.router.text.constraints.schema import schema_rule
from tests.support.agents import PATCH, PATCH_GRAMMAR

BYTES = LLTokenizer("byte")
SUMS = """
// Sums and products.
?start: term (SP ADD SP term)* -> sum
      | "none"i
term.2: factor ["*" factor]
factor: INT | ("a".."c")~2..3 | /x\\/y/ | NAME
SP: " "
ADD: "+"
%import common.INT
%import common.UCASE_LETTER -> NAME
"""
SPACED = 'start: "[" (WORD ","?)+ "]"\n%import common (WORD, WS)\n%ignore WS'


def tool(definition, syntax="lark"):
    format = InputFormat(type="grammar", syntax=syntax, definition=definition)
    return custom_tool("t", "", format)


def acceptor(lark):
    fresh = LLMatcher(BYTES, LLMatcher.grammar_from_lark(lark), log_level=0)
    assert not fresh.get_error()

    def accepts(text):
        matcher = fresh.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return accepts


def as_input(definition, syntax="lark"):
    rule = schema_rule(tool(definition, syntax).parameters, "tool", lenient=False)
    accepts = acceptor(f"start: {rule}")
    return lambda text: accepts(json.dumps({"input": text}, ensure_ascii=False))


@pytest.mark.parametrize(
    ("grammar", "syntax", "good", "bad"),
    [
        (PATCH_GRAMMAR, "lark", [PATCH, PATCH.rstrip()], ["", PATCH[1:], PATCH + "x"]),
        (SUMS, "lark", ["1 + 22*ab", "NoNe", "x/y*Q"], ["1+2", "a", "abca", "1 + none", "1*2*3"]),
        (SPACED, "lark", ["[a,b]", "[ a ,\n b ] "], ["[]", "[a,,b]"]),
        (r'^a"\n|b\$$', "regex", ['a"\n', "b$"], ["", 'xa"\n', "b$x"]),
    ],
)
def test_the_input_is_held_to_the_grammar(grammar, syntax, good, bad):
    accepts = as_input(grammar, syntax)
    assert [text for text in (*good, *bad) if accepts(text)] == good


def test_it_agrees_with_llguidances_own_lark_on_damaged_patches():
    ours, theirs = as_input(PATCH_GRAMMAR), acceptor(PATCH_GRAMMAR)
    rng, verdicts = random.Random(1), set()
    for _ in range(200):
        at = rng.randrange(len(PATCH))
        text = PATCH[:at] + rng.choice(["", "\n", "+", '"', "é"]) + PATCH[at + rng.randrange(3) :]
        assert ours(text) == theirs(text), text
        verdicts.add(ours(text))
    assert verdicts == {True, False}


DOUBLING = "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"'
DEEP = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(2000))


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: "(" start ")" | "a"', "'start' is recursive"),
        ("start: other", "'other' is not defined"),
        ('first: "a"', "'start' is not defined"),
        ("%declare A\nstart: A", "'%declare' is not supported"),
        ("start: A\n%import common.SQL", "common.SQL is not supported"),
        ('start: "\\q"', "escape"),
        pytest.param(DOUBLING, "written out, it has over", id="doubling"),
        pytest.param(DEEP, "nested more than", id="deep"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_the_cause(grammar, cause):
    with pytest.raises(RequestError, match=f"the grammar in the format of 't': .*{cause}"):
        tool(grammar)
