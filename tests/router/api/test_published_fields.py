"""Every field of the SDKs' request types is honoured, refused by name, or listed with a reason.

Each field, and each of its forms, is put into an otherwise least request. It is honoured if the
GenerateRequest changes. So a newer SDK fails these tests until its new fields are dealt with.
"""

import collections.abc
import types
import typing
from functools import cache, partial

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from typing_extensions import get_type_hints, is_typeddict

from headway import RequestError
from headway.router.api.anthropic import requests as messages
from headway.router.api.bodies import validate
from headway.router.api.openai import requests as openai
from headway.router.api.openai import schema
from headway.router.api.responses import requests as responses
from headway.router.api.vllm.messages import read_request

# A name stands for a field and all within it: `name`, `parent.name`, `its type.name`,
# or `type=value` for an object.
UNCHANGING = {
    "the route or the reply acts on it": "model n best_of stream stream_options thinking.display "
    "reasoning.summary reasoning.generate_summary",
    "it is a header, or is about billing, storage or speed": "betas user_profile_id workspace_id "
    "billing_policy service_tier speed inference_geo server_timeout_minutes diagnostics store "
    "storage_routing access_programs prediction eager_input_streaming type=disabled",
    "every prefix is cached": "cache_control prompt_cache_breakpoint prompt_cache_key "
    "prompt_cache_options prompt_cache_retention",
    "it is a label": "metadata json_schema.name format.name input.id input.phase caller "
    "input.execution server_name server_label approval_request_id container_id input.environment "
    "annotations citations content.logprobs type=fallback additional_tools.role "
    "input.max_output_length",
    "a call or a message is shown as far as it got": "message.status reasoning.status "
    "function_call.status local_shell_call.status shell_call.status apply_patch_call.status "
    "tool_search_call.status",
    "it is about a thing that Headway never does": "fallbacks fallback_credit_token image "
    "max_tool_calls block_binding defer_loading async",
    "only the provider can read it": "encrypted_content type=redacted_thinking signature "
    "encrypted_stdout",
    "agents offer it whatever the task is": "type=web_search type=web_search_2025_08_26 "
    "type=web_search_preview type=web_search_preview_2025_03_11 type=image_generation "
    "type=web_search_20250305 type=web_search_20260209 type=web_search_20260318 "
    "type=tool_search_tool_bm25_20251119 type=tool_search_tool_regex_20251119",
}
KNOWN = {name for names in UNCHANGING.values() for name in names.split()}
PLAIN = {str: "x", int: 3, float: 0.5, bool: True}
OTHER = {str: "y", int: 0, bool: False}
SAMPLES = {"definition": 'start: "x"', "logit_bias": {"1": 1}}


