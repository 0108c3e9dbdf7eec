"""Every format of tool calls, from the model's tokens to a response and back into a prompt."""

import json
from itertools import pairwise
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from headway import RequestError
from headway.common.responses import join_responses
from headway.router.requests.output_text import OutputText
from headway.router.requests.validation import prepare
from headway.router.settings import ToolFormatName
from headway.router.text.channels import MARKERS, ChannelParser
from headway.router.text.tool_formats import FORMATS, find_format
from headway.router.text.tool_parser import ToolCallParser
from headway.router.text.tools import plan_tools
from headway.router.text.vocabulary import Vocabulary
from headway.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
)
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse, Tool
from tests.support import call_templates
from tests.support.call_templates import CALLS
from tests.support.tools import PLACE

HELLO = [{"role": "user", "content": "hi"}]
NOTE = {
    "properties": {
        "text": {"$ref": "#/$defs/text"},
        "count": {"type": "integer"},
        "title": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "urgent": {"type": "boolean"},
        "tags": {"type": "array"},
    },
    "$defs": {"text": {"type": "string"}},
}
TOOLS = [Tool(name="note", parameters=json.dumps(NOTE)), Tool(name="clock.now")]
TEXTS = st.text(st.sampled_from('a1 \n"\\{}[]<>/é한'), max_size=8) | st.sampled_from(["7", "true"])
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXTS,
        "count": st.integers(),
        "title": st.none() | TEXTS,
        "urgent": st.booleans(),
        "tags": st.lists(TEXTS | st.dictionaries(TEXTS, TEXTS, max_size=1), max_size=2),
    },
)
SOME_CALLS = st.lists(
    st.tuples(st.just("note"), ARGUMENTS) | st.just(("clock.now", {})), min_size=1, max_size=3
)


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    return {name: Vocabulary(call_templates.write(root / name, name)) for name in CALLS}


def prepared(vocabulary, messages=HELLO, **fields):
    return prepare(
        GenerateRequest(**{"messages": messages, "tools": TOOLS} | fields), vocabulary, 8192
    )


def turn(vocabulary, **said):
    """The tokens of an assistant's message, as the template writes it."""
    start = len(prepared(vocabulary).submission.prompt_token_ids)
    messages = [*HELLO, {"role": "assistant"} | said]
    whole = prepared(vocabulary, messages, add_generation_prompt=False)
    return list(whole.submission.prompt_token_ids[start:])


def as_calls(calls):
    return [
        {"id": f"abcdefgh{index}", "name": name, "arguments": json.dumps(arguments)}
        for index, (name, arguments) in enumerate(calls)
    ]


def stream(vocabulary, tokens, finish=FINISH_REASON_STOP, **fields):
    output, responses = OutputText(prepared(vocabulary, **fields), vocabulary), []
    for count, token in enumerate(tokens, 1):
        responses.append(GenerateResponse())
        output.push(token, finish if count == len(tokens) else 0, responses[-1])
        if responses[-1].finish_reason:
            break
    return responses


def joined(deltas):
    calls = []
    for delta in deltas:
        calls += [[delta.id, delta.name, ""]] if delta.id else []
        calls[delta.index][2] += delta.arguments
    return [tuple(call) for call in calls]


def read(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]


def test_each_format_has_a_flag_value_and_is_recognised_from_its_template(vocabularies):
    assert {"auto", *FORMATS} == set(get_args(ToolFormatName))
    assert {format for format, *_ in CALLS.values()} == FORMATS.keys()
    for variant, (format, *_) in CALLS.items():
        assert vocabularies[variant].dialect.tool_format is FORMATS[format]


def test_a_template_whose_calls_have_no_markup_is_taken_for_bare_json():
    assert find_format("auto", "{{ tools }}{{ m.tool_calls[0].id }}") is FORMATS["llama"]
    assert find_format("auto", "{{ tools }}") is None
    assert find_format("auto", "{{ tools }}<call>{{ call.arguments }}</call>") is None


@pytest.mark.parametrize("variant", CALLS)
@settings(max_examples=25)
@given(calls=SOME_CALLS)
def test_a_parsed_call_is_rendered_as_it_was_generated(vocabularies, variant, calls):
    vocabulary = vocabularies[variant]
    calls = calls[:1] if vocabulary.dialect.tool_format.is_single else calls
    tokens = turn(vocabulary, tool_calls=as_calls(calls))
    responses = stream(vocabulary, tokens)
    whole = join_responses(responses)
    assert (whole.text, whole.finish_reason) == ("", FINISH_REASON_TOOL_CALLS)
    assert repr(read(whole.tool_calls)) == repr(calls)  # True is not 1.
    deltas = [delta for response in responses for delta in response.tool_call_deltas]
    assert joined(deltas) == [(call.id, call.name, call.arguments) for call in whole.tool_calls]
    assert turn(vocabulary, tool_calls=whole.tool_calls) == tokens


