"""What other people's clients were seen to send. tests/interop runs the clients themselves."""

import json
from itertools import product

import pytest

from tests.support import scripted, tiny
from tests.support.scripted import ANSWER, THOUGHT

RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
ASKS = {
    CHAT: {"messages": HI, "max_tokens": 20},
    RESPONSES: {"input": HI, "max_output_tokens": 20},
    MESSAGES: {"messages": HI, "max_tokens": 20},
}
SCRIPT_TOKENS = 12  # With the end token.
SKY = {
    "type": "namespace",
    "name": "sky",
    "tools": [{"type": "function", "name": "look"}],
}


@pytest.fixture(scope="module")
def front(shared_cluster, tmp_path_factory):
    model = scripted.write(tmp_path_factory.mktemp("scripted"), "sky__look")
    return shared_cluster.serve(model, "--ranks", 1, "--max-model-len", 512).wait_ready()


def post(front, path, body):
    reply = front.post(path, body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def events(front, body, path=RESPONSES):
    lines = front.post(path, body | {"stream": True}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]


@pytest.mark.parametrize("path", ASKS)
@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({}, SCRIPT_TOKENS),
        ({"ignore_eos": True, "stop": None}, 20),
        ({"min_tokens": 20}, 20),
        ({"stop": "forecast"}, 3),
        ({"stop_token_ids": [tiny.VOCAB + 2]}, 2),
        ({"logit_bias": {tiny.END: 100}, "truncate_prompt_tokens": 1, "bad_words": ["<think>"]}, 1),
    ],
)
def test_vllms_extra_fields_work_on_every_route(front, path, fields, tokens):
    usage = post(front, path, ASKS[path] | {"temperature": 0} | fields)["usage"]
    assert usage["completion_tokens" if path == CHAT else "output_tokens"] == tokens


@pytest.mark.parametrize(
    ("path", "field"),
    [
        *product(ASKS, [{"allowed_token_ids": [1]}, {"logprob_token_ids": [1]}]),
        *product(ASKS, [{"include_reasoning": False}, {"truncation_side": "right"}]),
        *product([RESPONSES, MESSAGES], [{"logprobs": True}, {"top_logprobs": 1}]),
        *product([RESPONSES, MESSAGES], [{"structured_outputs": {"regex": "a"}}, {"n": 2}]),
        *product([RESPONSES, MESSAGES], [{"continue_final_message": True}, {"prompt_logprobs": 1}]),
        (CHAT, {"best_of": 2}),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}),
    ],
)
def test_a_field_that_would_change_the_result_is_never_passed_over(front, path, field):
    reply = front.post(path, ASKS[path] | field)
    assert reply.status_code == 400 and reply.json()["error"]["message"].startswith(*field)


@pytest.mark.parametrize("is_old", [False, True])
def test_messages_takes_a_schema_under_either_name(front, is_old):
    format = {"type": "json_schema", "schema": {"const": 7}}
    fields = {"output_format": format} if is_old else {"output_config": {"format": format}}
    reply = post(front, MESSAGES, ASKS[MESSAGES] | {"temperature": 0} | fields)
    assert reply["content"][-1] == {"type": "text", "text": "7"}


def test_a_function_in_a_namespace_is_called_by_both_names_and_comes_back(front):
    ask = {"input": HI, "tools": [SKY], "temperature": 0}
    thought, call = post(front, RESPONSES, ask)["output"]
    assert (call["namespace"], call["name"]) == ("sky", "look")
    items = [event["item"] for event in events(front, ask) if "call_id" in event.get("item", {})]
    assert [(item["namespace"], item["name"]) for item in items] == [("sky", "look")] * 2

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "17"}
    reply = post(front, RESPONSES, ask | {"input": [*HI, thought, call, result]})
    assert reply["output"][0]["content"][0]["text"] == ANSWER
    flat = {
        "input": [*HI, thought, call | {"namespace": None, "name": "sky__look"}, result],
        "tools": [{"type": "function", "name": "sky__look"}],
    }
    usage = post(front, RESPONSES, flat)["usage"]
    assert usage["input_tokens"] == reply["usage"]["input_tokens"]


