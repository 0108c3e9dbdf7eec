"""Calls that are forced, that slip in their markup, or that stand within a thought."""

import json
import re
from itertools import pairwise

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headway import RequestError
from headway.router.settings import Presenting
from headway.router.text.thoughts import FORMATS as THOUGHTS
from headway.router.text.tool_parser import ToolCallParser
from headway.router.text.vocabulary import Vocabulary
from headway.v1.inference_pb2 import Tool
from tests.support import call_templates
from tests.support.call_templates import CALLS
from tests.support.chats import HI, calls_of, prepared, prompt, read, respond, tool
from tests.support.grammars import sample

LAMP = {"room": {"type": "string"}, "level": {"type": "integer"}}
TOOLS = [tool("lamp", LAMP, required=["room"]), tool("door", {})]
HALL = ("lamp", {"room": "hall", "level": 3})
DOOR = ("door", {})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    return {name: Vocabulary(call_templates.write(root / name, name)) for name in CALLS}


def spelt(model, *calls):
    """As the model's template writes them."""
    made = [
        {"id": f"abcdefgh{at}", "name": name, "arguments": json.dumps(arguments)}
        for at, (name, arguments) in enumerate(calls)
    ]
    messages = [HI, {"role": "assistant", "tool_calls": made}]
    whole = prompt(model, messages=messages, add_generation_prompt=False)
    return re.sub(r"<\|(end|call)\|>$", "", whole.removeprefix(prompt(model)))


@pytest.mark.parametrize("variant", CALLS)
def test_a_forced_call_is_written_as_the_template_writes_calls(models, variant):
    model, forced = models[variant], {"tools": TOOLS, "tool_choice": "required"}
    in_prompt = prompt(model, **forced).removeprefix(prompt(model, tools=TOOLS))
    calls = [HALL] if variant in ("llama", "harmony") else [HALL, DOOR]
    written = spelt(model, *calls).removeprefix(in_prompt)
    assert read(model, written, **forced) == ("", "", calls)
    for wrong in ({"level": 3}, {"room": "hall", "level": "high"}):
        assert read(model, spelt(model, ("lamp", wrong)).removeprefix(in_prompt), **forced) is None
    if not in_prompt:
        assert read(model, '[{"name": "door", "arguments": {}}]', **forced) is None


def test_a_model_with_no_known_format_writes_a_forced_call_as_a_list(tiny_model):
    written = '[{"name": "door", "arguments": {}}]'
    assert read(Vocabulary(tiny_model), written, tools=TOOLS, tool_name="door") == ("", "", [DOOR])


@pytest.mark.parametrize("variant", CALLS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_only_an_allowed_tool_can_be_called_and_all_are_shown(models, variant, choice):
    model, fields = models[variant], {"tools": TOOLS, "tool_choice": choice}
    assert prompt(model, allowed_tools=["door"], **fields) == prompt(model, **fields)
    in_prompt = prompt(model, **fields).removeprefix(prompt(model, tools=TOOLS))
    fields["allowed_tools"] = ["door"]
    assert read(model, spelt(model, DOOR).removeprefix(in_prompt), **fields) == ("", "", [DOOR])
    assert read(model, spelt(model, HALL).removeprefix(in_prompt), **fields) is None


def test_an_allowed_tool_must_be_among_the_tools(models):
    with pytest.raises(RequestError, match="allowed_tools: 'bell' is not among the tools"):
        prepared(models["hermes"], tools=TOOLS, allowed_tools=["bell"])


SHORT = {"type": "string", "maxLength": 3}
LINK = {"$ref": "#/$defs/link"}
DEFINITIONS = {
    "colour": {"enum": ["red", "7"]},
    "link": {"type": "object", "properties": {"next": LINK}, "additionalProperties": False},
}
# A schema, values that fit it, and values that do not.
VALUES = [
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["ab", "\n\n", "é<"], ["a", "abcd"]),
    ({"type": "string", "pattern": "^(?:a\\n(b/\\n)+)$"}, ["a\nb/\n"], ["a\nb/", "xa\nb/\n"]),
    ({"pattern": "^a|\\d$"} | SHORT, ["ax", "x1"], ["xa"]),
    ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29", "soon"]),
    ({"$ref": "#/$defs/colour", "description": "Any."}, ["red", "7"], ["blue"]),
    ({"enum": ["1", 2, None, [3]]}, ["1", 2, None, [3]], [3]),
    ({"type": "integer", "minimum": 5, "maximum": 20}, [5, 20], [4, "x"]),
    ({"type": "boolean"}, [True, False], [1]),
    ({"anyOf": [SHORT | {"minLength": 3}, {"type": "null"}]}, ["nul", None], ["ab"]),
    ({"anyOf": [SHORT, {"type": "integer", "minimum": 10, "maximum": 99}]}, ["a", 10], [7]),
    ({"oneOf": [SHORT, {"type": "array", "items": {"const": 1}, "maxItems": 2}]}, [[1]], [[2]]),
    ({"anyOf": [LINK, {"type": "null"}]}, [{"next": {}}, None], [{"last": {}}]),
    ({"allOf": [LINK, {"properties": {"next": {}}, "required": ["next"]}]}, [{"next": {}}], [{}]),
]


