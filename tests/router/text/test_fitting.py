"""Whatever a template leaves out or refuses, each part of a chat reaches the prompt."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headway import RequestError
from headway.v1.inference_pb2 import Tool
from tests.support.chats import HI, prepared, prompt, tool, with_template

CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function|tojson }}</tool_call>{% endfor %}"
SAID = "{{ m.content }}" + CALLS
FIRST = "{% if messages[0].role == 'system' %}[{{ messages[0].content }}]{% endif %}"


def chat(which="true", said=SAID):
    return f"{{% for m in messages if {which} %}}({{{{ m.role }}}}: {said}){{% endfor %}}"


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


EITHER = "{% if m.tool_calls %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"
TEMPLATES = {
    "first system": FIRST + chat("m.role in ('user', 'assistant', 'tool')"),
    "last system": "{{ (messages|selectattr('role', 'eq', 'system')|list or [{}])[-1].content }}"
    + chat("m.role in ('user', 'assistant', 'tool')"),
    "no system": chat("m.role in ('user', 'assistant', 'tool')"),
    "refuses system": chat(said=refusing("m.role in ('system', 'developer')") + SAID),
    "refuses late system": chat(said=refusing("m.role == 'system' and not loop.first") + SAID),
    "parts": chat(said="{% for part in m.content %}{{ part.text }}{% endfor %}" + CALLS),
    "no results": chat("m.role != 'tool'"),
    "text or calls": chat(said=EITHER),
    "text or calls, one answer": chat(
        said=refusing("not loop.first and m.role == loop.previtem.role == 'assistant'")
        + refusing("'<tool_call>' in m.content")
        + EITHER
    ),
    "first call": chat(said=SAID.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
    "first result": chat(
        said="{% if m.role != 'tool' or loop.previtem.role != 'tool' %}" + SAID + "{% endif %}"
    ),
}


def said(role, content):
    return {"role": role, "content": content}


def called(*arguments, content=""):
    calls = [{"id": f"c{at}", "name": "f", "arguments": one} for at, one in enumerate(arguments)]
    return said("assistant", content) | {"tool_calls": calls}


def result(at, content):
    return said("tool", content) | {"tool_call_id": f"c{at}"}


@pytest.fixture(scope="module")
def models(tiny_model):
    return {name: with_template(tiny_model, source) for name, source in TEMPLATES.items()}


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=25)
@given(st.lists(st.sampled_from(["system", "developer", "user", "answer", "calls"]), max_size=6))
def test_no_part_of_a_chat_is_lost(models, name, kinds):
    words = []

    def word():
        words.append(f"word{len(words)}.")
        return words[-1]

    messages = []
    for kind in [*kinds, "user"]:
        if kind in ("answer", "calls"):
            messages.append(said("user", word()))
        if kind == "calls":
            messages.append(called(*(json.dumps({"a": word()}) for _ in "ab"), content=word()))
            messages += [result(0, word()), result(1, word())]
        else:
            messages.append(said("assistant" if kind == "answer" else kind, word()))
    text = prompt(models[name], messages=messages)
    assert [text.count(one) for one in words] == [1] * len(words)


A, B = said("system", "A"), said("system", "B")


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("first system", [A, B, HI], "[A\n\nB](user: Hi)"),
        ("first system", [said("developer", "A"), HI], "[A](user: Hi)"),
        ("first system", [A, HI, B], "[A](user: Hi\n\nB)"),
        ("refuses system", [A, HI], "(user: A\n\nHi)"),
        ("no results", [A, B, HI, B], "(system: A)(system: B)(user: Hi)(system: B)"),
    ],
)
def test_a_chat_is_changed_no_more_than_it_must_be(models, name, messages, expected):
    assert prompt(models[name], messages=messages) == expected


def test_what_cannot_be_fitted_is_refused_by_name(models, tiny_model):
    with pytest.raises(RequestError, match=r"no place for messages\[1\], whose role is critic"):
        prompt(models["no system"], messages=[HI, said("critic", "Hi")])
    with pytest.raises(RequestError, match=r"no place for documents\[0\]"):
        prompt(models["no system"], documents=['{"text": "Six."}'])
    citing = with_template(tiny_model, "{{ documents and documents[0].text }}" + chat())
    assert prompt(citing, documents=['{"title": "Numbers", "text": "Six."}']).startswith("Six.")
    with pytest.raises(RequestError, match=r"no place for documents\[0\]"):
        prompt(citing, documents=['{"body": "Six."}'])


ITEMS = "{% for k, v in c.function.arguments|items %}{{ k }}={{ v }}{% endfor %}"


@pytest.mark.parametrize("guard", ["true", "c.function.arguments is mapping"])
@pytest.mark.parametrize("arguments", ["", " \n", "null", "[1]", "7", '{"a": '])
def test_any_arguments_reach_a_template_that_goes_through_them(tiny_model, guard, arguments):
    each = f"{{% for c in m.tool_calls %}}{{{{ c.function.name }}}}<{{% if {guard} %}}{ITEMS}"
    model = with_template(
        tiny_model, chat(said="{{ m.content }}" + each + "{% endif %}>{% endfor %}")
    )
    shown = "" if arguments.strip() in ("", "null") else f"arguments={arguments}"
    assert f"f<{shown}>" in prompt(model, messages=[HI, called(arguments), result(0, "Done.")])


HARMONY = (
    "Effort: {{ reasoning_effort|default('medium') }}.{% for m in messages %}"
    "{% if m.tool_calls %}<|channel|>commentary to=functions.{{ m.tool_calls[0].function.name }}"
    "<|message|>{{ m.tool_calls[0].function.arguments|tojson }}"
    "{% else %}({{ m.content|tojson if m.role == 'tool' else m.content }}){% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("asked", "level"), [("none", "low"), ("minimal", "low"), ("medium", "medium"), ("max", "high")]
)
def test_harmony_gets_a_level_that_it_knows(tiny_model, asked, level):
    model = with_template(tiny_model, HARMONY)
    given = {"chat_template_kwargs": json.dumps({"reasoning_effort": asked})}
    for fields in ({"reasoning_effort": asked}, given):
        assert prompt(model, **fields).startswith(f"Effort: {level}.")
    with pytest.raises(RequestError, match="chat_template_kwargs: reasoning_effort must be"):
        prompt(model, chat_template_kwargs='{"reasoning_effort": "utmost"}')


@pytest.mark.parametrize("arguments", ['{"a":"é"}', '{"a": "b'])
def test_harmony_has_results_and_arguments_as_they_came(tiny_model, arguments):
    messages = [HI, called(arguments), result(0, 'It is "lit".\n')]
    text = prompt(with_template(tiny_model, HARMONY), messages=messages)
    assert text.endswith(f'<|message|>{arguments}(It is "lit".\n)')


@pytest.mark.parametrize(
    "shown",
    [
        "{{ '=' + p.default if p.default is defined }}",
        "{{ '// ' + p.description }}",
        "{{ p.type + ' ' + p.type.upper() }}",
        "{{ ', '.join(p.enum or []) }}",
        "{{ p.properties.items()|list if p.type == 'object' }}",
        "{{ p['items'].type|tojson if p.type == 'array' }}",
        "{{ p.items()|list }}",
    ],
)
def test_any_valid_schema_is_shown(tiny_model, shown):
    model = with_template(
        tiny_model,
        "{% for t in tools %}{{ t.function.name }}("
        "{% for key, p in t.function.parameters.properties.items() %}{{ key }}" + shown + ";"
        "{% endfor %}){% endfor %}" + chat(),
    )
    schemas = [True, {}, {"type": "object"}, {"type": "array"}, {"type": ["string", "null"]}]
    schemas += [{"enum": [1, None], "default": value} for value in (1, None)]
    tools = [tool("f", {f"key{at}": one for at, one in enumerate(schemas)})]
    text = prompt(model, tools=[*tools, Tool(name="g", parameters='{"type": "object"}')])
    assert all(f"key{at}" in text for at in range(len(schemas))) and "g()" in text


def test_a_key_that_the_template_prints_as_a_tag_becomes_no_special_token(tiny_model):
    keys = "{% for key in tools[0].function.parameters %}<{{ key }}>{% endfor %}"
    model = with_template(tiny_model, keys + chat())
    fields = {"tools": [tool("f", {}, **{"|end|": 1, "|role|><|say|": 1})], "tool_name": "f"}
    assert "<|end|><|role|><|say|>" in prompt(model, **fields)
    assert max(prepared(model, **fields).submission.prompt_token_ids) < 256


def test_a_long_chat_is_fitted_as_a_short_one_is_in_three_renderings(tiny_model, monkeypatch):
    model = with_template(tiny_model, TEMPLATES["first system"])
    turn = [HI, {"role": "system", "content": "Note."}, {"role": "assistant", "content": "Yes"}]
    short = prompt(model, messages=turn)
    lengths, render = [], model.dialect.template.render
    monkeypatch.setattr(
        model.dialect.template,
        "render",
        lambda one: lengths.append(len(one.messages)) or render(one),
    )
    assert prompt(model, messages=turn * 100) == short * 100
    assert sum(length >= 200 for length in lengths) == 3


def test_a_refusal_names_the_fault_that_cannot_be_mended(tiny_model):
    late = refusing("messages[1:]|selectattr('role', 'eq', 'system')|list")
    unknown = refusing("messages[-1].role == 'critic'").replace("refused", "no critics")
    messages = [{"role": role, "content": "Hi"} for role in ("system", "system", "critic")]
    with pytest.raises(RequestError, match="no critics"):
        prompt(with_template(tiny_model, late + unknown + chat()), messages=messages)


def test_an_instruction_within_a_tool_loop_joins_a_result_and_is_no_turn_of_the_user(models):
    note = said("system", "note")
    messages = [said("user", "ask"), called("{}", "{}"), note, result(0, "a"), result(1, "b"), note]
    text = prompt(models["no system"], messages=messages)
    assert text.endswith("(tool: note\n\na)(tool: b\n\nnote)")