def test_a_long_namespace_breaks_no_request(front):
    choice = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    reply = post(front, RESPONSES, {"input": HI, "tools": [SKY | {"name": "n" * 64}]} | choice)
    assert (reply["output"][-1]["namespace"], reply["output"][-1]["name"]) == ("n" * 64, "look")


def test_a_thought_comes_as_the_summary_if_one_is_asked_for(front):
    ask = ASKS[RESPONSES] | {"reasoning": {"summary": "auto"}}
    thought, _ = post(front, RESPONSES, ask)["output"]
    assert thought["summary"] == [{"type": "summary_text", "text": THOUGHT}]
    deltas = [e for e in events(front, ask) if e["type"] == "response.reasoning_summary_text.delta"]
    assert "".join(delta["delta"] for delta in deltas) == THOUGHT
    assert {delta["summary_index"] for delta in deltas} == {0}


def test_a_thought_has_a_signature_since_clients_drop_one_that_has_none(front):
    thought, _ = post(front, MESSAGES, ASKS[MESSAGES])["content"]
    assert thought["signature"]
    streamed = [e for e in events(front, ASKS[MESSAGES], MESSAGES) if e.get("index") == 0]
    assert streamed[-2]["delta"] == {"type": "signature_delta", "signature": thought["signature"]}


@pytest.mark.parametrize("max_tokens", [500, 128_000])
def test_max_tokens_of_messages_is_cut_to_the_context(front, max_tokens):
    reply = post(front, MESSAGES, {"messages": HI, "max_tokens": max_tokens, "ignore_eos": True})
    usage = reply["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["output_tokens"] == 512
    assert reply["stop_reason"] == "max_tokens"
    over_grpc = front.client.complete(HI, max_tokens=max_tokens, clamp_max_tokens=True)
    assert over_grpc.usage.completion_tokens == SCRIPT_TOKENS
    assert front.post(CHAT, {"messages": HI, "max_tokens": max_tokens}).status_code == 400


def test_a_prompt_that_fills_the_context_is_still_refused(front):
    reply = front.post(MESSAGES, {"messages": [HI[0] | {"content": "x" * 512}], "max_tokens": 1})
    assert reply.status_code == 400 and "the context limit" in reply.text


def test_a_made_up_max_tokens_does_not_cut_the_prompt_away(front):
    body = {"messages": HI, "max_tokens": 128_000, "truncate_prompt_tokens": -1}
    assert front.post(MESSAGES, body).status_code == 400


def test_a_whole_number_may_have_a_point(front):
    reply = post(front, RESPONSES, {"input": "Hi", "max_output_tokens": 2.0, "seed": 1.0})
    assert reply["usage"]["output_tokens"] == 2
    for field in ({"max_output_tokens": 2.5}, {"seed": 2.0**53}):
        reply = front.post(RESPONSES, {"input": "Hi"} | field)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, *field)


@pytest.mark.parametrize("role", ["User", "user.", "tool"])
def test_a_role_that_responses_lacks_is_refused(front, role):
    reply = front.post(RESPONSES, {"input": [{"role": role, "content": "Hi"}]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "input[0].role")


def test_a_refusal_to_force_a_hosted_tool_names_it(front):
    tools = [{"type": "web_search_20250305", "name": "web"}]
    forced = {"tools": tools, "tool_choice": {"type": "tool", "name": "web"}}
    reply = front.post(MESSAGES, ASKS[MESSAGES] | forced)
    assert reply.status_code == 400 and "the hosted tool 'web'" in reply.text
    reply = front.post(RESPONSES, ASKS[RESPONSES] | {"tool_choice": {"type": "web_search"}})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tool_choice.type")


def test_an_answer_is_not_continued_if_the_users_turn_after_it_is_empty(front):
    empty = {"role": "user", "content": []}
    messages = [*HI, {"role": "assistant", "content": "Dear"}, empty]
    reply = post(front, MESSAGES, {"messages": messages, "max_tokens": 20})
    assert reply["content"][0].get("thinking") == THOUGHT


def test_only_the_item_that_max_output_tokens_cuts_short_is_incomplete(front):
    reply = post(front, RESPONSES, {"input": HI, "max_output_tokens": 6})
    assert [item["status"] for item in reply["output"]] == ["completed", "incomplete"]
