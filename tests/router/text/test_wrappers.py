import pytest

from headway.router.text.vocabulary import Vocabulary
from tests.support import cases
from tests.support.chats import read, tool, with_template

CHAT = (
    "{{ tools|tojson }} <tool_call>{% for m in messages %}<|role|>{{ m.role }}<|say|>"
    "{% if m.role == 'assistant' %}SAID{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}"
    "<|role|>assistant<|say|>"
)
ERNIE = CHAT.replace("SAID", "<response>\n{{ m.content }}\n</response>") + "<think>"
CALL = '<tool_call>\n{"name": "door", "arguments": {}}\n</tool_call>'
DOOR = [("door", {})]


@pytest.fixture(scope="module")
def ernie(tmp_path_factory):
    changes = cases.with_tokens(special=["<response>", "</response>"], plain=["</think>"])
    changes["chat_template.jinja"] = ERNIE
    return Vocabulary(cases.write(tmp_path_factory.mktemp("ernie"), changes))


@pytest.mark.parametrize(
    ("written", "fields", "text", "calls"),
    [
        ("<response>\nYes\n</response>\n", {}, "Yes", []),
        ("Yes \n", {}, "Yes \n", []),
        ("<response>a </response> b</response>", {}, "a </response> b", []),
        ("Use <response>a</response>", {}, "Use <response>a</response>", []),
        ('<response>\n{"a": "b"}\n</response>\n', {"json_object": True}, '{"a": "b"}', []),
        ('{"a": 1}', {"json_object": True}, '{"a": 1}', []),
        ("<response>No</response>", {"choice": {"texts": ["Yes", "No"]}}, "No", []),
        *(
            (written, {"tools": [tool("door", {}, strict)]}, "Wait.", DOOR)
            for written in (
                f"<response>\nWait.\n</response>\n{CALL}",
                f"<response>Wait.{CALL}</response>",
            )
            for strict in (False, True)
        ),
    ],
)
def test_the_tags_around_an_answer_are_markup(ernie, written, fields, text, calls):
    assert read(ernie, f"hm\n</think>\n{written}", **fields) == ("hm", text, calls)


def test_tags_that_are_cut_short_or_asked_for(ernie, tiny_model):
    assert read(ernie, "</think><response>\nYe", cut=True) == ("", "Ye", [])
    asked = "<response>a</response>"
    assert read(with_template(tiny_model, ERNIE), f"</think>{asked}", regex=asked)[1] == asked


PLAIN = CHAT.replace("SAID", "{{ m.content }}")
GRANITE = "{% if thinking %}Use <think></think> and <response></response>.{% endif %}" + PLAIN
HUNYUAN = CHAT.replace("SAID", "{{ m.content.split('<answer>')[-1] }}")


@pytest.mark.parametrize(
    ("template", "fields", "written", "is_markup"),
    [
        (GRANITE, {"reasoning_effort": "low"}, "<response>Yes</response>", True),
        (GRANITE, {}, "<response>Yes</response>", False),
        (HUNYUAN, {}, "<answer>\nYes\n</answer>", True),
        (CHAT.replace("SAID", "[SAY]{{ m.content }}[/SAY]") + "[SAY]", {}, "Yes[/SAY]", True),
        (PLAIN, {}, "<response>Yes</response>", False),
    ],
    ids=range(5),
)
def test_the_template_says_which_tags(tiny_model, template, fields, written, is_markup):
    _, text, _ = read(with_template(tiny_model, template), written, **fields)
    assert text == ("Yes" if is_markup else written)
