"""OpenAI's routes give what gRPC gives."""

import json
import socket

import httpx
import pytest

from headway.common.network.rpc import PUBLIC_MESSAGE_BYTES
from headway.router.api.http_server import MAX_HEAD_BYTES
from tests.support import tiny
from tests.support.cluster import PATIENCE
from tests.support.tiny import SPECIAL

PLAIN = {"max_tokens": 12, "seed": 5, "temperature": 2, "ignore_eos": True}
HELLO = [{"role": "user", "content": "hi"}]
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


def events(response):
    assert response.headers["content-type"] == "text/event-stream"
    *chunks, done, end = (part.removeprefix("data: ") for part in response.text.split("\n\n"))
    assert (done, end) == ("[DONE]", "")
    return list(map(json.loads, chunks))


def test_models(reference, tiny_model):
    [card] = json.loads(reference.get("/v1/models")[1])["data"]
    assert (card["id"], card["max_model_len"]) == (str(tiny_model), 8192)
    assert json.loads(reference.get(f"/v1/models/{tiny_model}")[1]) == card
    assert reference.get("/v1/models/gpt")[0] == 404
    assert "error" in json.loads(reference.get("/v1/nothing")[1])


@pytest.mark.parametrize("prompts", [["a" * 70, "b"], [[97] * 70, [98]]])
def test_n_completions_of_a_list_of_prompts_streamed_and_not(reference, prompts):
    expected = [
        reference.client.complete(prompt, **PLAIN | {"seed": 5 + sample}).text
        for prompt in prompts
        for sample in range(3)
    ]
    body = PLAIN | {"prompt": prompts, "n": 3}
    whole = reference.post(TEXT, body).json()
    assert [(c["index"], c["text"]) for c in whole["choices"]] == list(enumerate(expected))
    assert whole["usage"]["prompt_tokens"] == 71 and whole["usage"]["total_tokens"] == 71 + 72

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(reference.post(TEXT, body | streaming))
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    for index, text in enumerate(expected):
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert "".join(c["text"] for c in own) == text
        assert [c["finish_reason"] for c in own] == [None] * (len(own) - 1) + ["length"]