@pytest.mark.parametrize("variant", ["qwen", "glm"])
@pytest.mark.parametrize(("schema", "fitting", "others"), VALUES, ids=range(len(VALUES)))
def test_a_value_without_quotes_is_held_to_its_schema(models, variant, schema, fitting, others):
    model = models[variant]
    tools = [tool("f", {"a": schema}, strict=True, required=["a"], **{"$defs": DEFINITIONS})]
    for value in fitting:
        call = ("f", {"a": value})
        assert repr(read(model, spelt(model, call), tools=tools)) == repr(("", "", [call]))
    for value in others:
        assert read(model, spelt(model, ("f", {"a": value})), tools=tools) is None
    request = prepared(model, tools=tools, tool_name="f")
    for seed in range(5):
        tokens = sample(model, request.submission.grammar, seed)
        [(_, arguments)] = calls_of(respond(model, request, tokens))
        assert jsonschema_rs.is_valid(json.loads(tools[0].parameters), arguments)


def test_arguments_may_be_declared_in_parts(models):
    parts = [{"properties": {key: schema}, "required": [key]} for key, schema in LAMP.items()]
    tools = [Tool(name="lamp", parameters=json.dumps({"allOf": parts}), strict=True)]
    assert read(models["glm"], spelt(models["glm"], HALL), tools=tools) == ("", "", [HALL])
    assert read(models["glm"], spelt(models["glm"], ROOM), tools=tools) is None


@pytest.mark.parametrize(
    "schema",
    [{"patternProperties": {"^a": SHORT}}, {"properties": {"a": SHORT | {"maxLength": 10_000}}}],
)
def test_arguments_that_tags_cannot_hold_to_a_strict_schema_are_json(models, schema):
    model = models["qwen"]
    tools = [Tool(name="f", parameters=json.dumps(schema), strict=True)]
    call = "<tool_call>\n<function=f>\n%s\n</function>\n</tool_call>"
    assert read(model, call % '{"a": "x"}', tools=tools) == ("", "", [("f", {"a": "x"})])
    assert read(model, call % '{"a": 1}', tools=tools) is None


def test_a_strict_tool_is_held_to_its_schema_without_its_opener_too(models):
    model, tools = models["qwen"], [tool("lamp", {"room": {"enum": ["hall"]}}, strict=True)]
    call = "So.\n<function=lamp>\n<parameter=room>\n%s\n</parameter>\n</function>\n</tool_call>"
    assert read(model, call % "hall", tools=tools) == ("", "So.", [("lamp", {"room": "hall"})])
    assert read(model, call % "attic", tools=tools) is None
    for mention in ("It has `<function=NAME>` in it.", (call % "attic").replace("\n", " ", 1)):
        said = respond(model, prepared(model, tools=tools), list(mention.encode()))
        assert (said.text, calls_of(said)) == (mention, [])


TAG = re.compile(
    r"</?(?:tool_call|arg_key|arg_value)>|</(?:function|parameter)>|<(?:function|parameter)="
    r"|<\|tool_call\w+\|>|<\uff5c[^>]+>|\[(?:TOOL_CALLS|ARGS)\]"
)
SLIPPING = ["qwen", "glm", "hermes", "deepseek", "deepseek fenced", "kimi", "mistral"]