@pytest.mark.parametrize("variant", CALLS)
def test_arguments_stream_and_a_call_that_is_cut_short_comes_back_as_text(vocabularies, variant):
    vocabulary = vocabularies[variant]
    tokens = turn(vocabulary, tool_calls=as_calls([("note", {"text": "Dear Z, {}"})]))
    for length in range(1, len(tokens)):
        responses = stream(vocabulary, tokens[:length], FINISH_REASON_LENGTH)
        whole = join_responses(responses)
        so_far = joined(delta for response in responses for delta in response.tool_call_deltas)
        if whole.tool_calls:
            assert read(whole.tool_calls) == [("note", {"text": "Dear Z, {}"})]
            continue
        written = vocabulary.tokenizer.decode(tokens[:length], skip_special_tokens=False)
        assert whole.text == written
        if written.endswith("Z,"):
            assert so_far[0][1:] == ("note", '{"text": "Dear Z')
        for _, _, arguments in so_far:
            with pytest.raises(ValueError):
                json.loads(arguments)
    assert whole.tool_calls or variant == "glm"


def pieces_of(data, parts):
    written = "".join(data.draw(st.lists(st.sampled_from(parts), max_size=12)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(written)), max_size=20)))
    return [written[start:end] for start, end in pairwise([0, *cuts, len(written)])]


def parse(format, pieces, tools=TOOLS):
    request = GenerateRequest(messages=HELLO, tools=tools)
    parser = ToolCallParser(plan_tools(request, format, "tools"))
    parts = [parser.push(piece, last=at == len(pieces)) for at, piece in enumerate(pieces, 1)]
    calls = [call for part in parts for call in part.calls]
    streamed = joined(delta for part in parts for delta in part.deltas)
    assert {(call.id, call.name, call.arguments) for call in calls} <= set(streamed)
    return "".join(part.text for part in parts), [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize("variant", CALLS)
@settings(max_examples=60)
@given(data=st.data())
def test_where_any_output_is_cut_makes_no_difference(vocabularies, variant, data):
    vocabulary = vocabularies[variant]
    tokens = turn(vocabulary, tool_calls=as_calls([("note", {"text": "a\n", "tags": [1]})]))
    call = vocabulary.tokenizer.decode(tokens[:-1], skip_special_tokens=False)
    format, at = vocabulary.dialect.tool_format, data.draw(st.integers(0, len(call)))
    markup = [*format.openers, format.closer, *format.markers]
    pieces = pieces_of(data, [call, call, call[:at], call[at:], *markup, *'[]{}, \n"\\a'])
    text, calls = parse(format, pieces)
    assert (text, calls) == parse(format, ["".join(pieces)])
    assert calls or text == "".join(pieces)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_format_reads_what_it_spells(format):
    arguments = {"text": "7", "count": 7, "title": None, "tags": ["é"]}
    text, [(name, written)] = parse(
        format, [format.spell([{"name": "note", "arguments": arguments}])]
    )
    assert (text, name, json.loads(written)) == ("", "note", arguments)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_name_may_be_as_long_as_anthropic_allows(format):
    name = "n" * 128
    call = format.spell([{"name": name, "arguments": {}}])
    assert parse(format, [call], [Tool(name=name)]) == ("", [(name, "{}")])
    with pytest.raises(RequestError, match="a name is 1 to 128"):
        parse(format, [call], [Tool(name=name + "n")])


STRING = {"properties": {"key": {"type": "string"}}}
ARRAY = {"properties": {"key": {"type": "array"}}}
NO_JSON = ["[{1}]", "[1e999]", "[f()]", "{[]: 1}", r"['\ud800']", "[" * 9000, f"[{'-' * 9000}1]"]


@pytest.mark.parametrize("name", ["qwen-xml", "glm"])
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/all", "$defs": {"all": STRING}}, "7", "7"),
        ({"anyOf": [STRING, {"$ref": "#"}]}, "7", "7"),
        ({"additionalProperties": {"type": "string"}}, "7", "7"),
        ({"properties": {"key": {}}, "additionalProperties": {"type": "string"}}, "7", 7),
        (ARRAY, r"['\d', {'a': None}]", ["\\d", {"a": None}]),
        ({}, "['a']", "['a']"),
        *(pytest.param(ARRAY, text, text, id=text[:12]) for text in NO_JSON),
    ],
)
def test_the_schema_gives_a_value_without_quotes_its_type(name, schema, written, value):
    format, tools = FORMATS[name], [Tool(name="note", parameters=json.dumps(schema))]
    call = format.spell([{"name": "note", "arguments": {"key": written}}])
    _, [(_, arguments)] = parse(format, [call], tools)
    assert json.loads(arguments) == {"key": value}


