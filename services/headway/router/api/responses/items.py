"""The items of a Responses request's input, and the chat that they stand for."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from headway.router.api.bodies import Echoed, JsonObject
from headway.router.api.history import History
from headway.router.api.openai.custom_tools import as_arguments
from headway.router.api.responses.tools import Callee, Name, OfferedTools, flat_name

# For each call of a tool that the client runs, the field with its arguments.
CALLS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}
# For each call that a provider has run: the field with its arguments, and that with its result.
_HOSTED_CALLS = {
    "web_search_call": ("action", "results"),
    "file_search_call": ("queries", "results"),
    "code_interpreter_call": ("code", "outputs"),
    "mcp_call": ("arguments", "output"),
}
_REQUIRED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "local_shell_call": ("call_id", "action"),
    "local_shell_call_output": ("output",),
    "shell_call": ("call_id", "action"),
    "shell_call_output": ("call_id", "output"),
    "apply_patch_call": ("call_id", "operation"),
    "apply_patch_call_output": ("call_id", "status"),
    "tool_search_call": ("arguments",),
    "tool_search_output": ("tools",),
    "additional_tools": ("tools",),
    **dict.fromkeys(_HOSTED_CALLS, ()),
}


class ItemPart(Echoed):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = ""
    refusal: str = ""

    def check(self) -> None:
        self.require("refusal" if self.type == "refusal" else "text")


Content = str | Annotated[list[ItemPart], Field(fail_fast=True)]


class Item(Echoed):
    type: str = "message"
    id: str = ""
    status: str = "completed"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    namespace: Name = ""
    arguments: str | JsonObject = ""
    input: str = ""
    action: JsonObject | None = None
    operation: JsonObject | None = None
    output: Content | JsonObject = ""
    tools: OfferedTools = Field(default=[])
    queries: Any = None
    code: Any = None
    results: Any = None
    outputs: Any = None
    error: Any = None
    # These have no bearing on the result.
    caller: Any = None
    async_: Any = Field(default=None, alias="async")

    @classmethod
    def as_read(cls, fields: JsonObject) -> JsonObject:
        kind = fields.get("type", "message")
        if kind == "shell_call_output" and "output" in fields:  # A list, but not of parts.
            return fields | {"output": _json(fields["output"])}
        return fields if isinstance(kind, str) and kind in _REQUIRED else {"type": kind}

    def check(self) -> None:
        if self.type == "item_reference" or self.model_fields_set == {"id"}:
            self.refuse("id", "send the whole item, since no response is stored")
        if self.type not in _REQUIRED:
            self.refuse("type", f"an item of the type {self.type[:64]!r} is not supported")
        self.require(*_REQUIRED[self.type])
        if self.type == "function_call":
            self.require_if_misspelt("arguments", "input")


def add_items(history: History, items: Iterable[Item]) -> None:
    for item in items:
        if item.type == "message" and item.role:
            history.add_text(item.role, _text(item.content))
        elif item.type == "reasoning" and (thought := _text(item.content or item.summary)):
            history.add_thought(thought)
        elif item.type in CALLS:
            _add_call(history, item, CALLS[item.type])
        elif item.type in _HOSTED_CALLS:
            arguments, result = _HOSTED_CALLS[item.type]
            _add_call(history, item, arguments)
            _add_result(history, item, _json(item.error or getattr(item, result) or ""))
        elif item.type == "tool_search_output":
            found = ", ".join(tool.name or tool.type for tool in item.tools)
            _add_result(history, item, f"These tools were found: {found or 'none'}")
        elif item.type.endswith("_output"):
            _add_result(history, item, _text(item.output))


def _add_call(history: History, item: Item, field: str) -> None:
    value = getattr(item, field)
    if field == "input":
        value = as_arguments(value)
    elif field != "arguments" and not isinstance(value, dict):
        value = {field: value}
    name = flat_name(
        Callee(item.type, item.name or item.type.removesuffix("_call"), item.namespace)
    )
    history.add_call(item.call_id or item.id, name, _json(value))


def _add_result(history: History, item: Item, text: str) -> None:
    is_error = item.status == "failed" or bool(item.error)
    is_whole = is_error or item.status == "completed"
    history.add_result(item.call_id or item.id, text, is_error=is_error, is_whole=is_whole)


def _text(content: str | list[ItemPart] | JsonObject) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or part.refusal for part in content)
    return _json(content)


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
