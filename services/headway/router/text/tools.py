"""A request's tools: checked, and in the forms that templates and grammars need."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from headway.common.errors import invalid
from headway.router.text.json_text import read_object
from headway.router.text.tool_formats.format import JSON_LIST, Shape, ToolFormat
from headway.v1.inference_pb2 import GenerateRequest, Tool

MAX_TOOLS = 128
MAX_NAME_LENGTH = 128  # As in Anthropic's API, where the names of MCP tools are long.
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolUse:
    definitions: list[dict[str, Any]]  # For the template, in OpenAI's form.
    callable: dict[str, Any]  # The schema of the arguments of each tool that may be called.
    strict: frozenset[str]
    format: ToolFormat | None
    shape: Shape  # Of the calls that a grammar writes.
    forced: bool  # The output is only calls.
    single: bool
    used_ids: frozenset[str]  # Of the calls in the chat so far.

    @property
    def enforced(self) -> Collection[str]:
        """The tools whose arguments are held to their schemas."""
        return self.callable if self.forced else self.strict

    @property
    def is_primed(self) -> bool:
        """Whether the prompt ends with the opener, unless it has opened a thought. A list of calls
        is what the model has learnt to write next."""
        return self.forced and self.shape is JSON_LIST

    @property
    def needs_grammar(self) -> bool:
        """A model that is shown a tool would call it, unless a grammar keeps it from that."""
        return bool(self.forced or self.strict) or len(self.callable) < len(self.definitions)


def plan_tools(
    request: GenerateRequest, format: ToolFormat | None, template: str
) -> ToolUse | None:
    """None if no tool can be called. The model is then not shown any."""
    named = request.tool_name
    choice = request.tool_choice or ("required" if named else "auto")
    if choice not in (("required",) if named else ("none", "auto", "required")):
        raise invalid('tool_choice must be "none", "auto" or "required"; with a name, "required"')
    if choice == "none" or (choice == "auto" and not request.tools and not request.allowed_tools):
        return None
    if not 0 < len(request.tools) <= MAX_TOOLS:
        raise invalid(f"tools has {len(request.tools)} entries; it must have 1 to {MAX_TOOLS}")
    if not request.messages:
        raise invalid("tools need messages, not a prompt")
    if choice == "auto" and "tools" not in template:  # A forced call needs only its grammar.
        raise invalid(
            "this model's chat template has no place for tools: "
            'set tool_choice to "required", or name a tool'
        )
    if choice == "auto" and format is None:
        raise invalid(
            "this model's way of writing tool calls is unknown: "
            'set tool_choice to "required", or start the router with --tool-format'
        )
    definitions = [_definition(tool, index) for index, tool in enumerate(request.tools)]
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in definitions}
    if len(schemas) < len(definitions):
        raise invalid("two tools have the same name")
    if named and named not in schemas:
        raise invalid(f"the chosen tool {named[:64]!r} is not among the tools")
    for name in request.allowed_tools:
        if name not in schemas:
            raise invalid(f"allowed_tools: {name[:64]!r} is not among the tools")
    allowed = set(request.allowed_tools or schemas)
    if named and named not in allowed:
        raise invalid(f"the chosen tool {named!r} is not among allowed_tools")
    is_single_format = format is not None and format.is_single
    return ToolUse(
        definitions=definitions,
        callable={
            name: schemas[name] for name in ([named] if named else schemas) if name in allowed
        },
        strict=frozenset(tool.name for tool in request.tools if tool.strict),
        format=format,
        shape=format.shape_for(template) if format else JSON_LIST,
        forced=choice == "required",
        single=bool(named) or request.single_tool_call or is_single_format,
        used_ids=frozenset(call.id for message in request.messages for call in message.tool_calls),
    )


def _definition(tool: Tool, index: int) -> dict[str, Any]:
    if not re.fullmatch(r"[\w.-]+", tool.name, re.ASCII) or len(tool.name) > MAX_NAME_LENGTH:
        rule = f"1 to {MAX_NAME_LENGTH} letters, digits, '.', '-' and '_'"
        raise invalid(f"tools[{index}]: a name is {rule}")
    where = f"tools[{index}].parameters"
    parameters = read_object(tool.parameters, where) if tool.parameters else NO_PARAMETERS
    if parameters.get("type", "object") != "object":
        raise invalid(f"{where} must describe an object")
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
