"""The body of a Responses request, and the GenerateRequest that it stands for."""

import json
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

from headway.common.sampling import RANGES
from headway.router.api.bodies import Body, Empty, Int32, JsonObject
from headway.router.api.extras import BlockApiBody
from headway.router.api.history import History, Verbosity, add_guidance, forget_thoughts
from headway.router.api.http_errors import ApiError
from headway.router.api.responses.items import Item, add_items
from headway.router.api.responses.tools import ChosenTool, OfferedTools, Toolbox
from headway.v1.inference_pb2 import GenerateRequest

_LOGPROBS = "message.output_text.logprobs"
_REPEATED = (
    *("instructions", "max_output_tokens", "max_tool_calls", "parallel_tool_calls", "truncation"),
    *("background", "conversation", "previous_response_id", "prompt", "top_logprobs"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier", "user"),
)


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    description: str = ""
    strict: bool = False
    schema_: JsonObject = Field(default_factory=dict, alias="schema")

    def check(self) -> None:
        if self.type == "json_schema" and "schema_" not in self.model_fields_set:
            self.refuse("schema", "Field required")


class TextOptions(Body):
    format: TextFormat = TextFormat(type="text")
    verbosity: Verbosity = "medium"


class ReasoningOptions(Body):
    effort: str = ""
    summary: str = Field(default="", description="Any: the whole thought comes as the summary.")
    generate_summary: str = Field(default="", description="The old name of summary.")
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"
    experimental: None = None


class ResponsesRequest(BlockApiBody):
    input: str | Annotated[list[Item], Field(max_length=16_384, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: Int32 | None = None
    stream: bool = False
    tools: OfferedTools = Field(default=[])
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    # These need stored state, or would change the result, and are not supported.
    background: Literal[False] = False
    background_options: None = None
    context_management: Empty | None = None
    conversation: None = None
    enable_response_messages: Literal[False] = False
    moderation: None = None
    previous_input_messages: None = None
    previous_response_id: None = None
    prompt: None = None
    truncation: Literal["disabled"] = "disabled"
    # These have no bearing on the result.
    access_programs: JsonObject | None = None
    client_metadata: JsonObject | None = None
    image: JsonObject | None = None
    include: list[str] | None = None
    max_tool_calls: Int32 | None = Field(None, description="It limits only hosted tools.")
    metadata: JsonObject | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: JsonObject | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None
    storage_routing: JsonObject | None = None
    store: bool | None = None
    stream_options: JsonObject | None = None

    @property
    def items(self) -> list[Item]:
        return (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, (tool for item in self.items for tool in item.tools))


def to_request(body: ResponsesRequest) -> GenerateRequest:
    if _LOGPROBS in (body.include or ()):
        message = f"include: {_LOGPROBS} is not supported"
        raise ApiError(400, message, "unsupported_value", "include")
    format = body.text.format
    fields = body.request_fields() | body.toolbox.choice_fields(body.tool_choice)
    if format.type == "json_object":
        fields["json_object"] = True
    elif format.type == "json_schema":
        fields["json_schema"] = json.dumps(format.schema_)
    history = History()
    if body.instructions:
        history.add_text("system", body.instructions)
    add_items(history, body.items)
    messages = history.messages()
    if body.reasoning.context == "current_turn":
        forget_thoughts(messages, kept_turns=int(bool(messages) and messages[-1].role != "user"))
    add_guidance(messages, body.text.verbosity, format.description)
    return GenerateRequest(
        request_id=f"resp_{secrets.token_hex(12)}",
        messages=messages,
        max_tokens=body.max_output_tokens,
        tools=body.toolbox.functions,
        single_tool_call=not body.parallel_tool_calls,
        lenient_schema=not format.strict,
        reasoning_effort=body.reasoning.effort or body.reasoning_effort,
        chat_template_kwargs=json.dumps(body.chat_template_kwargs or {}),
        **fields,
    )


def settings(body: ResponsesRequest, defaults: Mapping[str, float]) -> JsonObject:
    """What a response repeats of its request. `defaults` are the model's sampling parameters."""
    found: JsonObject = {name: getattr(body, name) for name in _REPEATED}
    for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty"):
        given = getattr(body, name)
        found[name] = defaults.get(name, RANGES[name].default) if given is None else given
    choice = body.tool_choice
    return found | {
        "metadata": body.metadata or {},
        "reasoning": {"effort": body.reasoning_effort or None, "summary": None}
        | _as_sent(body.reasoning),
        "text": {"format": _as_sent(body.text.format), "verbosity": body.text.verbosity},
        "tool_choice": choice if isinstance(choice, str) else _as_sent(choice),
        "tools": [_tool(_as_sent(tool)) for tool in body.tools if not tool.is_passed_over],
        "service_tier": "default",
        "store": False,
    }


def _as_sent(part: Body) -> JsonObject:
    return part.model_dump(by_alias=True, exclude_unset=True)


def _tool(sent: JsonObject) -> JsonObject:
    if sent["type"] != "function":
        return sent
    return {"description": None, "parameters": None, "strict": False} | sent
