"""Constraints on real vocabularies: SmolLM2's is a multiple of 32, and Granite's has <filename>."""

import json
import re

import pytest

from headway import RequestError
from headway.common.model.model_files import DEFAULT_MODEL
from headway.v1.common_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from tests.support.tools import TOOLS

pytestmark = [pytest.mark.model, pytest.mark.timeout(900)]


def ask(text):
    return [{"role": "user", "content": text}]


def test_smollm2_serves_json_mode_a_regex_and_a_forced_tool_call(cluster):
    flags = ("--ranks", 1, "--kv-blocks", 64)
    front = cluster.serve("HuggingFaceTB/SmolLM2-135M-Instruct", *flags).wait_ready()
    options = {"temperature": 0, "max_tokens": 200}

    question = ask('Give the capital of France as JSON, with the one key "capital".')
    response = front.client.complete(question, json_object=True, **options)
    assert response.finish_reason == FINISH_REASON_STOP
    assert isinstance(json.loads(response.text), dict)

    pattern = r"The capital of France is [A-Z][a-z]+\."
    response = front.client.complete(ask("What is France's capital?"), regex=pattern, **options)
    assert re.fullmatch(pattern, response.text) and "Paris" in response.text

    question = ask("What is the weather in Oslo?")
    response = front.client.complete(question, tools=TOOLS, tool_name="weather", **options)
    [call] = response.tool_calls
    assert (response.finish_reason, call.name) == (FINISH_REASON_TOOL_CALLS, "weather")
    assert json.loads(call.arguments) in [{"city": "Oslo", "metric": m} for m in (True, False)]

    response = front.client.complete(ask("Hi"), choice=["cat <filename><|im_end|>"], **options)
    assert response.text == "cat <filename><|im_end|>"
    assert "WARNING" not in front.service.output


def test_a_regex_that_hits_the_work_limit_fails_only_its_own_request(cluster):
    front = cluster.serve(DEFAULT_MODEL, "--ranks", 1, "--kv-blocks", 64).wait_ready()
    costly = {"regex": r"(\w+\s?){1,60}", "seed": 1}
    with pytest.raises(RequestError, match=r"INVALID_ARGUMENT.*too much work"):
        front.client.complete("Words:", temperature=100, max_tokens=200, **costly)
    assert front.client.complete("The capital of France is", max_tokens=2, **costly).text
    assert front.client.complete(ask("Hi"), choice=["cat <filename>"]).text == "cat <filename>"
