"""What a request says reaches the model, and the reply has what the published types require."""

import json
import re

import pytest
from anthropic import types as anthropic
from openai.types import Model
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support import agents, cases, sentencepiece, thinker, tiny
from tests.support.thinker import LAMP

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
NOTE = 'a "b"\nc'
CALLS = {
    "note": {"input": NOTE},
    "apply_patch": {"input": agents.PATCH},
    "lamp": {"room": "hall"},
    "tool_search": {"query": "lamp"},
}
SPELT = {
    name: f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    for name, arguments in CALLS.items()
}
SAYINGS = {"opener": "<think>", "closer": "</think>", "two": SPELT["note"] + SPELT["lamp"]} | SPELT
IDS = {name: tiny.VOCAB + at for at, name in enumerate(SAYINGS)}
EVENTS = {
    RESPONSES: TypeAdapter(ResponseStreamEvent),
    MESSAGES: TypeAdapter(anthropic.RawMessageStreamEvent),
}
WHOLE = {CHAT: ChatCompletion, RESPONSES: Response, MESSAGES: anthropic.Message}
NO_THOUGHT = {"reasoning_effort": "none", "temperature": 0}


@pytest.fixture(scope="module")
def front(shared_cluster, tmp_path_factory):
    changes = cases.with_tokens(plain=SAYINGS.values()) | {"chat_template.jinja": thinker.TEMPLATE}
    model = cases.write(tmp_path_factory.mktemp("agent"), changes)
    return shared_cluster.serve(model, "--ranks", 1).wait_ready()


def post(front, path, **body):
    reply = front.post(path, body)
    assert reply.status_code == 200, reply.text
    if path in WHOLE:
        WHOLE[path].model_validate(reply.json())
    return reply.json()


def events(front, path, **body):
    reply = front.post(path, body | {"stream": True})
    assert reply.status_code == 200, reply.text
    found = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    for event in found if path in EVENTS else ():
        EVENTS[path].validate_python(event)
    return found


def saying(name, path):
    fields = cases.saying(IDS[name]) | NO_THOUGHT
    return fields | ({"max_output_tokens": fields.pop("max_tokens")} if path == RESPONSES else {})


def prompt_tokens(front, path, **body):
    usage = post(front, path, max_tokens=1, max_output_tokens=1, **body)["usage"]
    cached = usage.get("cache_read_input_tokens", 0)
    return usage["prompt_tokens" if path == CHAT else "input_tokens"] + cached


def named(name, kind="function", **fields):
    return {"type": kind, kind: {"name": name} | fields}


def chat_calls(front, **body):
    """Whole, and then streamed."""
    whole = post(front, CHAT, messages=HI, **body)["choices"][0]["message"].get("tool_calls", [])
    streamed = {}
    for chunk in events(front, CHAT, messages=HI, **body):
        for delta in chunk["choices"][0]["delta"].get("tool_calls", []):
            if (index := delta.pop("index")) in streamed:
                streamed[index]["function"]["arguments"] += delta["function"]["arguments"]
            else:
                streamed[index] = delta
    assert list(streamed) == list(range(len(whole)))
    whole, streamed = ([call | {"id": ""} for call in one] for one in (whole, streamed.values()))
    assert streamed == whole
    return whole


