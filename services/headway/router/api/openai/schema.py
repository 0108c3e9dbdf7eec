"""The bodies of OpenAI's requests. Ranges are checked on the request path, as for gRPC."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from headway.router.api.bodies import Body, Echoed, Int32, JsonObject, Texts, TokenIds
from headway.router.api.extras import ExtrasBody
from headway.router.api.history import Verbosity
from headway.router.api.openai.custom_tools import InputFormat


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool | None = None


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = Field(None, description="Refuse keywords that cannot be enforced.")
    schema_: JsonObject = Field(default_factory=dict, alias="schema")

    def check(self) -> None:
        if self.model_extra and "schema_" not in self.model_fields_set:
            self.refuse("schema", "Field required")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    """vLLM's spelling. Set one."""

    json_: JsonObject | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None
    structural_tag: None = None
    whitespace_pattern: None = None
    disable_additional_properties: Literal[False] = False


class Shared(ExtrasBody):
    """What both routes take."""

    n: Int32 = 1
    best_of: Int32 | None = Field(None, description="Only n, or 1.")
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: Int32 | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None
    prompt_logprobs: Int32 | None = None
    return_token_ids: bool = False
    # These have no bearing on the result.
    metadata: JsonObject | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: JsonObject | None = None


class CompletionRequest(Shared):
    prompt: str | TokenIds | Texts | Annotated[list[TokenIds], Field(fail_fast=True)]
    echo: bool = False
    add_special_tokens: bool | None = None
    logprobs: Int32 | None = None
    suffix: Literal[""] | None = None


class TextPart(Echoed):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""

    def check(self) -> None:
        self.require(self.type)


class FunctionCall(Echoed):
    name: str
    arguments: str = ""

    def check(self) -> None:
        self.require_if_misspelt("arguments")


class CustomCall(Echoed):
    name: str
    input: str


class ToolCall(Echoed):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def check(self) -> None:
        self.require(self.type)


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"] | str
    content: Annotated[list[TextPart], Field(fail_fast=True)] | str = ""
    name: str = ""
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = Field(default=[])
    tool_call_id: str = ""
    is_error: bool = False
    reasoning: str = ""
    reasoning_content: str = ""
    refusal: str = ""
    audio: None = None
    function_call: None = None
    tools: None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_empty(cls, value: Any) -> Any:
        """Clients send that for an empty reply, and for a tool that returned nothing."""
        may_be_null = isinstance(value, dict) and value.get("role") in ("assistant", "tool")
        return (
            value | {"content": ""} if may_be_null and value.get("content", "") is None else value
        )

    def check(self) -> None:
        if self.role != "assistant":
            self.require("content")
        elif not (self.tool_calls or self.refusal or self.reasoning or self.reasoning_content):
            self.require_if_misspelt("content")


class Function(Body):
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False
    defer_loading: bool = Field(False, description="Every tool is shown.")

    def check(self) -> None:
        self.require_if_misspelt("parameters")


class Custom(Body):
    name: str
    description: str = ""
    format: InputFormat | None = None


class Tool(Body):
    type: Literal["function", "custom"]
    function: Function | None = None
    custom: Custom | None = None

    def check(self) -> None:
        self.require(self.type)
        for misplaced in (self.model_extra or {}).keys() & {"description", "parameters", "strict"}:
            self.refuse(misplaced, f"it belongs in {self.type}")


class ToolName(Echoed):
    name: Annotated[str, Field(min_length=1)]


class NamedTool(Body):
    type: Literal["function", "custom"]
    function: ToolName | None = None
    custom: ToolName | None = None

    def check(self) -> None:
        self.require(self.type)

    @property
    def name(self) -> str:
        named: ToolName = getattr(self, self.type)
        return named.name


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(max_length=128, fail_fast=True)]


class ChosenTools(NamedTool):
    type: Literal["function", "custom", "allowed_tools"]  # type: ignore[assignment]
    allowed_tools: AllowedTools | None = None


class ChatRequest(Shared):
    messages: Annotated[list[Message], Field(min_length=1, max_length=4096, fail_fast=True)]
    max_completion_tokens: Int32 | None = None
    logprobs: bool = False
    top_logprobs: Int32 | None = None
    tools: Annotated[list[Tool], Field(max_length=128, fail_fast=True)] = Field(default=[])
    tool_choice: Literal["none", "auto", "required"] | ChosenTools | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    verbosity: Verbosity = "medium"
    chat_template_kwargs: JsonObject | None = None
    documents: Annotated[list[JsonObject], Field(max_length=4096, fail_fast=True)] = Field(
        default=[]
    )
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: Literal[False] = False
    echo: Literal[False] = False
    audio: None = None
    chat_template: None = None
    function_call: None = None
    functions: None = None
    moderation: None = None
    web_search_options: None = None
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] | None = None
    prediction: JsonObject | None = Field(None, description="A hint for speed; it is not used.")
