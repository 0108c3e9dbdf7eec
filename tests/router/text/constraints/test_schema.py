"""A constraint is enforced as it was written, or refused in its author's terms."""

import json
import operator
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from headway import RequestError
from headway.router.text.vocabulary import Vocabulary
from headway.v1.inference_pb2 import Tool
from tests.support.grammars import allows, build, checked, sample
from tests.support.tools import with_template

LONG = 1234567890123456789
BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
INTEGERS = st.builds(
    lambda sign, base, offset: sign * base + offset,
    st.sampled_from([1, -1]),
    st.sampled_from([0, 2**31, 2**53, 10**18, LONG, 2**63, 2**64, 10**20]),
    st.integers(-2, 2),
)
DECIMALS = st.floats(-1e9, 1e9).filter(lambda number: abs(number) > 1e-30)


@pytest.fixture(scope="module")
def vocabulary(tiny_model, tmp_path_factory):
    return Vocabulary(with_template(tiny_model, tmp_path_factory.mktemp("m") / "m", "hermes"))


def built_or_inexact(vocabulary, schema, **fields):
    try:
        return build(vocabulary, json_schema=schema, **fields)
    except RequestError as error:
        assert "cannot be enforced exactly" in str(error)
        return None


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"enum": [1, LONG]}, "enum"),
        ({"const": {"ids": [LONG]}}, "const"),
        ({"type": "integer", "minimum": LONG, "maximum": LONG}, "minimum"),
        ({"type": "integer", "exclusiveMaximum": LONG}, "exclusiveMaximum"),
    ],
)
def test_a_number_that_would_be_rounded_is_refused_by_its_place(vocabulary, schema, keyword):
    root = {"properties": {"id": {"$ref": "#/$defs/id"}}, "$defs": {"id": schema}}
    cause = re.escape(f" at #/$defs/id/{keyword}: {LONG} cannot be enforced exactly")
    with pytest.raises(RequestError, match=f"json_schema{cause}"):
        build(vocabulary, json_schema=root)
    tools = [Tool(name="a"), Tool(name="b", parameters=json.dumps(root), strict=True)]
    with pytest.raises(RequestError, match=rf"tools\[1\].parameters{cause}"):
        build(vocabulary, tools=tools)


@pytest.mark.parametrize(
    "schema",
    [
        {
            "$ref": "#/$defs/a",
            "$defs": {"a": {"$ref": "#n", "$defs": {"b": {"$anchor": "n", "const": LONG}}}},
        },
        {
            "items": {"$id": "urn:a", "$ref": "#/$defs/b", "$defs": {"b": {"const": LONG}}},
            "$defs": {"b": {}},
        },
        {"$id": "urn:s", "$ref": "urn:s#/components/a", "components": {"a": {"const": LONG}}},
    ],
)
def test_no_kind_of_reference_hides_a_number_that_would_be_rounded(vocabulary, schema):
    assert built_or_inexact(vocabulary, schema) is None


def test_a_range_that_narrowing_would_close_is_refused_as_inexact(vocabulary):
    schema = {"type": "number", "minimum": 0.9999999999999999, "maximum": 0.9999999999999999}
    assert built_or_inexact(vocabulary, schema) is None


def test_a_lenient_enum_keeps_its_exact_members(vocabulary):
    grammar = build(vocabulary, json_schema={"enum": [1, 2, LONG]}, lenient_schema=True)
    assert [allows(vocabulary, grammar, text) for text in ("1", "2", "9")] == [True, True, False]


def test_a_lenient_schema_never_forces_a_rounded_number(vocabulary):
    grammar = build(vocabulary, json_schema={"enum": [LONG]}, lenient_schema=True)
    assert allows(vocabulary, grammar, str(LONG))


@given(INTEGERS | DECIMALS, st.booleans())
@example(LONG, False)
@example(0.9999999999999999, False)
def test_a_constant_is_exact_or_refused(vocabulary, number, typed):
    kind = "integer" if isinstance(number, int) else "number"
    grammar = built_or_inexact(vocabulary, {"const": number} | ({"type": kind} if typed else {}))
    if grammar is None:
        assert len(repr(abs(number))) > 15
    else:
        assert json.loads(bytes(sample(vocabulary, grammar, 0))) == number


