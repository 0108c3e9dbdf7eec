"""The body of a Messages request, and the GenerateRequest that it stands for."""

import json
import secrets
from typing import Annotated, Any, Literal

from pydantic import Field

from headway.router.api.anthropic.tools import ToolChoice, ToolDefinition, tool_fields
from headway.router.api.anthropic.turns import Parts, Turn, add_turns, texts
from headway.router.api.bodies import Body, Empty, Int32, JsonObject, Texts
from headway.router.api.extras import BlockApiBody
from headway.router.api.history import History, forget_thoughts
from headway.v1.inference_pb2 import ChatMessage, GenerateRequest


class ThinkingConfig(Body):
    type: str
    budget_tokens: Annotated[Int32, Field(ge=0)] | None = None
    display: str = Field(default="", description="Unless it is omitted, a thought comes whole.")
    block_binding: JsonObject | None = Field(None, description="Signatures are not checked.")

    def check(self) -> None:
        if self.type not in ("enabled", "disabled", "adaptive"):
            self.refuse("type", f"{self.type[:64]!r} is not supported")


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: str = ""
    format: OutputFormat | None = None
    task_budget: None = None


class KeptThoughts(Body):
    type: Literal["thinking_turns", "all"]
    value: Annotated[Int32, Field(ge=0)] = 1


class ContextEdit(Body):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptThoughts = KeptThoughts(type="thinking_turns")


class ContextManagement(Body):
    edits: Annotated[list[ContextEdit], Field(max_length=16, fail_fast=True)] = Field(default=[])


class Resumption(Body):
    type: Literal["disabled"]


class Metadata(Body):
    user_id: str | None = None


class CountTokensRequest(BlockApiBody):
    messages: Annotated[list[Turn], Field(min_length=1, max_length=4096, fail_fast=True)]
    system: str | Parts = ""
    tools: Annotated[list[ToolDefinition], Field(fail_fast=True)] = Field(default=[])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="output_config.format's old name.")
    context_management: ContextManagement = ContextManagement()
    metadata: Metadata = Metadata()
    # These need stored state, or would change the result, and are not supported.
    compaction: None = None
    container: None = None
    mcp_servers: Empty | None = None
    resumption: Resumption | None = None
    thread: None = None
    # These have no bearing on the result.
    billing_policy: JsonObject | None = None
    cache_control: JsonObject | None = None
    diagnostics: JsonObject | None = None
    fallback_credit_token: Any = None
    fallbacks: Any = None
    inference_geo: str | None = None
    server_timeout_minutes: Int32 | None = None
    service_tier: str | None = None
    speed: str | None = None

    def end_users(self) -> list[str | None]:
        return [*super().end_users(), self.metadata.user_id]


class MessagesRequest(CountTokensRequest):
    max_tokens: Int32
    stop_sequences: Texts = Field(default=[])
    stream: bool = False


def to_request(body: CountTokensRequest) -> GenerateRequest:
    messages = _messages(body)
    fields: dict[str, Any] = body.request_fields() | tool_fields(body.tools, body.tool_choice)
    if (format := body.output_config.format or body.output_format) is not None:
        fields["json_schema"] = json.dumps(format.schema_)
    if body.thinking is not None and body.thinking.budget_tokens is not None:
        fields["thinking_token_budget"] = body.thinking.budget_tokens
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
    """A turn with no text leaves no message, so both lists have a say."""
    if not messages or messages[-1].tool_calls:
        return False
    return body.messages[-1].role == messages[-1].role == "assistant"


def _messages(body: CountTokensRequest) -> list[ChatMessage]:
    history = History()
    for text in filter(None, texts(body.system)):
        history.add_text("system", text)
    add_turns(history, body.messages)
    messages = history.messages()
    for edit in body.context_management.edits:
        if edit.keep != "all" and edit.keep.type != "all":
            forget_thoughts(messages, kept_turns=edit.keep.value)
    return messages


def _effort(body: CountTokensRequest) -> str:
    """A system message may change it."""
    efforts = [body.reasoning_effort, body.output_config.effort]
    efforts += [turn.output_config.effort for turn in body.messages]
    effort = next(filter(None, reversed(efforts)), "")
    if body.thinking is None:
        return effort
    return "none" if body.thinking.type == "disabled" else effort or "medium"
