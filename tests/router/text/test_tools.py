import asyncio
import json
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from headway import RequestError
from headway.router.metrics import RequestMetrics
from headway.router.requests.completion import Completion
from headway.router.requests.validation import prepare
from headway.router.text.constraints.grammar_check import GrammarChecker
from headway.router.text.tool_formats import FORMATS
from headway.router.text.tool_parser import ToolCallParser
from headway.router.text.tools import plan_tools
from headway.router.text.vocabulary import Vocabulary
from headway.v1.common_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from headway.v1.inference_pb2 import GenerateRequest, Tool
from headway.v1.scheduler_pb2 import Output
from tests.support.tiny import CONFIG, END, VOCAB
from tests.support.tools import PLACE, TEMPLATES, TOOLS, with_template

OSLO = '{"name": "weather", "arguments": {"city": "Oslo", "metric": true}}'
NOW = '{"arguments": {}, "name": "now"}'
CALLED = {OSLO: ("weather", '{"city": "Oslo", "metric": true}'), NOW: ("now", "{}")}
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def vocabularies(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("templates")
    return {name: Vocabulary(with_template(tiny_model, root / name, name)) for name in TEMPLATES}


def parse(format, pieces, **fields):
    request = GenerateRequest(messages=HELLO, tools=TOOLS, **fields)
    parser, text, calls = ToolCallParser(plan_tools(request, FORMATS[format], "tools")), "", []
    for index, piece in enumerate(pieces, 1):
        more, found, _ = parser.push(piece, last=index == len(pieces))
        text, calls = text + more, calls + [(call.name, call.arguments) for call in found]
    return text, calls


@pytest.mark.parametrize(
    ("format", "written", "text", "calls"),
    [
        ("granite", f"<|tool_call|>[{OSLO}, {NOW}]", "", [OSLO, NOW]),
        ("granite", f"Let me see.\n<tool_call> {NOW}\n", "Let me see.", [NOW]),
        (
            "hermes",
            f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>",
            "",
            [OSLO, NOW],
        ),
        ("hermes", f"So: <tool_call>{NOW}</tool_call> Done.", "So: Done.", [NOW]),
        ("hermes", f"<tool_call>{NOW}", "", [NOW]),
        ("hermes", "a < b, <tool and </tool_call> \n", None, []),
        ("hermes", f"<tool_call>{OSLO[:-9]}", None, []),
        ("hermes", '<tool_call>{"name": "rm", "arguments": {}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}', None, []),
        ("hermes", '<tool_call>{"name": "now", "type": "function"}</tool_call>', "", [NOW]),
        ("hermes", '<tool_call>{"name": "weather", "args": {"city": "Oslo"}}', None, []),
        ("llama", '{"name": "now", "age": 3}', None, []),
        ("granite", "<tool_call> is the tag. <tool_call>[]", None, []),
        ("granite", "<tool_call>" + "[" * 3000 + "]" * 3000, None, []),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_calls_are_taken_out_and_what_only_looks_like_one_stays(format, written, text, calls):
    expected = (written if text is None else text, [CALLED[call] for call in calls])
    assert parse(format, [written]) == expected
    assert parse(format, list(written)) == expected


def test_a_single_call_ends_the_output_where_its_list_ends():
    request = GenerateRequest(messages=HELLO, tools=TOOLS, single_tool_call=True)
    parser = ToolCallParser(plan_tools(request, FORMATS["granite"], "tools"))
    text, [call], _ = parser.push(f"<|tool_call|>[{OSLO}, {NOW}", last=False)
    assert (text, call.name, parser.done) == ("", "weather", False)
    assert (parser.push("] more", last=False), parser.done) == (("", [], []), True)


def test_only_the_last_of_a_run_of_braces_is_held_back():
    request = GenerateRequest(messages=HELLO, tools=TOOLS)
    parser = ToolCallParser(plan_tools(request, FORMATS["hermes"], "tools"))
    [delta] = parser.push('<tool_call>{"name": "now", "arguments": {"a": "}}}', last=False).deltas
    assert delta.arguments == '{"a": "}}'


PARTS = ["<tool_call>", "</tool_call>", "<|tool_call|>", "<tool", OSLO, NOW, *'[]{}, \n"a']


@given(
    st.sampled_from(sorted(FORMATS)),
    st.lists(st.sampled_from(PARTS), max_size=10).map("".join),
    st.integers(1, 9),
    st.booleans(),
)
def test_streamed_equals_unstreamed(format, written, size, single):
    pieces = [written[at : at + size] for at in range(0, len(written), size)] or [""]
    assert parse(format, pieces, single_tool_call=single) == parse(
        format, [written], single_tool_call=single
    )


def prompt(vocabulary, **fields):
    ids = prepare(GenerateRequest(**fields), vocabulary, 8192).submission.prompt_token_ids
    return vocabulary.tokenizer.decode(list(ids), skip_special_tokens=False), list(ids)


def test_tools_and_earlier_calls_reach_the_prompt_and_stay_text(vocabularies):
    call = {"id": "1", "name": "now", "arguments": '{"a": "<|end|>"}'}
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "9"},
    ]
    tools = [Tool(name="now", description="<|end|>")]
    spelt = '{"name": "now", "arguments": {"a": "<|end|>"}}'
    for name, expected in (
        ("granite", f"<|tool_call|>[{spelt}]"),
        ("hermes", f"<tool_call>{spelt}"),
    ):
        text, ids = prompt(vocabularies[name], messages=messages, tools=tools)
        assert expected in text and '"description": "<|end|>"' in text
        assert ids.count(END) == 3
        assert (
            "description"
            not in prompt(vocabularies[name], messages=HELLO, tools=tools, tool_choice="none")[0]
        )


@pytest.mark.parametrize(
    ("format", "fields", "written", "allowed"),
    [
        ("hermes", {}, "Any text at all.", True),
        ("hermes", {}, f"Well.\n<tool_call>\n{OSLO}\n</tool_call>", True),
        ("hermes", {}, f"<tool_call>\n{OSLO.replace('Oslo', 'Bonn')}\n</tool_call>", False),
        ("granite", {}, f"<|tool_call|>[{OSLO}, {OSLO}]", True),
        ("granite", {}, "<tool_call>oops", False),
        ("granite", {"regex": "[0-9]+"}, "42", True),
        ("granite", {"regex": "[0-9]+"}, f"<tool_call>[{OSLO}]", True),
        ("granite", {"regex": "[0-9]+"}, "Any text.", False),
        ("hermes", {"tool_choice": "required"}, f"<tool_call>{OSLO}</tool_call>" * 2, True),
        ("hermes", {"tool_choice": "required"}, f"[{OSLO}]", False),
        ("hermes", {"tool_choice": "required"}, "Any text.", False),
        ("hermes", {"tool_name": "weather"}, f"<tool_call>{OSLO}</tool_call>" * 2, False),
    ],
)
def test_what_the_grammar_of_a_strict_tool_allows(vocabularies, format, fields, written, allowed):
    tools = [Tool(name="weather", parameters=json.dumps(PLACE), strict=True)]
    request, vocabulary = (
        GenerateRequest(messages=HELLO, tools=tools, **fields),
        vocabularies[format],
    )
    grammar = prepare(request, vocabulary, 8192).submission.grammar
    matcher = LLMatcher(vocabulary.grammar_tokenizer, grammar, log_level=0)
    assert matcher.consume_tokens([*written.encode(), END]) == allowed


def check(vocabulary, **fields):
    prepared = prepare(GenerateRequest(**{"messages": HELLO} | fields), vocabulary, 8192)
    asyncio.run(GrammarChecker().check(prepared.submission.grammar))
    return prepared


def chain(links):
    """Flat as JSON, but deep enough as a schema to overflow the compiler's stack."""
    arrays = {
        str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(links)
    }
    return json.dumps({"$defs": arrays | {str(links): {}}, "$ref": "#/$defs/0"})


def nested(depth):
    return '{"items": ' * depth + "{}" + "}" * depth


@pytest.mark.processes
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"json_schema": "{"}, "json_schema is not JSON"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"json_schema": nested(64)}, "nested more than 64 deep"),
        ({"json_schema": nested(5000)}, "nested more than 64 deep"),
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "uniqueItems"),
        ({"json_schema": '{"$ref": "other.json"}'}, "cannot be used"),
        ({"json_schema": json.dumps({"const": "x" * 300_000})}, "the limit is 262144"),
        ({"json_schema": chain(3000)}, "too deep or too large to compile"),
        ({"regex": "(a"}, "unclosed group"),
        ({"choice": {}}, "choice has no texts"),
        ({"json_object": True, "ignore_eos": True}, "ignore_eos cannot go"),
        ({"tool_choice": "required"}, "tools has 0 entries"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_name": "rm"}, "'rm' is not among the tools"),
        ({"tools": TOOLS * 2}, "two tools have the same name"),
        ({"tools": [Tool(name="a b")]}, r"tools\[0\]: a name is"),
        ({"tools": [Tool(name="a", parameters='{"type": "string"}')]}, "must describe an object"),
        ({"tools": TOOLS, "messages": [], "prompt": "x"}, "tools need messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_or_tool_is_refused_by_name(vocabularies, fields, cause):
    with pytest.raises(RequestError, match=f"INVALID_ARGUMENT.*{cause}"):
        check(vocabularies["hermes"], **fields)


@pytest.mark.processes
def test_only_a_strict_schema_must_be_enforceable_as_a_whole(vocabularies):
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    check(vocabularies["hermes"], json_schema=json.dumps(unique), lenient_schema=True)
    strict = Tool(name="b", parameters=json.dumps(PLACE | {"$id": "urn:b"}), strict=True)
    tools = [Tool(name="a", parameters=json.dumps(unique)), strict]
    check(vocabularies["hermes"], tools=tools, tool_choice="required")


@pytest.mark.processes
def test_a_call_after_a_special_marker_is_allowed_and_parsed(tiny_model, tmp_path):
    folder = with_template(tiny_model, tmp_path / "model", "granite")
    tokenizer, marker = json.loads((folder / "tokenizer.json").read_text()), VOCAB
    tokenizer["added_tokens"].append(
        tokenizer["added_tokens"][0] | {"id": marker, "content": "<|tool_call|>"}
    )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": VOCAB + 1}))
    vocabulary, tokens = Vocabulary(folder), [*b"So: ", marker, *f"[{OSLO}]".encode(), END]
    prepared = check(
        vocabulary, tools=[Tool(name="weather", parameters=json.dumps(PLACE), strict=True)]
    )
    assert LLMatcher(vocabulary.grammar_tokenizer, prepared.submission.grammar).consume_tokens(
        tokens
    )

    outputs = deque(Output(token_id=token) for token in tokens)
    outputs[-1].finish_reason = FINISH_REASON_STOP
    response = Completion(prepared, vocabulary, RequestMetrics(), 0).respond(outputs)
    assert (response.text, response.finish_reason) == ("So:", FINISH_REASON_TOOL_CALLS)
    assert [(call.name, call.arguments) for call in response.tool_calls] == [CALLED[OSLO]]


def test_a_template_with_no_place_for_tools_does_not_drop_them_in_silence(tiny_model):
    with pytest.raises(RequestError, match="no place for tools"):
        prepare(GenerateRequest(messages=HELLO, tools=TOOLS), Vocabulary(tiny_model), 8192)
