"""A valid schema that is not strict is accepted, even if llguidance cannot compile it."""

import asyncio
import json

import pytest

from headway import RequestError
from headway.router.text.constraints.grammar import build_grammar
from headway.router.text.constraints.grammar_check import GrammarChecker
from headway.router.text.vocabulary import Vocabulary
from tests.support.chats import prepared
from tests.support.grammars import allows, checked

pytestmark = pytest.mark.processes

SELF = {"$ref": "#"}


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return Vocabulary(tiny_model)


def schema_with(part):
    return {"type": "object", "properties": {"next": part, "count": {"type": "integer"}}}


def usable(vocabulary, **fields):
    request, submission, tools, thinking = prepared(vocabulary, **fields)[:4]

    def simpler():
        return build_grammar(request, tools, thinking, vocabulary, outline=True)

    return asyncio.run(GrammarChecker().usable(submission.grammar, simpler))[0]


def test_a_keyword_that_repeats_what_it_refers_to_is_enforced(vocabulary):
    grammar = checked(vocabulary, json_schema=schema_with(SELF | {"type": "object"}))
    assert allows(vocabulary, grammar, '{"next": {"next": {}}}')
    assert not allows(vocabulary, grammar, '{"next": {"next": 1}}')


@pytest.mark.parametrize(
    "part",
    [
        SELF | {"required": ["count"]},
        {"type": "object", "anyOf": [SELF, {"type": "null"}]},
        {"allOf": [SELF, {"required": ["count"]}]},
        {"patternProperties": {"a": {}, "ab": {}}, "additionalProperties": False},
        {"type": "string", "pattern": r"(?<n>a)\k<n>"},
        {"$ref": "other.json"},
    ],
    ids=range(6),
)
def test_a_schema_that_does_not_compile_keeps_its_outline_unless_it_is_strict(vocabulary, part):
    schema = json.dumps(schema_with(part))
    grammar = usable(vocabulary, json_schema=schema, lenient_schema=True)
    assert allows(vocabulary, grammar, '{"count": 1}')
    assert not allows(vocabulary, grammar, '{"count": "1"}')
    with pytest.raises(RequestError, match="cannot be used"):
        usable(vocabulary, json_schema=schema)