@pytest.mark.parametrize("variant", CALLS)
def test_any_clients_calls_are_accepted_back(vocabularies, variant):
    """Foreign ids, several calls in a message, broken arguments, and text beside a thought."""
    calls = [
        {"id": "call_0123456789", "name": "note", "arguments": '{"text": "first"}'},
        {"id": "toolu_1", "name": "note", "arguments": '{"text": "second'},
    ]
    said = {"role": "assistant", "content": "Said", "reasoning": "Hm", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"R{c['id']}"} for c in calls]
    vocabulary = vocabularies[variant]
    ids = prepared(vocabulary, [*HELLO, said, *results]).submission.prompt_token_ids
    prompt = vocabulary.tokenizer.decode(list(ids), skip_special_tokens=False)
    order = ["first", "second", "Rcall", "Rtoolu"]
    if vocabulary.dialect.tool_format.is_single:
        order = ["first", "Rcall", "second", "Rtoolu"]
    assert sorted(order, key=prompt.index) == order and "Said" in prompt


def test_an_id_that_the_model_repeats_is_replaced(vocabularies):
    vocabulary, calls = vocabularies["mistral ids"], as_calls([("clock.now", {})])
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, *HELLO]
    responses = stream(vocabulary, turn(vocabulary, tool_calls=calls), messages=messages)
    [call] = join_responses(responses).tool_calls
    assert call.id != calls[0]["id"]


def test_an_answer_in_json_is_no_bare_call_and_is_not_held_up(vocabularies):
    responses = stream(vocabularies["llama"], list(b'{"age": 3, "name": "note"}'), 0)
    assert "".join(response.text for response in responses[:6]) == '{"age"'
    assert not join_responses(responses).tool_calls


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
NOW = "<|channel|>commentary to=functions.clock.now <|constrain|>json<|message|>{}"


@pytest.mark.parametrize(
    ("written", "fields", "thought", "text", "calls"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Yes", {"tools": []}, "Hm.", "Yes", 0),
        (f"{THOUGHT}{THOUGHT}<|channel|>final<|message|>", {}, "Hm.\nHm.", "", 0),
        (THOUGHT + NOW, {}, "Hm.", "", 1),
        (
            f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{NOW}",
            {},
            "",
            "Wait.",
            1,
        ),
        (THOUGHT + NOW, {"tools": []}, "Hm.", NOW, 0),
        (f"<|channel|>analysis<|message|>Not {NOW}.", {}, f"Not {NOW}.", "", 0),
        (f"{THOUGHT}<|channel|>fin", {}, "Hm.", "<|start|>assistant<|channel|>fin", 0),
        ("No header", {}, "", "No header", 0),
    ],
)
def test_harmonys_channels(vocabularies, written, fields, thought, text, calls):
    vocabulary = vocabularies["harmony"]
    tokens = vocabulary.encode(written + "<|call|>", 8192)
    whole = join_responses(stream(vocabulary, tokens, **fields))
    assert (whole.reasoning, whole.text, len(whole.tool_calls)) == (thought, text, calls)


@given(st.data())
def test_where_harmonys_channels_are_cut_makes_no_difference(data):
    def split(pieces):
        parser = ChannelParser()
        parts = [parser.push(piece, last=at == len(pieces)) for at, piece in enumerate(pieces, 1)]
        return tuple(map("".join, zip(*parts, strict=True)))

    pieces = pieces_of(data, [*MARKERS, THOUGHT, NOW, "assistant", "final", "analysis", " ", "<|"])
    assert split(pieces) == split(["".join(pieces)])


OSLO = '{"city": "Oslo", "metric": true}'


@pytest.mark.parametrize("variant", CALLS)
def test_a_strict_tool_is_held_to_its_schema_and_the_model_may_still_answer(vocabularies, variant):
    vocabulary = vocabularies[variant]
    tokens = turn(vocabulary, tool_calls=as_calls([("go", json.loads(OSLO))]))
    call = vocabulary.tokenizer.decode(tokens[:-1], skip_special_tokens=False)
    tools = [Tool(name="go", parameters=json.dumps(PLACE), strict=True)]
    header = f"{THOUGHT}<|channel|>final<|message|>" if variant == "harmony" else ""

    def outcome(written, **fields):
        tokens = [*vocabulary.encode(written, 8192), *vocabulary.end_ids]
        grammar = prepared(vocabulary, tools=tools, **fields).submission.grammar
        matcher = LLMatcher(vocabulary.grammar_tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        if not matcher.consume_tokens(tokens):
            return None
        whole = join_responses(stream(vocabulary, tokens, tools=tools, **fields))
        return read(whole.tool_calls) or whole.text

    called = [("go", json.loads(OSLO))]
    for fields in ({}, {"json_schema": '{"properties": {"name": {"const": "Ada"}}}'}):
        assert outcome(call, **fields) == called
        assert outcome(call.replace("Oslo", "Bonn"), **fields) is None
    assert outcome(header + "Any text.") == "Any text."
    assert outcome(header + "Any text.", json_object=True) is None
    for answer in ('{"nation": 1}', '{"name": "Ada"}'):
        assert outcome(header + answer, json_object=True) == answer
    assert outcome(header + "Any text.", tool_choice="required") is None