def forms(kind):
    """The members of a union, with each literal as one."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return forms(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [form for one in arguments if one is not type(None) for form in forms(one)]
    return [typing.Literal[one] for one in arguments] if origin is typing.Literal else [kind]


@cache
def fields_of(kind):
    return get_type_hints(kind, include_extras=True)


def is_list(kind):
    origin = typing.get_origin(kind)
    return origin not in (None, dict, typing.Literal, collections.abc.Mapping)


def least(kind, name=""):
    if name in SAMPLES:
        return SAMPLES[name]
    if is_typeddict(kind):
        fields = fields_of(kind).items()
        required = [(n, hint) for n, hint in fields if typing.get_origin(hint) is typing.Required]
        value = {name: least(forms(hint)[0], name) for name, hint in required}
        value |= {"text": kind.__name__} if "text" in value else {}
        return value | ({"execution": "client"} if value.get("type") == "tool_search" else {})
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)[0]
    if is_list(kind):
        return [least(forms(typing.get_args(kind)[0])[0])]
    return PLAIN.get(kind, {"x": "x"})


class Walk:
    def __init__(self, translate):
        self.translate = translate
        self.ignored = set()
        self.seen = set()

    def outcome(self, body):
        try:
            request = self.translate(body)
        except RequestError as error:
            return error.message
        request.ClearField("request_id")
        return request

    def fields(self, kind, given, place, path):
        """`place` makes a whole body from an object of this kind."""
        if (kind, path[-2:]) in self.seen:
            return
        self.seen.add((kind, path[-2:]))
        for name, hint in fields_of(kind).items():
            names = {name, ".".join([*path[-1:], name]), f"{given.get('type', 'message')}.{name}"}
            if not KNOWN & names and name != "type":
                others = {key: value for key, value in given.items() if key != name}
                self.field(hint, others, place, (*path, name))

    def field(self, hint, others, place, path):
        def put(value):
            return place(others | {path[-1]: value})

        outcomes = [self.outcome(place(others))]
        for form in forms(hint):
            wrap = put
            members = [form]
            if is_list(form) and path[-1] not in SAMPLES:
                members = forms(typing.get_args(form)[0])
                wrap = partial(lambda put, value: put([value]), put)
            for member in members:
                outcomes += self.values(member, wrap, path, outcomes[0])
        refusals = [one for one in outcomes[1:] if isinstance(one, str)]
        if any(path[0] not in one and path[-1] not in one for one in refusals):
            self.ignored.add(f"{'.'.join(path)} is refused, but not by name: {refusals}")
        accepted = [one for one in outcomes if not isinstance(one, str)]
        if not refusals and len(accepted) > 1 and all(one == accepted[0] for one in accepted):
            self.ignored.add(f"{'.'.join(path)}, where the type is {others.get('type')}")

    def values(self, kind, put, path, without):
        value = least(kind, path[-1])
        if not is_typeddict(kind):
            more = [OTHER[kind]] if kind in OTHER and path[-1] not in SAMPLES else []
            return [self.outcome(put(one)) for one in (value, *more)]
        if f"type={value.get('type')}" in KNOWN:
            return []
        outcome = self.outcome(put(value))
        if not isinstance(outcome, str):
            if outcome == without and len(value) > 1:
                self.ignored.add(f"{'.'.join(path)} as {kind.__name__}")
            self.fields(kind, value, put, path)
        return [outcome] if outcome != without else []


def of_completions(body):
    return openai.for_completions(validate(schema.CompletionRequest, body))[0]


def of_chat(body):
    return openai.for_chat(validate(schema.ChatRequest, body))[0]


def of_responses(body):
    return responses.to_request(validate(responses.ResponsesRequest, body))


def of_messages(body):
    return messages.to_request(validate(messages.MessagesRequest, body))


HI = [{"role": "user", "content": "Hi"}]
THOUGHT = {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}]}
TURNS = [*HI, THOUGHT, *HI, THOUGHT, *HI]
ITEMS = [*HI, {"type": "reasoning", "summary": "hm"}, *HI]


@pytest.mark.parametrize(
    ("kind", "translate", "body"),
    [
        (completion_create_params.CompletionCreateParamsBase, of_completions, {"prompt": "Hi"}),
        (chat_create_params.CompletionCreateParamsBase, of_chat, {"messages": HI}),
        (response_create_params.ResponseCreateParamsBase, of_responses, {"input": ITEMS}),
        (message_create_params.MessageCreateParamsBase, of_messages, {"messages": TURNS}),
        (beta_create_params.MessageCreateParamsBase, of_messages, {"messages": TURNS}),
    ],
    ids=["completions", "chat", "responses", "messages", "beta"],
)
def test_no_published_field_is_ignored(kind, translate, body):
    walk = Walk(translate)
    walk.fields(kind, body | ({"max_tokens": 9} if translate is of_messages else {}), dict, ())
    assert not walk.ignored, "\n".join(["", *sorted(walk.ignored)])


def test_no_field_of_vllms_grpc_protocol_is_ignored():
    def with_only(field):
        value = {field.TYPE_STRING: "x", field.TYPE_MESSAGE: {}}.get(field.type, 1)
        if field.is_repeated:
            value = {1: 1} if field.name == "logit_bias" else [value]
        fields = {field.name: value}
        is_nested = field.containing_type.name == "SamplingParams"
        return vllm.GenerateRequest(**({"sampling_params": fields} if is_nested else fields))

    ignored = set()
    for field in (*vllm.GenerateRequest.DESCRIPTOR.fields, *vllm.SamplingParams.DESCRIPTOR.fields):
        outcome = Walk(read_request).outcome(with_only(field))
        if isinstance(outcome, str):
            assert field.name in outcome
        elif outcome == read_request(vllm.GenerateRequest()):
            ignored.add(field.name)
    # A gateway makes the text from the ids, and a constraint always starts at the first token.
    about_text = {"skip_special_tokens", "spaces_between_special_tokens"}
    about_text |= {"include_stop_str_in_output", "grammar_from_first_token"}
    assert ignored - about_text == {"request_id", "stream", "n", "sampling_params", "tokenized"}