def test_only_an_allowed_tool_is_called(front):
    fields = NO_THOUGHT | {"logit_bias": {ord("l"): 50}, "parallel_tool_calls": False}
    tools = [named(name, parameters=LAMP) for name in ("lamp", "door")]
    allowed = {"mode": "required", "tools": [named("door")]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    [call] = chat_calls(front, tools=tools, tool_choice=choice, max_tokens=200, **fields)
    assert call["function"]["name"] == "door"

    tools = [{"type": "function"} | tool["function"] for tool in tools]
    tools = [
        tools[0],
        {"type": "namespace", "name": "house", "description": "", "tools": tools[1:]},
    ]
    allowed["tools"] = [{"type": "function", "name": "door"}, {"type": "web_search"}]
    fields |= {"tool_choice": {"type": "allowed_tools"} | allowed, "max_output_tokens": 200}
    [call] = post(front, RESPONSES, input="Hi", tools=tools, **fields)["output"]
    assert (call["namespace"], call["name"]) == ("house", "door")


@pytest.mark.parametrize(("allowed", "calls"), [(["lamp"], 1), (["door"], 0), ([], 0)])
def test_a_model_that_may_choose_calls_only_an_allowed_tool(front, allowed, calls):
    tools = [named(name, parameters=LAMP) for name in ("lamp", "door")]
    allowed = {"mode": "auto", "tools": list(map(named, allowed))}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    assert len(chat_calls(front, tools=tools, tool_choice=choice, **saying("lamp", CHAT))) == calls


def test_a_custom_tool_is_called_with_plain_text_in_a_chat(front):
    tools = [named("note", "custom"), named("lamp", parameters=LAMP)]
    note, lamp = chat_calls(front, tools=tools, **saying("two", CHAT))
    assert note == {"id": ""} | named("note", "custom", input=NOTE)
    assert lamp["function"]["name"] == "lamp"

    def size(call):
        messages = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}]
        return prompt_tokens(front, CHAT, messages=messages)

    assert size(note) == size(named("note", arguments=json.dumps(CALLS["note"])))


def test_a_custom_tool_is_called_with_plain_text_in_responses(front):
    tools = [{"type": "custom", "name": "note"}, {"type": "function", "name": "lamp"}]
    body = saying("two", RESPONSES) | {"input": "Hi", "tools": tools}
    note, lamp = post(front, RESPONSES, **body)["output"]
    assert (note["type"], note["name"], note["input"]) == ("custom_tool_call", "note", NOTE)
    assert lamp["type"] == "function_call"
    added, delta, done, last = [
        e for e in events(front, RESPONSES, **body) if e.get("output_index") == 0
    ]
    assert (added["item"]["input"], last["item"]["input"]) == ("", NOTE)
    assert (delta["type"], delta["delta"]) == ("response.custom_tool_call_input.delta", NOTE)
    assert (done["type"], done["input"]) == ("response.custom_tool_call_input.done", NOTE)


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", r'"\n[0-9]{2}'), ("lark", 'start: "\\"\\n" /[0-9]/~2')]
)
def test_a_custom_tool_can_be_forced_and_follows_its_grammar(front, syntax, definition):
    grammar = {"syntax": syntax, "definition": definition}
    tool = named("pin", "custom", format={"type": "grammar", "grammar": grammar})
    [call] = chat_calls(front, tools=[tool], tool_choice=named("pin", "custom"), **NO_THOUGHT)
    choice = {"type": "custom", "name": "pin"}
    tools = [choice | {"format": {"type": "grammar"} | grammar}]
    reply = post(front, RESPONSES, input="Hi", tools=tools, tool_choice=choice, **NO_THOUGHT)
    for text in (call["custom"]["input"], reply["output"][0]["input"]):
        assert re.fullmatch(r'"\n[0-9]{2}', text)


