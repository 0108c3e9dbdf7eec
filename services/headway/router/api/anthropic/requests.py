"""The body of a Messages request, and the GenerateRequest that it stands for."""

import json
import secrets
from typing import Annotated, Any, Literal

from pydantic import Field

from headway.router.api.bodies import Body, Echoed, Int32, JsonObject, Texts, make_tool
from headway.router.api.extras import BlockApiBody
from headway.router.api.history import History
from headway.router.api.http_errors import ApiError
from headway.v1.inference_pb2 import ChatMessage, GenerateRequest

_UNSUPPORTED_BLOCKS = ("image", "document", "search_result", "container_upload")


class Part(Echoed):
    type: str
    text: str = ""


class ContentBlock(Part):
    """Blocks of other types come from hosted tools, and are passed over."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: JsonObject = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | Annotated[list[Part], Field(fail_fast=True)] | JsonObject = ""


class Turn(Echoed):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[ContentBlock], Field(fail_fast=True)]


class ToolDefinition(Echoed):
    """One of another type is a hosted tool, and is passed over."""

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: JsonObject | None = None
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Echoed):
    type: str


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: str = ""
    format: OutputFormat | None = None


class Metadata(Body):
    user_id: str | None = None


class CountTokensRequest(BlockApiBody):
    model: str | None = None
    messages: Annotated[list[Turn], Field(min_length=1, max_length=4096, fail_fast=True)]
    system: str | Annotated[list[Part], Field(fail_fast=True)] = ""
    tools: Annotated[list[ToolDefinition], Field(fail_fast=True)] = Field(default=[])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="output_config.format's old name.")
    chat_template_kwargs: JsonObject | None = None
    metadata: Metadata = Metadata()
    # These have no bearing on the result.
    cache_control: JsonObject | None = None
    service_tier: str | None = None

    def end_users(self) -> list[str | None]:
        return [*super().end_users(), self.metadata.user_id]


class MessagesRequest(CountTokensRequest):
    max_tokens: Int32
    stop_sequences: Texts = Field(default=[])
    stream: bool = False


def to_request(body: CountTokensRequest) -> GenerateRequest:
    messages = _history(body).messages()
    fields: dict[str, Any] = body.request_fields() | _tool_fields(body)
    if (format := body.output_config.format or body.output_format) is not None:
        fields["json_schema"] = json.dumps(format.schema_)
    if isinstance(body, MessagesRequest):
        fields["max_tokens"] = body.max_tokens
        # It is required, so clients make up a large one. With -1, the prompt is to give way to it.
        fields["clamp_max_tokens"] = body.truncate_prompt_tokens != -1
        fields["stop"] = [*body.stop_sequences, *fields["stop"]]
    return GenerateRequest(
        request_id=f"msg_{secrets.token_hex(12)}",
        messages=messages,
        continue_final_message=_is_continued(body, messages),
        reasoning_effort=_effort(body),
        chat_template_kwargs=json.dumps(body.chat_template_kwargs or {}),
        continuous_usage_stats=True,
        **fields,
    )


def _is_continued(body: CountTokensRequest, messages: list[ChatMessage]) -> bool:
    """A turn whose blocks are all passed over leaves no message, so both lists have a say."""
    if not messages or messages[-1].tool_calls:
        return False
    return body.messages[-1].role == messages[-1].role == "assistant"


def _history(body: CountTokensRequest) -> History:
    history = History()
    for text in _texts(body.system, "system"):
        if text:
            history.add_text("system", text)
    for index, turn in enumerate(body.messages):
        if isinstance(turn.content, str):
            history.add_text(turn.role, turn.content)
            continue
        where = f"messages[{index}].content"
        for block in turn.content:
            _check_type(block, where)
            if block.type == "text":
                history.add_text(turn.role, block.text)
            elif block.type == "thinking":
                history.add_thought(block.thinking)
            elif block.type == "tool_use":
                history.add_call(block.id, block.name, json.dumps(block.input))
            elif block.type == "tool_result":
                history.add_result(block.tool_use_id, "\n".join(_texts(block.content, where)))
    return history


def _texts(content: str | list[Part] | JsonObject, where: str) -> list[str]:
    if not isinstance(content, list):
        return [content if isinstance(content, str) else json.dumps(content)]
    for part in content:
        _check_type(part, where)
    return [part.text for part in content if part.type == "text"]


def _check_type(part: Part, where: str) -> None:
    if part.type in _UNSUPPORTED_BLOCKS:
        raise ApiError(400, f"{where}: a block of the type {part.type} is not supported")


def _tool_fields(body: CountTokensRequest) -> JsonObject:
    choice = body.tool_choice
    if choice.type == "tool" and not choice.name:
        raise ApiError(400, "tool_choice lacks the name of its tool")
    hosted = {tool.name for tool in body.tools if tool.type != "custom"}
    if choice.type == "tool" and choice.name in hosted:
        raise ApiError(400, f"tool_choice: the hosted tool {choice.name[:64]!r} is not supported")
    tools = [
        make_tool(tool.name, tool.description, tool.input_schema, strict=tool.strict)
        for tool in body.tools
        if tool.type == "custom"
    ]
    return {
        "tools": tools,
        "tool_choice": "required" if choice.type in ("any", "tool") else choice.type,
        "tool_name": choice.name if choice.type == "tool" else "",
        "single_tool_call": choice.disable_parallel_tool_use,
    }


def _effort(body: CountTokensRequest) -> str:
    effort = body.output_config.effort or body.reasoning_effort
    if body.thinking is None:
        return effort
    return "none" if body.thinking.type == "disabled" else effort or "medium"