def with_a_tag_left_out(written):
    return [written[: tag.start()] + written[tag.end() :] for tag in TAG.finditer(written)]


@pytest.mark.parametrize("variant", SLIPPING)
def test_a_call_may_lack_any_one_tag(models, variant):
    model, calls = models[variant], spelt(models[variant], HALL)
    for written in with_a_tag_left_out(calls):
        if "hall<arg_key>" not in written and "functionlamp" not in written:
            said = read(model, f"One moment.\n\n{written}", tools=TOOLS)
            assert said == ("", "One moment.", [HALL]), written


QWEN = "<function=lamp>\n<parameter=room>\nhall\n</parameter>\n</function>"
GLM = "lamp\n<arg_key>room</arg_key>\n<arg_value>hall</arg_value>\n"
ROOM = ("lamp", {"room": "hall"})


@pytest.mark.parametrize(
    ("variant", "written", "text", "calls"),
    [
        ("qwen", "<tool_call>\n<function=lamp>\n<parameter=room>\nhall\n", None, []),
        ("qwen", "<tool_call><function=lamp><parameter=level>3</parameter>", None, []),
        ("qwen", f"Do not run this:\n    {QWEN}\nIt is dark.", None, []),
        ("qwen", "<tool_call><function=lamp><parameter=room>hall</tool_call>", "", [ROOM]),
        ("qwen", f"{QWEN}\n{QWEN}", "", [ROOM, ROOM]),
        ("qwen", f"So: {QWEN}", "So:", [ROOM]),
        ("qwen", f"<tool_call>{QWEN[:-11]}<tool_call>{QWEN}", "", [ROOM, ROOM]),
        ("glm", f"<tool_call>{GLM}<tool_call>door", "", [ROOM, DOOR]),
        ("glm", f"A <tool_call> then: <tool_call>{GLM}", "A <tool_call> then:", [ROOM]),
        ("hermes", '<tool_call>{"name": "door", "arguments": {}\n</tool_call>', "", [DOOR]),
        ("qwen", "<tool_call>\n<function=lamp>\n<parameter=room>\nha", None, []),
        ("qwen", "You would write <function=lamp>", None, []),
        ("qwen", "<function=lamp> is the tag.", None, []),
        ("qwen", "After <tool_call><function=lamp><parameter=room> comes a room.", None, []),
        ("qwen", f"It is {QWEN}, you see.", None, []),
        ("qwen", f"Like this:\n```\n{QWEN}\n</tool_call>\n```", None, []),
        ("qwen", QWEN.replace("lamp", "bell"), None, []),
        ("glm", f"The c{GLM}</tool_call>", None, []),
        ("glm", "The lamp\nis on.", None, []),
        ("hermes", '{"name": "door", "arguments": {}}', None, []),
    ],
)
def test_slips_are_mended_and_what_resembles_markup_stays(models, variant, written, text, calls):
    expected = ("", written if text is None else text, calls)
    assert read(models[variant], written, tools=TOOLS) == expected


@pytest.mark.parametrize("variant", ["qwen", "glm"])
@pytest.mark.parametrize(
    "value",
    [
        *("a\n</function>\nb", "<parameter=x>\n", "<parameter=room>", "a </tool_call> b"),
        "<function=a>\n</function>\n<function=door>\n</function>\nmore",
        "<tool_call>a</tool_call>\n<tool_call>door</tool_call> b",
        "Set it with <parameter=level> or <arg_key>level</arg_key> there.",
    ],
)
def test_a_tag_within_a_closed_value_is_text(models, variant, value):
    call = ("lamp", {"room": value, "level": 3})
    assert read(models[variant], spelt(models[variant], call), tools=TOOLS) == ("", "", [call])


def test_a_value_that_max_tokens_cuts_short_is_no_call(models):
    written = "<tool_call>\n<function=lamp>\n<parameter=room>\nha"
    assert read(models["qwen"], written, tools=TOOLS, cut=True) == ("", written, [])