@pytest.mark.parametrize(
    ("kind", "field"),
    [("local_shell", "action"), ("shell", "action"), ("apply_patch", "operation")],
)
def test_a_built_in_tool_that_the_client_runs_is_called_in_its_own_form(front, kind, field):
    ends = {ord('"'): 90, ord("]"): 50, ord("}"): 50}
    body = NO_THOUGHT | {
        "tools": [{"type": kind}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    body |= {"input": "Hi", "logit_bias": ends, "max_output_tokens": 200}
    [call] = post(front, RESPONSES, **body)["output"]
    items = [event["item"] for event in events(front, RESPONSES, **body) if "item" in event]
    assert [(item["type"], item[field]) for item in items] == [(f"{kind}_call", call[field])] * 2


def test_what_codex_sends_works_through_a_patch_and_a_search_for_tools(front):
    reply = post(
        front, RESPONSES, **agents.CODEX | saying("apply_patch", RESPONSES) | {"reasoning": None}
    )
    assert [tool["type"] for tool in reply["tools"]] == ["function", "custom", "tool_search"]
    assert "the hosted tool 'web_search'" in front.service.output
    assert events(front, RESPONSES, **agents.CODEX, max_output_tokens=2)

    tools = [tool | {"format": None} for tool in agents.CODEX["tools"]]
    body = agents.CODEX | {"tools": tools, "reasoning": None}
    [patch] = post(front, RESPONSES, **body | saying("apply_patch", RESPONSES))["output"]
    assert patch["input"] == agents.PATCH
    [search] = post(front, RESPONSES, **body | saying("tool_search", RESPONSES))["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "lamp"})
    found = {"type": "tool_search_output", "call_id": search["call_id"], "execution": "client"}
    found["tools"] = [{"type": "function", "name": "lamp", "defer_loading": True}]
    body["input"] = [*HI, search, found]
    assert post(front, RESPONSES, **body | saying("lamp", RESPONSES))["output"][0]["name"] == "lamp"


def test_what_claude_code_sends_works(front):
    assert events(front, MESSAGES, **agents.CLAUDE_CODE | {"max_tokens": 3})


def result(**fields):
    call = {"type": "tool_use", "id": "c", "name": "lamp", "input": {}}
    given = {"type": "tool_result", "tool_use_id": "c", "content": "7"} | fields
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [given]}]
    return {"messages": [*HI, *turns]}


def items(*given):
    return {"input": [*HI, *given]}


OUTPUT = {"type": "function_call_output", "call_id": "c", "output": "7"}
PATCHED = OUTPUT | {"type": "apply_patch_call_output", "status": "completed"}
MCP = {"type": "mcp_call", "id": "c", "name": "lamp", "arguments": "{}"}
TOOL_MESSAGE = {"role": "tool", "tool_call_id": "c", "content": "7"}
SEARCH = "web_search_tool_result"


@pytest.mark.parametrize(
    ("path", "plain", "marked"),
    [
        (MESSAGES, result(), result(is_error=True)),
        (MESSAGES, result(), result(status="failed")),
        (MESSAGES, result(), result(status="running")),
        (MESSAGES, result(type="mcp_tool_result"), result(type="mcp_tool_result", is_error=True)),
        (
            MESSAGES,
            result(type=SEARCH, content={"xxxxx_code": "a"}),
            result(type=SEARCH, content={"error_code": "a"}),
        ),
        (RESPONSES, items(OUTPUT), items(OUTPUT | {"status": "incomplete"})),
        (RESPONSES, items(PATCHED), items(PATCHED | {"status": "failed"})),
        (RESPONSES, items(MCP | {"output": "7"}), items(MCP | {"error": "7"})),
        (CHAT, {"messages": [TOOL_MESSAGE]}, {"messages": [TOOL_MESSAGE | {"is_error": True}]}),
    ],
)
def test_the_model_is_told_of_a_failed_or_unfinished_call(front, path, plain, marked):
    assert prompt_tokens(front, path, **marked) > prompt_tokens(front, path, **plain)


def test_a_failed_call_over_grpc(front):
    ids = front.client.tokenize([TOOL_MESSAGE | {"is_error": True}]).token_ids
    assert "failed" in front.client.detokenize(ids)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "grpc"])
