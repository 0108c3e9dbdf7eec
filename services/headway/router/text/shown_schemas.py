"""Spells out in a tool's schema what templates take for granted. Only the prompt has the result."""

from typing import Any

from headway.router.text.json_text import Json
from headway.router.text.schema_walk import listed, properties_of
from headway.router.text.tool_formats.format import unquoted

_IMPLIED = {"properties": "object", "items": "array"}  # The type that a keyword implies.


def completed(tool: Json, *, plain: bool) -> Json:
    """If `plain`, each type, default and listed value is a string too."""
    function = tool["function"]
    parameters = _completed({"type": "object"} | function["parameters"], plain)
    return tool | {"function": function | {"parameters": parameters}}


def _completed(given: Any, plain: bool) -> Json:
    schema = dict(given) if isinstance(given, dict) else {}
    schema.setdefault("type", next((_IMPLIED[key] for key in _IMPLIED if key in schema), "any"))
    schema["description"] = unquoted(schema.get("description") or "")
    types = listed(schema["type"]) or [schema["type"]]
    if "object" in types:
        named = properties_of(schema).items()
        schema["properties"] = {name: _completed(one, plain) for name, one in named}
        schema["required"] = listed(schema.get("required"))
        if (others := schema.pop("additionalProperties", False)) is not False:
            schema["additionalProperties"] = _completed(others, plain)
    if "array" in types:
        items = schema.get("items")
        schema["items"] = _completed({"anyOf": items} if isinstance(items, list) else items, plain)
    for keyword in schema.keys() & {"anyOf", "oneOf", "allOf"}:
        schema[keyword] = [_completed(one, plain) for one in listed(schema[keyword])]
    if plain:
        schema["type"] = " | ".join(map(unquoted, types))
        if "default" in schema:
            schema["default"] = unquoted(schema["default"])
        if "enum" in schema:
            schema["enum"] = list(map(unquoted, listed(schema["enum"])))
    return schema
