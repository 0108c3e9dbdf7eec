"""Thoughts, vLLM's extra fields and routes, and the Responses and Messages APIs."""

import json
import shutil

import pytest

from tests.support import thinker, tiny
from tests.support.cluster import HTTP
from tests.support.thinker import IDS, LAMP, saying

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
ORIGIN = "https://app.example"
LAMP_TOOL = {"name": "lamp", "description": "Lights a room."}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return thinker.write(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def front(shared_cluster, model):
    flags = ("--ranks", 1, "--allowed-origins", f'["{ORIGIN}"]', "--block-size", 4)
    return shared_cluster.serve(model, *flags).wait_ready()


def post(front, path, **body):
    reply = front.post(path, body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def events(front, path, **body):
    reply = front.post(path, body | {"stream": True})
    assert reply.status_code == 200, reply.text
    lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")]
    return list(map(json.loads, lines))


@pytest.mark.parametrize(
    ("fields", "thought", "answer"),
    [
        (saying("thought"), "hm", "Yes"),
        (saying("rest of a thought") | {"reasoning_effort": "high"}, "so", "No"),
    ],
)
def test_a_thought_goes_out_under_both_names(front, fields, thought, answer):
    whole = post(front, CHAT, messages=HI, **fields)
    [chunk] = events(front, CHAT, messages=HI, **fields)
    for said in (whole["choices"][0]["message"], chunk["choices"][0]["delta"]):
        assert (said["reasoning"], said["reasoning_content"]) == (thought, thought)
        assert said["content"] == answer
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": 1}


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_reasoning_effort_steers_the_other_apis_too(front, path):
    fields = {"logit_bias": {97: 100}, "reasoning_effort": "high", "stop": "aa", "min_tokens": 2}
    body = {"input": HI} if path == RESPONSES else {"messages": HI, "max_tokens": 9}
    reply = post(front, path, **body, **fields)
    [part] = reply["output" if path == RESPONSES else "content"]
    assert part["type"] == ("reasoning" if path == RESPONSES else "thinking")


def test_a_thought_is_counted_up_to_its_end_and_a_constraint_follows_it(front):
    options = {"reasoning_effort": "high", "regex": "[0-9]{3}", "min_tokens": 0, "seed": 1}
    response = front.client.complete(HI, logit_bias={IDS["closer"]: 4}, max_tokens=500, **options)
    assert response.text.isdigit() and len(response.text) == 3
    assert response.usage.reasoning_tokens == list(response.token_ids).index(IDS["closer"]) + 1


def test_a_call_that_is_drafted_in_a_thought_is_no_call(front):
    tools = [{"type": "function", "function": LAMP_TOOL}]
    [choice] = post(front, CHAT, messages=HI, tools=tools, **saying("draft"))["choices"]
    [call] = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"room": "hall"}
    assert "attic" in choice["message"]["reasoning"]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_a_thought_is_accepted_back_under_either_name(front, name):
    messages = [{"role": "assistant", "content": "A", name: "why"}, *HI]
    tokens = post(front, "/tokenize", messages=messages)["tokens"]
    assert "<think>why</think>A" in post(front, "/detokenize", tokens=tokens)["prompt"]
    usage = post(front, CHAT, messages=messages, max_tokens=1)["usage"]
    assert usage["prompt_tokens"] == len(tokens)


def test_the_tokenizers_routes(front):
    reply = post(front, "/tokenize", prompt="a<|end|>", return_token_strs=True)
    assert reply == {
        "count": 2,
        "max_model_len": 8192,
        "tokens": [97, tiny.END],
        "token_strs": ["a", "<|end|>"],
    }
    assert post(front, "/tokenize", prompt="", messages=None)["tokens"] == []
    long = {"messages": [HI[0] | {"content": "a" * 9000}], "max_tokens": 92}
    assert post(front, "/tokenize", truncate_prompt_tokens=-1, **long)["count"] == 8100
    assert post(front, "/tokenize", prompt="a" * 9000)["count"] == 9000
    assert front.post("/detokenize", {"tokens": [10**6]}).status_code == 400
    assert json.loads(front.get("/tokenizer_info")[1])["eos_token"] == "<|end|>"
    assert json.loads(front.get("/version")[1])["version"]


def text(front, token, **fields):
    body = {"prompt": "x", "max_tokens": 3, "logit_bias": {token: 100}} | fields
    [choice] = post(front, TEXT, **body)["choices"]
    return choice["text"], choice["finish_reason"]


@pytest.mark.parametrize(
    ("token", "fields", "expected"),
    [
        (tiny.ROLE, {}, ("", "length")),
        (tiny.ROLE, {"skip_special_tokens": False}, ("<|role|>" * 3, "length")),
        (97, {"spaces_between_special_tokens": False}, ("aaa", "length")),
        (tiny.ROLE, {"stop": "<|role|>"}, ("", "stop")),
        (tiny.ROLE, {"stop": "<|role|><|role|>"}, ("", "stop")),
        (tiny.ROLE, {"stop": "<|role|>x"}, ("", "length")),
        (97, {"stop": "aa", "include_stop_str_in_output": True}, ("aa", "stop")),
        (97, {"stop_token_ids": [97], "include_stop_str_in_output": True}, ("a", "stop")),
        (97, {"stop": "a", "min_tokens": 2}, ("aa", "stop")),
        (97, {"guided_choice": ["no"]}, ("no", "stop")),
        (97, {"guided_regex": "b[ac]"}, ("ba", "stop")),
        (97, {"guided_json": {"const": 7}}, ("7", "stop")),
        (97, {"guided_grammar": 'root ::= "b" ("a" | "c")'}, ("ba", "stop")),
        (97, {"guided_grammar": "\n" * 200_000 + 'root ::= "b"'}, ("b", "stop")),
        (97, {"guided_grammar": '?start: "c" last\n?last: "a" | "b"'}, ("ca", "stop")),
        (97, {"structured_outputs": {"grammar": 'start: "c" /[ab]/'}}, ("ca", "stop")),
    ],
)
def test_vllms_fields_shape_the_text(front, token, fields, expected):
    assert text(front, token, **fields) == expected


def test_a_grammar_that_does_not_compile_is_refused_with_the_cause(front):
    reply = front.post(TEXT, {"prompt": "x", "guided_grammar": "start: nowhere"})
    assert reply.status_code == 400 and "nowhere" in reply.json()["error"]["message"]


def test_token_ids_usage_and_scores_of_the_prompt(front):
    fields = {"max_tokens": 3, "seed": 1, "ignore_eos": True, "prompt_logprobs": 1}
    expected = front.client.complete(HI, return_prompt_token_ids=True, **fields)
    prompt, output = list(expected.prompt_token_ids), list(expected.token_ids)
    fields |= {"return_token_ids": True, "n": 2}
    chat = post(front, CHAT, messages=HI, logprobs=True, **fields)
    [plain, _] = post(front, TEXT, prompt=prompt, **fields)["choices"]
    assert plain["token_ids"] == chat["choices"][0]["token_ids"] == output
    for about in (chat, plain):
        assert about["prompt_token_ids"] == prompt
        first, *rest = about["prompt_logprobs"]
        assert first is None
        for entry, score in zip(rest, expected.prompt_logprobs, strict=True):
            assert entry[str(score.token_id)]["logprob"] == score.logprob
            assert entry[str(score.top_token_ids[0])]["rank"] == 1

    fields |= {"prompt_logprobs": None, "n": 1, "stream_options": {"continuous_usage_stats": True}}
    chunks = events(front, CHAT, messages=HI, **fields)
    assert chunks[0]["prompt_token_ids"] == prompt
    so_far = []
    for chunk in chunks:
        so_far += chunk["choices"][0]["token_ids"]
        assert chunk["usage"]["total_tokens"] == len(prompt) + len(so_far)
    assert so_far == output


def test_generated_tokens_are_counted(front):
    before = front.total("generated_tokens_total")
    text(front, 97)
    assert front.total("generated_tokens_total") == before + 3


def test_an_unknown_field_is_passed_over_and_named_once(front):
    for _ in range(2):
        assert text(front, 97, **{"brand\nnew": 1}) == ("aaa", "length")
    assert front.service.output.count(r"the unknown field 'brand\nnew'") == 1


@pytest.mark.parametrize("origin", [ORIGIN, "https://other.example"])
def test_only_an_allowed_origin_passes_a_browsers_preflight(front, reference, origin):
    asking = {"origin": origin, "access-control-request-method": "POST"}
    asking["access-control-request-headers"] = "authorization, content-type"
    allowed = [
        HTTP.options(server.url + CHAT, headers=asking).headers.get("access-control-allow-origin")
        for server in (front, reference)
    ]
    assert allowed == [origin if origin == ORIGIN else None, None]


def test_every_api_gives_the_same_text_for_a_seed(front):
    system, same = "Be brief.", {"seed": 3, "temperature": 0.8, "top_k": 50}
    same["chat_template_kwargs"] = {"enable_thinking": False}
    messages = [{"role": "system", "content": system}, *HI]
    expected = front.client.complete(messages, max_tokens=20, **same).text
    assert len(expected) > 5
    chat = post(front, CHAT, messages=messages, max_tokens=20, **same)
    assert chat["choices"][0]["message"]["content"] == expected

    body = same | {"input": "Hi", "instructions": system, "max_output_tokens": 20}
    assert post(front, RESPONSES, **body)["output"][0]["content"][0]["text"] == expected
    streamed = events(front, RESPONSES, **body)
    assert "".join(event.get("delta", "") for event in streamed) == expected
    assert [event["sequence_number"] for event in streamed] == list(range(len(streamed)))

    body = same | {"messages": HI, "system": system, "max_tokens": 20}
    assert post(front, MESSAGES, **body)["content"] == [{"type": "text", "text": expected}]
    body |= NO_NEWLINE
    deltas = [event.get("delta", {}) for event in events(front, MESSAGES, **body)]
    assert "".join(delta.get("text", "") for delta in deltas) == expected
    count = post(front, f"{MESSAGES}/count_tokens", **body)
    assert count == {"input_tokens": chat["usage"]["prompt_tokens"]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_every_api_draws_the_tokens_that_grpc_draws(front, path, stream):
    """Two of the APIs show no ids, but the prefix cache finds only the very same tokens."""
    same = {"seed": 3, "temperature": 0.8, "ignore_eos": True}
    expected = front.client.complete(HI, max_tokens=21, return_prompt_token_ids=True, **same)
    tokens = [*expected.prompt_token_ids, *expected.token_ids]
    body = {"messages": HI, "max_tokens": 21}
    if path == RESPONSES:
        body = {"input": HI, "max_output_tokens": 21}
    salt = f"{path} {stream}"
    assert front.post(path, body | same | {"stream": stream, "cache_salt": salt}).status_code == 200
    again = front.client.complete(tokens, max_tokens=1, cache_salt=salt)
    assert again.usage.cached_tokens == len(tokens) - 1 == 40  # Ten whole blocks.


def chat_turn(front, history, turn):
    tools = [{"type": "function", "function": LAMP_TOOL | {"parameters": LAMP}}]
    choice = {"type": "function", "function": {"name": "lamp"}}
    reply = post(
        front, CHAT, messages=history, tools=tools, tool_choice=choice, reasoning_effort="none"
    )
    said = reply["choices"][0]["message"]
    history += [
        said,
        {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "on"},
    ]
    return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def responses_turn(front, history, turn):
    tools = [{"type": "web_search"}, LAMP_TOOL | {"type": "function", "parameters": LAMP}]
    fields = {"tool_choice": {"type": "function", "name": "lamp"}, "reasoning": {"effort": "none"}}
    reply = post(front, RESPONSES, input=history, instructions="R", tools=tools, **fields)
    [call] = reply["output"]
    assert (reply["status"], json.loads(call["arguments"])) == ("completed", {"room": "hall"})
    history += [call, {"type": "function_call_output", "call_id": call["call_id"], "output": "on"}]
    history += [{"role": "developer", "content": [{"type": "input_text", "text": f"{turn}"}]}]
    return reply["usage"]["input_tokens"], reply["usage"]["input_tokens_details"]["cached_tokens"]


def messages_turn(front, history, turn):
    tools = [{"type": "web_search_20250305", "name": "web"}, LAMP_TOOL | {"input_schema": LAMP}]
    system = [f"x-anthropic-billing-header: cch={turn};", "M"]
    fields = {"tool_choice": {"type": "tool", "name": "lamp"}, "thinking": {"type": "disabled"}}
    fields["system"] = [{"type": "text", "text": line} for line in system]
    reply = post(front, MESSAGES, messages=history, tools=tools, max_tokens=99, **fields)
    [call] = reply["content"]
    assert (reply["stop_reason"], call["input"]) == ("tool_use", {"room": "hall"})
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "on"}
    history += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    history += [{"role": "system", "content": f"{turn}"}]
    cached = reply["usage"]["cache_read_input_tokens"]
    return reply["usage"]["input_tokens"] + cached, cached


@pytest.mark.parametrize("take_turn", [chat_turn, responses_turn, messages_turn])
def test_each_turn_of_a_tool_loop_finds_the_last_ones_prompt_cached(front, take_turn):
    history, last_prompt = list(HI), 0
    for turn in range(5):
        prompt, cached = take_turn(front, history, turn)
        assert prompt > last_prompt and cached > last_prompt - 2 - 4  # An empty thought; a block.
        last_prompt = prompt


NO_NEWLINE = {"logit_bias": {"10": -100}}  # In a call's markup it is optional.


def chat_call(front, tokens):
    tools = [{"type": "function", "function": LAMP_TOOL | {"parameters": LAMP}}]
    body = {"messages": HI, "tools": tools, "tool_choice": "required", "max_tokens": tokens}
    body |= {"parallel_tool_calls": False, "reasoning_effort": "none"} | NO_NEWLINE
    deltas = [chunk["choices"][0]["delta"] for chunk in events(front, CHAT, **body)]
    pieces = [one["function"]["arguments"] for d in deltas for one in d.get("tool_calls", [])]
    whole = post(front, CHAT, **body)["choices"][0]["message"]
    texts = "".join(delta.get("content", "") for delta in deltas), whole["content"] or ""
    return "".join(pieces), texts, len(whole.get("tool_calls", []))


def responses_call(front, tokens):
    body = {"input": HI, "tools": [LAMP_TOOL | {"type": "function", "parameters": LAMP}]}
    body |= {"tool_choice": {"type": "function", "name": "lamp"}, "reasoning": {"effort": "none"}}
    body |= NO_NEWLINE
    streamed = events(front, RESPONSES, max_output_tokens=tokens, **body)
    said = {"function_call_arguments": "", "output_text": ""}
    for event in streamed:
        if "delta" in event:
            said[event["type"].split(".")[1]] += event["delta"]
    [whole] = post(front, RESPONSES, max_output_tokens=tokens, **body)["output"]
    is_call = whole["type"] == "function_call"
    call = streamed[-1]["response"]["output"][0]
    assert call["status"] == ("completed" if is_call else "incomplete")
    texts = said["output_text"], "" if is_call else whole["content"][0]["text"]
    return said["function_call_arguments"], texts, int(is_call)


def messages_call(front, tokens):
    body = {"messages": HI, "tools": [LAMP_TOOL | {"input_schema": LAMP}], "max_tokens": tokens}
    body |= {"tool_choice": {"type": "tool", "name": "lamp"}, "thinking": {"type": "disabled"}}
    deltas = [event.get("delta", {}) for event in events(front, MESSAGES, **body)]
    [whole] = post(front, MESSAGES, **body)["content"]
    texts = "".join(delta.get("text", "") for delta in deltas), whole.get("text", "")
    arguments = "".join(delta.get("partial_json", "") for delta in deltas)
    return arguments, texts, int(whole["type"] == "tool_use")


@pytest.mark.parametrize("call", [chat_call, responses_call, messages_call])
def test_arguments_stream_and_a_call_that_is_cut_short_is_text(front, call):
    assert call(front, 99) == ('{"room": "hall"}', ("", ""), 1)
    start = '<tool_call>{"name": "lamp", "arguments": {"room": "ha'  # A token is a byte.
    # The last token ends the call's chances, so its character is only in the text.
    assert call(front, len(start)) == ('{"room": "h', (start, start), 0)


def test_the_tokenizer_and_its_template_can_come_from_another_folder(cluster, model, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "chat*"))
    other = shutil.copytree(
        model, tmp_path / "other", ignore=shutil.ignore_patterns("*config.json")
    )
    (other / "chat_template.jinja").write_text("Q: {{ messages[0].content }}", "utf-8-sig")
    front = cluster.serve(bare, "--ranks", 1, "--tokenizer", other).wait_ready()
    response = front.client.complete(HI, choice=["yes"], return_prompt_token_ids=True)
    assert (bytes(response.prompt_token_ids), response.text) == (b"Q: Hi", "yes")

    refused = cluster.start("router", model, "--tokenizer", bare)
    assert refused.exit_status() == 1
    assert refused.output.endswith(f"--tokenizer: '{bare}' has no tokenizer.json\n")


