"""The body of a Responses request, and the GenerateRequest that it stands for."""

import json
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from headway.router.api.bodies import Body, Echoed, Int32, JsonObject, make_tool
from headway.router.api.extras import BlockApiBody
from headway.router.api.history import History
from headway.router.api.http_errors import ApiError
from headway.v1.inference_pb2 import GenerateRequest

MAX_NAME_LENGTH = 64  # Of a tool, as the model sees it.
_LOGPROBS = "message.output_text.logprobs"
_READ_ITEMS = ("message", "reasoning", "function_call", "function_call_output")

Name = Annotated[str, Field(max_length=256)]


class ItemPart(Echoed):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = ""


Content = str | Annotated[list[ItemPart], Field(fail_fast=True)]


class Item(Echoed):
    """Items of other types come from hosted tools, and are passed over."""

    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    namespace: Name = ""
    arguments: str | JsonObject = ""
    output: Content | JsonObject = ""

    @model_validator(mode="before")
    @classmethod
    def _only_the_type_of_others(cls, value: Any) -> Any:
        """Their fields have these names too, with other shapes."""
        if isinstance(value, dict) and value.get("type") not in (None, *_READ_ITEMS):
            return {"type": value["type"]}
        return value


class SingleTool(Echoed):
    """One that is no function is passed over."""

    type: str
    name: Name = ""
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False


class OfferedTool(SingleTool):
    """One of the type `namespace` holds others."""

    tools: Annotated[list[SingleTool], Field(fail_fast=True)] = Field(default=[])


class ChosenTool(Body):
    type: Literal["function"]
    name: Annotated[str, Field(min_length=1)]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    description: str = ""
    strict: bool = False
    schema_: JsonObject = Field(default_factory=dict, alias="schema")


class TextOptions(Body):
    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(Echoed):
    effort: str = ""
    summary: str = Field(default="", description="Any: the whole thought comes as the summary.")


class ResponsesRequest(BlockApiBody):
    model: str | None = None
    input: str | Annotated[list[Item], Field(max_length=16_384, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: Int32 | None = None
    stream: bool = False
    tools: Annotated[list[OfferedTool], Field(fail_fast=True)] = Field(default=[])
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: JsonObject | None = None
    # These need stored state, or would change the result, and are not supported.
    background: Literal[False] = False
    conversation: None = None
    previous_response_id: None = None
    prompt: None = None
    truncation: Literal["disabled"] = "disabled"
    # These have no bearing on the result.
    client_metadata: JsonObject | None = None
    include: list[str] | None = None
    metadata: JsonObject | None = None
    prompt_cache_key: str | None = None
    service_tier: str | None = None
    store: bool | None = None
    stream_options: JsonObject | None = None


def to_request(body: ResponsesRequest) -> GenerateRequest:
    if _LOGPROBS in (body.include or ()):
        message = f"include: {_LOGPROBS} is not supported"
        raise ApiError(400, message, "unsupported_value", "include")
    choice, format = body.tool_choice, body.text.format
    fields = body.request_fields()
    if format.type == "json_object":
        fields["json_object"] = True
    elif format.type == "json_schema":
        fields["json_schema"] = json.dumps(format.schema_)
    return GenerateRequest(
        request_id=f"resp_{secrets.token_hex(12)}",
        messages=_history(body).messages(),
        max_tokens=body.max_output_tokens,
        tools=[
            make_tool(
                _flat_name(namespace, tool.name),
                tool.description,
                tool.parameters,
                strict=tool.strict,
            )
            for namespace, tool in _functions(body)
        ],
        tool_choice=choice if isinstance(choice, str) else "required",
        tool_name="" if isinstance(choice, str) else choice.name,
        single_tool_call=not body.parallel_tool_calls,
        lenient_schema=not format.strict,
        reasoning_effort=body.reasoning.effort or body.reasoning_effort,
        chat_template_kwargs=json.dumps(body.chat_template_kwargs or {}),
        **fields,
    )


def namespaced(body: ResponsesRequest) -> dict[str, JsonObject]:
    """The fields that name a call of a function in a namespace, by the name that the model sees."""
    return {
        _flat_name(namespace, tool.name): {"name": tool.name, "namespace": namespace}
        for namespace, tool in _functions(body)
        if namespace
    }


def _functions(body: ResponsesRequest) -> Iterator[tuple[str, SingleTool]]:
    """Each with its namespace, which may be empty."""
    for offered in body.tools:
        if offered.type == "function":
            yield "", offered
        elif offered.type == "namespace":
            yield from ((offered.name, tool) for tool in offered.tools if tool.type == "function")


def _flat_name(namespace: str, name: str) -> str:
    """Chat templates know no namespaces. If it is too long, the end tells tools apart best."""
    return f"{namespace}__{name}"[-MAX_NAME_LENGTH:] if namespace else name


def _history(body: ResponsesRequest) -> History:
    history = History()
    if body.instructions:
        history.add_text("system", body.instructions)
    items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        if item.type == "item_reference" or (item.type == "message" and not item.role):
            message = f"input[{index}] must be a whole item, since no response is stored"
            raise ApiError(400, message, "unsupported_value", "input")
        if item.type == "message" and item.role:
            history.add_text(item.role, _text(item.content))
        elif item.type == "reasoning" and (thought := _text(item.content or item.summary)):
            history.add_thought(thought)
        elif item.type == "function_call":
            name = _flat_name(item.namespace, item.name)
            history.add_call(item.call_id, name, _text(item.arguments))
        elif item.type == "function_call_output":
            history.add_result(item.call_id, _text(item.output))
    return history


def _text(content: str | list[ItemPart] | JsonObject) -> str:
    if isinstance(content, list):
        return "\n".join(part.text for part in content)
    return content if isinstance(content, str) else json.dumps(content)