def test_a_thought_ends_at_its_budget_and_the_answer_follows(front, path):
    fields = {"logit_bias": {ord("a"): 100}, "reasoning_effort": "high", "max_tokens": 9}
    budget = {"thinking_token_budget": 5}
    if path == CHAT:
        said = post(front, CHAT, messages=HI, **fields, **budget)["choices"][0]["message"]
        found = said["reasoning"], said["content"]
    elif path == RESPONSES:
        output = post(front, path, input=HI, max_output_tokens=9, **fields, **budget)["output"]
        found = tuple(item["content"][0]["text"] for item in output)
    elif path == MESSAGES:
        thinking = {"type": "enabled", "budget_tokens": 5}
        blocks = post(front, path, messages=HI, thinking=thinking, **fields)["content"]
        found = tuple(block[block["type"]] for block in blocks)
    else:
        response = front.client.complete(HI, regex=r"b+", **fields, **budget)
        assert (response.reasoning, response.usage.reasoning_tokens) == ("aaaa", 5)
        assert response.text.startswith("b")
        return
    assert found == ("aaaa", "aaaa")


def test_an_omitted_thought_comes_back_in_its_signature(front):
    body = {"messages": HI, "max_tokens": 4, "logit_bias": {ord("a"): 100}}
    body["thinking"] = {"type": "adaptive", "display": "omitted"}
    [hidden] = post(front, MESSAGES, **body)["content"]
    assert hidden["thinking"] == ""
    deltas = [e["delta"] for e in events(front, MESSAGES, **body) if "index" in e and "delta" in e]
    assert deltas == [{"type": "signature_delta", "signature": hidden["signature"]}]

    def size(thought):
        turn = {"role": "assistant", "content": [thought]}
        return prompt_tokens(front, MESSAGES, messages=[*HI, turn, *HI])

    assert size(hidden) == size({"type": "thinking", "thinking": "aaaa"})


def test_a_response_repeats_its_requests_settings(front):
    settings = {
        "instructions": "Be brief.",
        "metadata": {"job": "seven"},
        "temperature": 0.5,
        "top_p": 0.75,
        "max_output_tokens": 2,
        "max_tool_calls": 3,
        "user": "u",
        "safety_identifier": "s",
        "prompt_cache_key": "k",
        "truncation": "disabled",
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": {}}, "verbosity": "low"},
        "tools": [
            {"type": "namespace", "name": "n", "description": "", "tools": [agents.APPLY_PATCH]}
        ],
        "tool_choice": {"type": "custom", "name": "apply_patch"},
    }
    streamed = events(front, RESPONSES, input="Hi", **settings)
    responses = [event["response"] for event in streamed if "response" in event]
    for response in (post(front, RESPONSES, input="Hi", **settings), *responses):
        assert {name: response.get(name) for name in settings} == settings
    plain = post(front, RESPONSES, input="Hi", max_output_tokens=1)
    assert [plain[name] for name in ("instructions", "metadata", "temperature")] == [None, {}, 1]


def test_the_list_of_models_suits_both_sdks(front):
    page = json.loads(front.get("/v1/models")[1])
    [card] = page["data"]
    assert Model.model_validate(card).id == anthropic.ModelInfo.model_validate(card).id
    assert page["has_more"] is False


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/v1/completions"])
def test_an_overflow_has_the_words_that_clients_look_for(front, path, stream):
    long = "far " * 3000
    body = {"messages": [{"role": "user", "content": long}], "input": long, "prompt": long}
    body |= {"prompt": None} if path == RESPONSES else {}
    reply = front.post(path, body | {"max_tokens": 1, "stream": stream})
    assert reply.status_code == 400 and "prompt is too long" in reply.json()["error"]["message"]


def chat(**message):
    return {"messages": [message]}


