"""Forms that clients send, and what the model is then given."""

import json

import pytest

from headway.router.api.anthropic import requests as anthropic
from headway.router.api.bodies import validate
from headway.router.api.openai.requests import for_chat
from headway.router.api.openai.schema import ChatRequest

HI = {"role": "user", "content": "Hi"}


def chat(*messages, **fields):
    return for_chat(validate(ChatRequest, {"messages": [*messages], **fields}))[0]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant"},
        {"role": "assistant", "content": None, "annotations": []},
        {"role": "tool", "content": None, "tool_call_id": "a"},
    ],
)
def test_an_empty_reply_or_result_may_be_sent_back(message):
    assert chat(HI, message).messages[1].content == ""


def test_cache_control_is_not_taken_for_misspelt_parameters():
    function = {"name": "bell", "cache_control": {"type": "ephemeral"}}
    assert chat(HI, tools=[{"type": "function", "function": function}]).tools[0].name == "bell"


def test_guidance_leaves_room_for_the_templates_own_system_message():
    [message] = chat(HI, verbosity="low").messages
    assert (message.role, message.content) == ("user", "Hi\nKeep your answers brief.")
    system, user = chat({"role": "system", "content": "Be kind."}, HI, verbosity="low").messages
    assert "brief" in system.content and user.content == "Hi"


def test_earlier_arguments_are_not_escaped():
    use = {"type": "tool_use", "id": "a", "name": "lamp", "input": {"room": "客厅"}}
    body = {"max_tokens": 1, "messages": [HI, {"role": "assistant", "content": [use]}, HI]}
    request = anthropic.to_request(validate(anthropic.MessagesRequest, body))
    custom = {"id": "a", "type": "custom", "custom": {"name": "note", "input": "客厅"}}
    for one in (request, chat(HI, {"role": "assistant", "tool_calls": [custom]})):
        arguments = one.messages[1].tool_calls[0].arguments
        assert "客厅" in arguments and json.loads(arguments)
