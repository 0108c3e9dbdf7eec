"""Every API passes on the end user that a request names."""

import itertools

from headway import client
from headway.router.api.anthropic import requests as messages
from headway.router.api.bodies import validate
from headway.router.api.openai import requests as openai
from headway.router.api.openai import schema
from headway.router.api.responses import requests as responses

HI = [{"role": "user", "content": "Hi"}]


def users(**fields):
    """In completions, chat, Responses and Messages."""
    return [
        openai.for_completions(validate(schema.CompletionRequest, {"prompt": "a"} | fields))[
            0
        ].user,
        openai.for_chat(validate(schema.ChatRequest, {"messages": HI} | fields))[0].user,
        responses.to_request(validate(responses.ResponsesRequest, {"input": "a"} | fields)).user,
        messages.to_request(validate(messages.CountTokensRequest, {"messages": HI} | fields)).user,
    ]


def test_one_name_is_the_same_user_in_every_api():
    assert users(user="u1") == users(safety_identifier="u1") == ["u1"] * 4
    assert users(metadata={"user_id": "u1"})[3] == "u1"
    assert client._request("a", {"user": "u1"}).user == "u1"
    assert users() == users(user="") == users(prompt_cache_key="u1") == [""] * 4


def test_requests_that_differ_in_either_name_are_different_users():
    names = ["a", "b", "ab", "a,b", '["a", "b"]', '["a"]']
    asked = [{"user": name} for name in names]
    asked += [{"user": a, "safety_identifier": b} for a, b in itertools.product(names, names)]
    for of_one_api in zip(*(users(**fields) for fields in asked), strict=True):
        assert len(set(of_one_api)) == len(asked)
