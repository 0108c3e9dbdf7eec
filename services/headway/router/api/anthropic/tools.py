"""The tools of a Messages request. The model sees each one that the client runs as a function."""

import json
from typing import Annotated, Literal

from pydantic import Field

from headway.router.api.bodies import (
    Body,
    Echoed,
    Int32,
    JsonObject,
    Texts,
    make_tool,
    name_passed_over,
    object_schema,
)
from headway.router.api.http_errors import ApiError
from headway.v1.inference_pb2 import Tool

# Agents offer a web search whatever the task is. No tool is hidden until a search finds it, so a
# search for tools has nothing to do.
_PASSED_OVER = ("web_search_", "tool_search_tool_")
_STRING = {"type": "string"}
_FILE_FIELDS: JsonObject = dict.fromkeys(("path", "file_text", "old_str", "new_str"), _STRING) | {
    "insert_line": {"type": "integer"},
    "insert_text": _STRING,
    "view_range": {"type": "array", "items": {"type": "integer"}},
}
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_ABOUT_FILES = (
    "`view` shows a folder, or a file's lines (view_range: the first and last, from 1). `create` "
    "writes file_text. `str_replace` puts new_str in the one place that has old_str. `insert` puts "
    "insert_text after insert_line."
)
_BUILT_IN = {  # Anthropic's own models know these by their types alone, which end in a date.
    "bash": (
        "Runs a command in a bash session that keeps its state, or restarts the session.",
        object_schema({"command": _STRING, "restart": {"type": "boolean"}}),
    ),
    "text_editor": (
        f"Views and edits files. {_ABOUT_FILES}",
        object_schema({"command": {"enum": _FILE_COMMANDS}} | _FILE_FIELDS, "command", "path"),
    ),
    "memory": (
        f"Keeps notes between conversations, as files under /memories. {_ABOUT_FILES} "
        "`delete` removes path, and `rename` moves old_path to new_path.",
        object_schema(
            {"command": {"enum": [*_FILE_COMMANDS, "delete", "rename"]}}
            | _FILE_FIELDS
            | {"old_path": _STRING, "new_path": _STRING},
            "command",
        ),
    ),
}


class ToolDefinition(Echoed):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: JsonObject | None = None
    input_examples: Annotated[list[JsonObject], Field(fail_fast=True)] = Field(default=[])
    max_characters: Int32 | None = None
    strict: bool = False
    allowed_callers: Texts = Field(default=["direct"])
    # These have no bearing on the result.
    cache_control: JsonObject | None = None
    defer_loading: bool = False
    eager_input_streaming: bool = False

    @property
    def family(self) -> str:
        return self.type.rpartition("_")[0]

    def check(self) -> None:
        if self.type.startswith(_PASSED_OVER):
            return
        if self.type == "custom":
            self.require_if_misspelt("input_schema")
        elif self.family not in _BUILT_IN:
            self.refuse("type", f"a tool of the type {self.type[:64]!r} is not supported")
        self.require("name")
        if "direct" not in self.allowed_callers:
            self.refuse("allowed_callers", "only direct calls are supported")


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


def tool_fields(offered: list[ToolDefinition], choice: ToolChoice) -> JsonObject:
    """As GenerateRequest takes them."""
    if choice.type == "tool" and not choice.name:
        raise ApiError(400, "tool_choice lacks the name of its tool")
    tools = [_function(tool) for tool in offered if not tool.type.startswith(_PASSED_OVER)]
    for tool in offered:
        if not tool.type.startswith(_PASSED_OVER):
            continue
        name_passed_over("the hosted tool", tool.type)
        is_forced = choice.name == tool.name if choice.type == "tool" else not tools
        if choice.type in ("any", "tool") and is_forced:
            raise ApiError(400, f"tool_choice: the hosted tool {tool.name[:64]!r} is not supported")
    return {
        "tools": tools,
        "tool_choice": "required" if choice.type in ("any", "tool") else choice.type,
        "tool_name": choice.name if choice.type == "tool" else "",
        "single_tool_call": choice.disable_parallel_tool_use,
    }


def _function(tool: ToolDefinition) -> Tool:
    description, schema = _BUILT_IN.get(tool.family, (tool.description, tool.input_schema))
    if tool.max_characters:
        description += f" A view is cut to {tool.max_characters} characters."
    for example in tool.input_examples:
        description += f"\nAn example of its input: {json.dumps(example, ensure_ascii=False)}"
    return make_tool(tool.name, description, schema, strict=tool.strict)
