"""Constraints and tool calls on a model of random weights, which follows them only if made to.

The random workload has a constrained request too, so the tests of exactness cover grammars.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from headway.v1.common_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from tests.support.tools import PLACE, TOOLS, with_template

HELLO = [{"role": "user", "content": "hi"}]


def is_place(text):
    value = json.loads(text)
    return value in [{"city": c, "metric": m} for c in ("Oslo", "Lomé") for m in (True, False)]


@pytest.mark.parametrize(
    ("options", "holds"),
    [
        ({"json_schema": PLACE}, is_place),
        (
            {"json_object": True, "logit_bias": {34: 4, 125: 6}},
            lambda t: type(json.loads(t)) is dict,
        ),
        ({"regex": r"[a-c]{3}/[0-9]\n🚌"}, re.compile(r"[a-c]{3}/[0-9]\n🚌").fullmatch),
        ({"choice": ['a "b"', "한\\", ""]}, {'a "b"', "한\\", ""}.__contains__),
    ],
    ids=["schema", "object", "regex", "choice"],
)
def test_the_output_follows_its_constraint_and_then_ends(reference, options, holds):
    responses = [reference.client.complete("x", seed=s, temperature=3, **options) for s in range(8)]
    assert all(holds(r.text) and r.finish_reason == FINISH_REASON_STOP for r in responses)
    assert len({response.text for response in responses}) > 1


def test_a_constraint_leaves_log_probabilities_the_models_own(reference):
    options = {"max_tokens": 1, "logprobs": 3, "prompt_logprobs": 1}
    free = reference.client.complete("hello", **options)
    held = reference.client.complete("hello", choice=["Q"], **options)
    assert (held.text, held.prompt_logprobs) == ("Q", free.prompt_logprobs)
    assert held.logprobs[0].top_logprobs == free.logprobs[0].top_logprobs


def test_steps_go_on_while_a_grammar_compiles(reference):
    fields = {f"k{i}": {"type": "string", "pattern": f"^a{{{i % 90}}}b.*{i}$"} for i in range(2000)}
    reference.wait_idle()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(
            reference.client.complete, "x", json_schema={"properties": fields}, max_tokens=1
        )
        overtook = 0
        while not slow.done():
            compiling = reference.total("requests_waiting")
            reference.client.complete("y", max_tokens=1)
            overtook += bool(compiling and reference.total("requests_waiting"))
    assert slow.result().token_ids and overtook


def test_a_required_or_named_tool_is_called_over_grpc_and_http(
    cluster, reference, tiny_model, tmp_path
):
    model = with_template(tiny_model, tmp_path / "hermes", "hermes")
    front = cluster.router(model, reference.schedulers).wait_ready()
    options = {"tools": TOOLS, "temperature": 5, "logit_bias": {ord("]"): 8}}
    responses = [
        front.client.complete(HELLO, tool_choice="required", seed=s, **options) for s in range(8)
    ]
    assert {(r.text, r.finish_reason) for r in responses} == {("", FINISH_REASON_TOOL_CALLS)}
    calls = [call for response in responses for call in response.tool_calls]
    assert {call.name for call in calls} == {"weather", "now"}
    assert all(is_place(c.arguments) if c.name == "weather" else c.arguments == "{}" for c in calls)

    body = {
        "messages": HELLO,
        "seed": 1,
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": PLACE}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    }
    [choice] = front.post("/v1/chat/completions", body).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    [call] = choice["message"]["tool_calls"]
    assert is_place(call["function"]["arguments"])
    streamed = front.post("/v1/chat/completions", body | {"stream": True}).text
    chunks = [json.loads(line[6:]) for line in streamed.splitlines() if line.startswith("data: {")]
    pieces = [
        one["function"] for c in chunks for one in c["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert pieces[0]["name"] == "weather"
    assert "".join(piece["arguments"] for piece in pieces) == call["function"]["arguments"]


def test_a_schema_that_does_not_compile_is_held_to_its_outline_if_it_is_lenient(reference):
    chain = {"type": "object", "properties": {"next": {"$ref": "#", "required": []}}}
    schema = chain | {"additionalProperties": False}
    response = reference.client.complete("x", json_schema=schema, lenient_schema=True, seed=1)
    assert re.fullmatch(r'(\{"next": )*\{\}\}*', response.text)