def test_echo_with_log_probabilities(reference):
    expected = reference.client.complete("hé!", logprobs=2, prompt_logprobs=2, **PLAIN)
    body = PLAIN | {"prompt": list("hé!".encode()), "echo": True, "logprobs": 2}
    [choice] = reference.post(TEXT, body).json()["choices"]
    scores, wanted = choice["logprobs"], [*expected.prompt_logprobs, *expected.logprobs]
    assert choice["text"] == "hé!" + expected.text
    assert scores["token_logprobs"] == [None, *(score.logprob for score in wanted)]
    assert scores["tokens"][:4] == ["h", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert scores["text_offset"][:5] == [0, 1, 1, 2, 3]
    assert max(scores["top_logprobs"][1].values()) == wanted[0].top_logprobs[0]
    chunks = [
        c["choices"][0]["logprobs"] for c in events(reference.post(TEXT, body | {"stream": True}))
    ]
    assert {key: [item for c in chunks for item in c[key]] for key in scores} == scores

    scored = reference.post(TEXT, body | {"max_tokens": 0}).json()
    assert (scored["choices"][0]["text"], scored["usage"]["completion_tokens"]) == ("hé!", 0)
    assert scored["choices"][0]["logprobs"]["token_logprobs"] == scores["token_logprobs"][:4]


def test_chat_with_content_parts_nulls_and_log_probabilities(reference):
    messages = [{"role": "system", "content": "be\nbrief"}, *HELLO]
    expected = reference.client.complete(messages, logprobs=1, **PLAIN | {"max_tokens": 7})
    parts = [{"type": "text", "text": "be"}, {"type": "text", "text": "brief"}]
    body = PLAIN | {"messages": [{"role": "developer", "content": parts, "name": None}, *HELLO]}
    body |= {"max_completion_tokens": 7, "logprobs": True, "top_logprobs": 1, "user": "me"}
    body |= dict.fromkeys(["n", "stop", "tools", "top_p", "stream", "audio", "never_heard_of"])
    [choice] = reference.post(CHAT, body).json()["choices"]
    assert choice["message"] == {"role": "assistant", "content": expected.text, "refusal": None}
    scores = choice["logprobs"]["content"]
    assert [s["logprob"] for s in scores] == [s.logprob for s in expected.logprobs]
    spelt = [[t] if t < 256 else list(SPECIAL[t - 256].encode()) for t in expected.token_ids]
    assert [s["bytes"] for s in scores] == spelt

    deltas = [c["choices"][0] for c in events(reference.post(CHAT, body | {"stream": True}))]
    assert deltas[0]["delta"]["role"] == "assistant"
    assert "".join(d["delta"].get("content", "") for d in deltas) == expected.text
    assert [score for d in deltas for score in d["logprobs"]["content"]] == scores


def test_defaults_and_the_fields_beyond_openais(reference):
    assert (
        reference.post(TEXT, {"prompt": "x", "ignore_eos": True}).json()["usage"][
            "completion_tokens"
        ]
        == 16
    )
    extra = {"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.5, "seed": -(2**63), "priority": 3}
    [choice] = reference.post(
        TEXT, PLAIN | extra | {"prompt": "x", "logit_bias": {"97": 4}}
    ).json()["choices"]
    assert (
        choice["text"] == reference.client.complete("x", logit_bias={97: 4}, **PLAIN | extra).text
    )
    greedy = reference.post(TEXT, PLAIN | {"prompt": "x", "top_p": 0}).json()["choices"][0]["text"]
    assert greedy == reference.client.complete("x", **PLAIN | {"temperature": 0}).text
    body = {"prompt": "x", "structured_outputs": {"choice": ["yes"]}, "top_k": 10**12}
    assert reference.post(TEXT, body).json()["choices"][0]["text"] == "yes"


@pytest.mark.parametrize(
    ("path", "fields", "status", "code", "cause"),
    [
        (TEXT, {"model": "gpt"}, 404, "model_not_found", "--served-model-name"),
        (TEXT, {"suffix": "x"}, 400, "invalid_value", "suffix"),
        (TEXT, {"best_of": 3}, 400, "unsupported_value", "best_of"),
        (TEXT, {"allowed_token_ids": [3]}, 400, "unsupported_parameter", "allowed_token_ids is"),
        (TEXT, {"prompt": []}, 400, None, "the prompt is empty"),
        (TEXT, {"prompt": ["a", ""], "stream": True}, 400, None, "the prompt is empty"),
        (TEXT, {"prompt": [1, "a"]}, 400, "invalid_value", "prompt["),
        (TEXT, {"prompt": [2**40]}, 400, "invalid_value", "prompt[0]"),
        (TEXT, {"max_tokens": 0}, 400, None, "max_tokens is 0"),
        (TEXT, {"max_tokens": "5"}, 400, "invalid_value", "max_tokens"),
        (TEXT, {"max_tokens": 8192, "stream": True}, 400, "context_length_exceeded", "8192"),
        (TEXT, {"prompt": "x" * 4_000_000}, 400, "context_length_exceeded", "has over 327"),
        (TEXT, {"prompt": [1] * 600_000}, 400, None, "over 524288 commas"),
        (TEXT, {"prompt": ["x"] * 99, "stop": ["y" * 99_999]}, 400, None, "once for each prompt"),
        (TEXT, {"n": 0}, 400, None, "1 to 128 completions"),
        (TEXT, {"n": 65, "prompt": ["a", "b"]}, 400, None, "1 to 128 completions"),
        (TEXT, {"temperature": 1e300}, 400, None, "temperature is inf"),
        (TEXT, {"logit_bias": {"a": 1}}, 400, "invalid_value", "logit_bias"),
        (CHAT, {"messages": []}, 400, "invalid_value", "messages"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "invalid_value",
            "messages[0].content[0].type",
        ),
        (CHAT, {"functions": []}, 400, "unsupported_parameter", "functions"),
        (CHAT, {"top_logprobs": 2}, 400, None, "needs logprobs"),
        (CHAT, {"response_format": {"type": "json_schema"}}, 400, None, "lacks its json_schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_openais_shape(reference, path, fields, status, code, cause):
    response = reference.post(
        path, ({"prompt": "x"} if path == TEXT else {"messages": HELLO}) | fields
    )
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (
        status,
        code,
        "invalid_request_error",
    )
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (lambda: b"", 400, "not JSON"),
        (lambda: b'{"prompt": "\xff"}', 400, "not JSON"),
        (lambda: b'{"prompt": "\\ud800"}', 400, "not JSON"),
        (lambda: b'{"prompt": "x", "top_p": NaN}', 400, "not JSON"),
        (lambda: b"[" * 100_000, 400, "nested more than 64"),
        (lambda: b" " * (PUBLIC_MESSAGE_BYTES + 1), 413, "larger than"),
        (lambda: iter([b" " * (1 << 20)] * 5), 413, "larger than"),
    ],
)
def test_a_body_that_cannot_be_read(reference, content, status, cause):
    response = reference.post(TEXT, None, content=content(), headers={"connection": "keep-alive"})
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_headers_without_end_are_refused(reference):
    with socket.create_connection(("127.0.0.1", httpx.URL(reference.url).port), PATIENCE) as link:
        link.sendall(b"GET /health HTTP/1.1\r\nx: " + b"y" * MAX_HEAD_BYTES)
        assert link.recv(4096).startswith(b"HTTP/1.1 400")


def test_a_client_that_leaves_a_stream_cancels_all_its_choices(reference):
    reference.wait_idle()
    steps, body = (
        reference.total("steps_total"),
        PLAIN | {"max_tokens": 4000, "n": 3, "stream": True},
    )
    with httpx.stream(
        "POST", reference.url + TEXT, json=body | {"prompt": "x"}, timeout=PATIENCE, trust_env=False
    ) as response:
        next(response.iter_lines())
    reference.wait_idle()
    assert reference.total("steps_total") - steps < 4000


def test_the_system_fingerprint_is_that_of_grpc_and_follows_the_weights(
    reference, cluster, tmp_path
):
    body = {"prompt": "x", "max_tokens": 3, "n": 2}
    expected = reference.client.complete("x", max_tokens=3).system_fingerprint
    assert reference.post("/v1/completions", body).json()["system_fingerprint"] == expected
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *events, _ = reference.post("/v1/completions", body).text.strip().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert {chunk["system_fingerprint"] for chunk in chunks} == {expected}

    other = cluster.serve(tiny.write(tmp_path / "other", seed=1), "--ranks", 1).wait_ready()
    assert other.client.complete("x", max_tokens=3).system_fingerprint not in ("", expected)