@pytest.mark.parametrize("variant", CALLS)
@settings(max_examples=30)
@given(data=st.data(), in_thought=st.booleans(), cut=st.booleans())
def test_where_slips_are_cut_makes_no_difference(models, variant, data, in_thought, cut):
    call = spelt(models[variant], HALL)
    parts = [call, *with_a_tag_left_out(call), *TAG.findall(call), call[:-20], *"`\n a"]
    written = "".join(data.draw(st.lists(st.sampled_from(parts), max_size=5)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(written)), max_size=30)))
    tools = prepared(models[variant], tools=TOOLS).tools

    def parse(pieces):
        parser = ToolCallParser(tools, in_thought=in_thought)
        found = [parser.push(piece, last=False) for piece in pieces]
        found.append(parser.push("", last=True, cut=cut))
        calls = [(call.name, call.arguments) for one in found for call in one.calls]
        return "".join(one.text for one in found), calls

    text, calls = parse([written])
    assert (text, calls) == parse(written[a:b] for a, b in pairwise([0, *cuts, len(written)]))
    assert (text, calls) == parse(written)
    assert calls or text == written


@pytest.mark.parametrize("variant", CALLS)
def test_a_call_that_ends_the_turn_in_an_open_thought_is_no_draft(models, variant):
    model, call = models[variant], spelt(models[variant], HALL)
    opener, closer = "<|channel|>analysis<|message|>", "<|end|>"
    if variant != "harmony":
        style = sorted(THOUGHTS)[list(CALLS).index(variant) % len(THOUGHTS)]
        model = Vocabulary(model.folder, Presenting(reasoning_format=style))
        opener, closer = THOUGHTS[style]
    draft = f"Dark.\n{call}"
    assert read(model, f"{opener}{draft}\n", tools=TOOLS) == ("Dark.", "", [HALL])
    assert read(model, f"{opener}{draft} No. {call}", tools=TOOLS) == (f"{draft} No.", "", [HALL])
    assert read(model, f"{opener}{draft} No.", tools=TOOLS) == (f"{draft} No.", "", [])
    assert read(model, f"{opener}{draft}", tools=TOOLS, cut=True) == (draft, "", [])
    assert read(model, f"{opener}{draft}{closer}", tools=TOOLS) == (draft, "", [])


@pytest.mark.parametrize("variant", ["hermes", "qwen", "glm", "kimi", "mistral"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_an_enforced_call_may_end_an_open_thought(models, variant, choice):
    model = Vocabulary(models[variant].folder, Presenting(reasoning_format="think"))
    fields = {"tools": [tool("lamp", LAMP, strict=True)], "tool_choice": choice}
    call, wrong = spelt(model, HALL), spelt(model, ("lamp", {"level": "high"}))
    assert read(model, f"<think>Hm.\n{call}", **fields) == ("Hm.", "", [HALL])
    assert read(model, f"<think>{call}?</think>{call}", **fields) == (f"{call}?", "", [HALL])
    assert read(model, f"<think>Hm.\n{wrong}", **fields) is None
    if choice == "required":
        thought = f"Use {model.dialect.tool_format.openers[0]} tags."
        written = f"<think>{thought}</think>{call}".encode()
        said = respond(model, prepared(model, **fields), list(written))
        assert (said.reasoning, calls_of(said)) == (thought, [HALL])
    assert choice == "auto" or read(model, "<think>Hm.", **fields) is None


def test_kimis_ids_name_the_tool_and_count_the_chats_calls(models):
    def turn(*ids):
        calls = [{"id": id, "name": "door"} for id in ids]
        results = [{"role": "tool", "tool_call_id": id, "content": "Open."} for id in ids]
        return [{"role": "assistant", "tool_calls": calls}, *results]

    template = call_templates.template("kimi").replace("{{ m.role }}", "{{ m.tool_call_id }}")
    model = Vocabulary(models["kimi"].folder, Presenting(chat_template=template))
    text = prompt(model, messages=[HI, *turn("call_a", "call_a"), *turn("functions.door:7")])
    assert re.findall(r"functions\.door:(\d)", text) == list("010177")
    tokens = model.encode(spelt(model, DOOR), 8192)
    [call] = respond(model, prepared(model, tools=TOOLS), tokens).tool_calls
    assert call.id == "functions.door:0"
