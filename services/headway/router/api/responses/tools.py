"""The tools of a Responses request. The model sees each one that the client runs as a function."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from headway.router.api.bodies import (
    Body,
    Echoed,
    JsonObject,
    Texts,
    make_tool,
    name_passed_over,
    object_schema,
)
from headway.router.api.http_errors import ApiError
from headway.router.api.openai.custom_tools import InputFormat, custom_tool
from headway.router.requests.limits import at_most
from headway.router.text.tools import MAX_TOOLS
from headway.v1.inference_pb2 import Tool

MAX_NAME_LENGTH = 64  # Of a tool in a namespace, as the model sees it.

Name = Annotated[str, Field(max_length=256)]

_PASSED_OVER = ("web_search", "image_generation")  # Agents offer these whatever the task is.
_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_STRINGS = {"type": "array", "items": _STRING}
_BUILT_IN = {  # OpenAI's own models know these by their types alone.
    "local_shell": (
        "Runs one program. `command` has its name and then its arguments.",
        object_schema(
            {"command": _STRINGS, "working_directory": _STRING, "timeout_ms": _INTEGER}, "command"
        ),
    ),
    "shell": (
        "Runs command lines in a shell, one after another.",
        object_schema(
            {"commands": _STRINGS, "timeout_ms": _INTEGER, "max_output_length": _INTEGER},
            "commands",
        ),
    ),
    "apply_patch": (
        "Creates, changes or deletes one file. In `diff`, a line starts with + if it is added, "
        "with - if it is removed, and with a space if it is context. A line of @@ begins each hunk "
        "of an update. To delete a file, leave `diff` empty.",
        object_schema(
            {
                "type": {"enum": ["create_file", "update_file", "delete_file"]},
                "path": _STRING,
                "diff": _STRING,
            },
            *("type", "path", "diff"),
        ),
    ),
}


class Environment(Body):
    type: Literal["local"]
    skills: None = None


class SingleTool(Echoed):
    type: str
    name: Name = ""
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False
    output_schema: JsonObject | None = None
    format: InputFormat | None = None
    environment: Environment | None = None
    execution: str = "server"
    allowed_callers: Texts = Field(default=["direct"])
    # These have no bearing on the result.
    defer_loading: bool = False
    async_: bool = Field(False, alias="async")

    @classmethod
    def as_read(cls, fields: JsonObject) -> JsonObject:
        """Other tools have fields of these names too, with other shapes."""
        if fields.get("type") in (None, "function", "custom", "namespace", *_BUILT_IN):
            return fields
        return fields if fields.get("execution") == "client" else {"type": fields["type"]}

    @property
    def is_passed_over(self) -> bool:
        """No tool is hidden until a search finds it, so a hosted search has nothing to do."""
        is_search = self.type == "tool_search" and self.execution != "client"
        return is_search or self.type.startswith(_PASSED_OVER)

    def check(self) -> None:
        if self.type in ("function", "custom", "namespace"):
            self.require("name")
        elif self.type not in (*_BUILT_IN, "tool_search") and not self.is_passed_over:
            self.refuse("type", f"a tool of the type {self.type[:64]!r} is not supported")
        if self.type == "function":
            self.require_if_misspelt("parameters")
        if "direct" not in self.allowed_callers:
            self.refuse("allowed_callers", "only direct calls are supported")


class OfferedTool(SingleTool):
    """One of the type `namespace` holds others."""

    tools: Annotated[list[SingleTool], Field(fail_fast=True)] = Field(default=[])

    def check(self) -> None:
        super().check()
        if self.type == "namespace":
            self.require("tools")
        if any(tool.type not in ("function", "custom") for tool in self.tools):
            self.refuse("tools", "a namespace holds only functions and custom tools")


OfferedTools = Annotated[list[OfferedTool], Field(fail_fast=True)]


class ToolReference(Echoed):
    type: str
    name: Name = ""
    namespace: Name = ""

    def check(self) -> None:
        if self.type in ("function", "custom", "namespace") and not self.name:
            self.refuse("name", "Field required")


class ChosenTool(ToolReference):
    """One tool, or with the type `allowed_tools`, some."""

    type: Literal[
        "function", "custom", "allowed_tools", "local_shell", "shell", "apply_patch", "tool_search"
    ]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ToolReference], Field(max_length=1024, fail_fast=True)] = Field(
        default=[]
    )

    def check(self) -> None:
        super().check()
        if self.type == "allowed_tools":
            self.require("mode", "tools")


class Callee(NamedTuple):
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str


class Toolbox:
    """The tools that the model is shown."""

    def __init__(self, offered: Iterable[OfferedTool], added: Iterable[OfferedTool]) -> None:
        """One that an item of the input has `added` replaces any of the same name."""
        given = list(_single_tools(offered))
        more = {flat_name(callee): (callee, tool) for callee, tool in _single_tools(added)}
        given = [pair for pair in given if flat_name(pair[0]) not in more] + list(more.values())
        at_most("tools", len(given), MAX_TOOLS, "entries")
        self.functions = [_function(flat_name(callee), tool) for callee, tool in given]
        self.callees = {flat_name(callee): callee for callee, _ in given}

    def choice_fields(self, choice: str | ChosenTool) -> JsonObject:
        """As GenerateRequest takes them."""
        if not isinstance(choice, str) and choice.type != "allowed_tools":
            return {"tool_choice": "required", "tool_name": self._names(choice)[0]}
        mode, allowed, usable = choice, [], list(self.callees)
        if not isinstance(choice, str):
            runnable = [tool for tool in choice.tools if not tool.type.startswith(_PASSED_OVER)]
            allowed = list({name: None for tool in runnable for name in self._names(tool)})
            mode, usable = choice.mode, allowed
        if mode == "required" and not usable:
            message = "tool_choice requires a call, but of no tool that the client runs"
            raise ApiError(400, message, "unsupported_value", "tool_choice")
        return {"tool_choice": mode if usable else "none", "allowed_tools": allowed}

    def _names(self, wanted: ToolReference) -> list[str]:
        """A name that only one tool has needs no namespace."""
        name, callees = wanted.name or wanted.type, self.callees.items()
        if wanted.type == "namespace":
            found = [flat for flat, callee in callees if callee.namespace == name]
        elif (exact := flat_name(Callee(wanted.type, name, wanted.namespace))) in self.callees:
            found = [exact]
        else:
            found = [flat for flat, one in callees if one.name == name and not wanted.namespace]
            found = found if len(found) == 1 else []
        if not found:
            message = f"tool_choice: {name[:64]!r} is not one of the tools"
            raise ApiError(400, message, "invalid_value", "tool_choice")
        return found


def flat_name(callee: Callee) -> str:
    """Chat templates know no namespaces. If it is too long, the end tells tools apart best."""
    _, name, namespace = callee
    return f"{namespace}__{name}"[-MAX_NAME_LENGTH:] if namespace else name


def _single_tools(tools: Iterable[OfferedTool]) -> Iterator[tuple[Callee, SingleTool]]:
    for offered in tools:
        if offered.is_passed_over:
            name_passed_over("the hosted tool", offered.type)
        elif offered.type != "namespace":
            name = offered.name if offered.type in ("function", "custom") else offered.type
            yield Callee(offered.type, name, ""), offered
        elif offered.tools:
            first, *others = offered.tools
            if offered.description:  # Once is enough, and it may be long.
                about = f"{first.description}\nAbout {offered.name}__*: {offered.description}"
                first = first.model_copy(update={"description": about})
            yield from ((Callee(one.type, one.name, offered.name), one) for one in (first, *others))


def _function(name: str, tool: SingleTool) -> Tool:
    if tool.type == "custom":
        return custom_tool(name, tool.description, tool.format)
    if tool.type in _BUILT_IN:
        return make_tool(name, *_BUILT_IN[tool.type], strict=True)
    description = tool.description
    if tool.output_schema:
        schema = json.dumps(tool.output_schema, ensure_ascii=False)
        description += f"\nIts result follows this schema: {schema}"
    return make_tool(name, description, tool.parameters, strict=tool.strict)