def blocks(**block):
    return chat(role="user", content=[block])


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, chat(role="user", text="Hi"), "messages[0].content"),
        ("/tokenize", chat(role="user", text="Hi"), "messages[0].content"),
        (CHAT, chat(role="assistant", text="Hi"), "messages[0].content"),
        (CHAT, blocks(type="text", content="Hi"), "messages[0].content[0].text"),
        (
            CHAT,
            chat(role="assistant", tool_calls=[named("a", args="{}")]),
            "messages[0].tool_calls[0].function.arguments",
        ),
        (
            CHAT,
            {"messages": [TOOL_MESSAGE, TOOL_MESSAGE | {"tool_call_id": None}]},
            "messages[1].tool_call_id",
        ),
        (CHAT, {"tools": [named("a", input_schema=LAMP)]}, "tools[0].function.parameters"),
        (CHAT, {"tools": [named("a") | {"parameters": LAMP}]}, "tools[0].parameters"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": LAMP}},
            "response_format.json_schema.schema",
        ),
        (RESPONSES, items({"role": "user", "text": "Hi"}), "input[1].content"),
        (RESPONSES, items({"content": "Hi"}), "input[1].role"),
        (
            RESPONSES,
            items({"role": "user", "content": [{"type": "input_text"}]}),
            "input[1].content[0].text",
        ),
        (RESPONSES, items(OUTPUT | {"output": None, "content": "7"}), "input[1].output"),
        (RESPONSES, items(OUTPUT | {"type": "function_call_result"}), "input[1].type"),
        (RESPONSES, items({"type": "compaction", "encrypted_content": "x"}), "input[1].type"),
        (RESPONSES, {"tools": [named("a")]}, "tools[0].name"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "tools[0].type"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "json_schema": {}}}},
            "text.format.schema",
        ),
        (MESSAGES, chat(role="user", text="Hi"), "messages[0].content"),
        (MESSAGES, blocks(type="text", content="Hi"), "messages[0].content[0].text"),
        (MESSAGES, blocks(type="input_text", text="Hi"), "messages[0].content[0].type"),
        (MESSAGES, blocks(type="tool_result", content="7"), "messages[0].content[0].tool_use_id"),
        (MESSAGES, result(content=None, output="7"), "messages[2].content[0].content"),
        (MESSAGES, {"system": [{"type": "text"}]}, "system[0].text"),
        (MESSAGES, {"tools": [{"name": "a", "parameters": LAMP}]}, "tools[0].input_schema"),
        (MESSAGES, {"tools": [{"type": "computer_20250124", "name": "a"}]}, "tools[0].type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_or_misspelt_field_is_named(front, path, body, field):
    least = {"input": "Hi", "max_output_tokens": 1} if path == RESPONSES else {"messages": HI}
    reply = front.post(path, least | {"max_tokens": 1} | body)
    assert reply.status_code == 400 and reply.json()["error"]["message"].startswith(field)


@pytest.mark.parametrize("message", [{"role": "user"}, {"role": "user", "text": "Hi"}])
def test_the_python_client_names_a_missing_content(front, message):
    with pytest.raises(ValueError, match=r"messages\[0\] has no content"):
        front.client.complete([message], max_tokens=1)


def test_offsets_and_tokens_with_a_tokenizer_that_adds_a_space(cluster, tmp_path):
    template = {"chat_template.jinja": "{% for m in messages %}Q: {{ m.content }}{% endfor %} A:"}
    model = cases.write(tmp_path, sentencepiece.changes() | template)
    front = cluster.serve(model, "--ranks", 1).wait_ready()
    says_o = {"logit_bias": {sentencepiece.SPACED_O: 100}, "max_tokens": 3}

    def offsets(**body):
        body |= says_o | {"prompt": "o o o", "logprobs": 0}
        [choice] = post(front, "/v1/completions", **body)["choices"]
        chunks = [chunk["choices"][0] for chunk in events(front, "/v1/completions", **body)]
        streamed = [offset for chunk in chunks for offset in chunk["logprobs"]["text_offset"]]
        assert streamed == choice["logprobs"]["text_offset"]
        return choice["text"], streamed

    assert offsets(echo=True) == ("o o o o o o", [0, 1, 3, 5, 7, 9])
    assert offsets(echo=True, stop=" o o o") == ("o o o", [0, 1, 3, 5, 5, 5])
    assert offsets() == (" o o o", [0, 2, 4])
    [choice] = post(front, CHAT, messages=HI, logprobs=True, **says_o)["choices"]
    tokens = [score["token"] for score in choice["logprobs"]["content"]]
    assert "".join(tokens) == choice["message"]["content"] == "o o o"