def test_a_rank_with_another_tokenizer_is_given_no_constraint(front, cluster, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    router = cluster.router(model, front.schedulers, "--tokenizer", other).wait_ready()
    assert text(router, 97) == ("bbb", "length")
    reply = router.post(TEXT, {"prompt": "x", "guided_choice": ["a"]})
    assert reply.status_code == 503 and "the same --tokenizer" in reply.text


def test_thoughts_are_blocks_and_items_of_their_own_and_come_back(front):
    thinking = {"max_tokens": 4, "seed": 1, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    [block] = post(front, MESSAGES, messages=HI, **thinking)["content"]
    fields = {"max_output_tokens": 4, "seed": 1, "reasoning": {"effort": "low"}}
    reply = post(front, RESPONSES, input="Hi", **fields)
    [item] = reply["output"]
    assert block["thinking"] == item["content"][0]["text"] != ""
    assert (reply["status"], reply["usage"]["output_tokens_details"]) == (
        "incomplete",
        {"reasoning_tokens": 4},
    )

    said = {"role": "assistant", "content": "", "reasoning": block["thinking"]}
    count = post(front, "/tokenize", messages=[*HI, said, *HI])["count"]
    again = post(front, RESPONSES, input=[*HI, item, *HI], max_output_tokens=1)
    assert again["usage"]["input_tokens"] == count
    history = [*HI, {"role": "assistant", "content": [block]}, *HI]
    assert post(front, f"{MESSAGES}/count_tokens", messages=history) == {"input_tokens": count}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (MESSAGES, {"messages": HI}, 400, "max_tokens"),
        (MESSAGES, {"messages": HI, "max_tokens": 1, "model": "other"}, 404, "is not served"),
        (
            MESSAGES,
            {"messages": [HI[0] | {"content": [{"type": "image"}]}], "max_tokens": 1},
            400,
            "image",
        ),
        (f"{MESSAGES}/batches", {}, 404, "Not Found"),
        (
            RESPONSES,
            {"input": "x", "previous_response_id": "r"},
            400,
            "previous_response_id is not",
        ),
        (
            RESPONSES,
            {"input": [{"type": "item_reference", "id": "r"}]},
            400,
            "no response is stored",
        ),
        (RESPONSES, {"input": "x" * 9000, "stream": True}, 400, "the context limit"),
    ],
)
def test_a_refusal_has_its_apis_shape(front, path, body, status, cause):
    reply = front.post(path, body)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]
    assert (reply.json().get("type") == "error") == path.startswith(MESSAGES)


def test_the_new_routes_need_the_key_and_name_the_end_of_a_stream(front, cluster, model, tmp_path):
    (tmp_path / "key").write_text("s3cret")
    flags = ("--api-key-file", tmp_path / "key", "--drain-seconds", 0)
    locked = cluster.router(model, front.schedulers, *flags).wait_ready()
    for path in (RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize"):
        assert locked.post(path, {}, headers={"x-api-key": "wrong"}).status_code == 401
    assert locked.get("/tokenizer_info")[0] == 401

    endless = {"stream": True, "temperature": 0, "messages": HI, "input": "Hi", "max_tokens": 8000}
    options = {"json": endless, "headers": {"x-api-key": "s3cret"}}
    with (
        HTTP.stream("POST", locked.url + MESSAGES, **options) as messages,
        HTTP.stream("POST", locked.url + RESPONSES, **options) as responses,
    ):
        locked.service.process.terminate()
        ends = [reply.read().decode().strip().splitlines()[-2:] for reply in (messages, responses)]
    assert [name for name, _ in ends] == ["event: error", "event: response.failed"]
    assert all("shutting down" in data for _, data in ends)