@given(st.sampled_from(sorted(BOUNDS)), INTEGERS, st.booleans())
@example("minimum", LONG, True)
@example("exclusiveMaximum", 2**63 - 1, False)
def test_no_integer_gets_past_a_bound(vocabulary, keyword, bound, lenient):
    schema = {"type": "integer", keyword: bound}
    lenient = lenient and abs(bound) < 2**62  # Further out, it may be passed over.
    if (grammar := built_or_inexact(vocabulary, schema, lenient_schema=lenient)) is None:
        assert abs(bound) >= 2**53
        return
    for number in (0, *(bound + offset for offset in (-1025, -21, -1, 0, 1, 21, 1025))):
        fits, allowed = BOUNDS[keyword](number, bound), allows(vocabulary, grammar, str(number))
        assert fits or not allowed
        assert allowed == fits or abs(number) >= 2**53


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(("low", "high"), [(-(2**63), 2**63 - 1), (0, 2**64 - 1), (-3e38, 3e38)])
def test_the_bounds_of_a_machine_type_are_served(vocabulary, kind, low, high):
    grammar = build(vocabulary, json_schema={"type": kind, "minimum": low, "maximum": high})
    for number in (0, 7, LONG, -LONG, 10**40):
        assert allows(vocabulary, grammar, str(number)) == (low <= number <= high)


def test_numbers_that_are_data_or_unused_are_left_alone(vocabulary):
    schema = {
        "properties": {
            "const": {"type": "integer", "default": LONG, "examples": [{"const": LONG}]}
        },
        "$defs": {"unused": {"const": LONG}},
    }
    assert allows(vocabulary, build(vocabulary, json_schema=schema), f'{{"const": {LONG}}}')


@pytest.mark.processes
def test_thousands_of_choices_are_served(vocabulary):
    texts = ["", "\x7f", *(f"label {number}" for number in range(5000))]
    grammar = checked(vocabulary, choice={"texts": texts})
    for text in ("", "\x7f", "label 4", "label 4999", "label 5000", "label"):
        assert allows(vocabulary, grammar, text) == (text in texts)


def union(*tags, **changes):
    """As Pydantic writes a discriminated union."""
    branches = {
        f"pet{index}": {"type": "object", "properties": {"kind": tag}, "required": ["kind"]}
        | changes
        for index, tag in enumerate(tags)
    }
    return {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in branches], "$defs": branches}


@pytest.mark.processes
def test_a_tagged_union_is_served(vocabulary):
    grammar = checked(vocabulary, json_schema=union({"const": "cat"}, {"enum": ["dog", "pup"]}))
    for kind in ("cat", "pup", "cow"):
        assert allows(vocabulary, grammar, json.dumps({"kind": kind})) == (kind != "cow")


CAT, DOG = {"const": "cat"}, {"const": "dog"}
OVERLAP = "json_schema at #/oneOf: oneOf can be enforced only if no value fits two"


@pytest.mark.processes
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (union(CAT, {"enum": ["dog", "cat"]}), OVERLAP),
        (union(CAT, DOG, required=[]), OVERLAP),
        (union(CAT, DOG, type=["object", "null"]), OVERLAP),
        ({"items": {"uniqueItems": True}}, "at #/items/uniqueItems: uniqueItems cannot be"),
        ({"type": "string", "format": "isbn"}, "at #/format: this format cannot be"),
        ({"type": "text"}, "at #/type: JSON has no such type"),
        ({"type": "string", "pattern": "^(?!_).+$"}, "at #/pattern: look-around"),
        ({"type": "string", "pattern": "a\\b"}, "at #/pattern: \\b cannot be"),
        ({"$ref": "#/$defs/gone"}, "at #/$ref: a $ref or $schema names something"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value can satisfy it"),
        ({"type": "number", "multipleOf": 0.07}, "at #/multipleOf: 0.07 cannot be"),
        ({"type": "string", "minLength": "3"}, "the value of minLength is not of the right"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_refusal_is_in_the_terms_of_the_schema(vocabulary, schema, cause):
    with pytest.raises(RequestError, match=f"INVALID_ARGUMENT.*{re.escape(cause)}") as refusal:
        checked(vocabulary, json_schema=schema)
    assert not re.search(r"coerce_one_of|x-guidance|%json|at \d+\(\d+\)", str(refusal.value))


@pytest.mark.parametrize(
    ("pattern", "enforced"),
    [("^(?!_)[a-z]+$", False), (r"^(a)\1$", False), (r"^[(?!]$", True), (r"^\(?=\\b$", True)],
)
def test_a_tool_that_is_not_strict_loses_only_a_pattern_that_looks_around(
    vocabulary, pattern, enforced
):
    schema = {"properties": {"a": {"type": "string", "pattern": pattern}}}
    grammar = build(
        vocabulary, tools=[Tool(name="f", parameters=json.dumps(schema))], tool_name="f"
    )
    call = '<tool_call>{"name": "f", "arguments": {"a": %s}}</tool_call>'
    assert allows(vocabulary, grammar, call % '"9"') != enforced
    assert not allows(vocabulary, grammar, call % "9")
