"""Finds the parts of a JSON schema. What is malformed is skipped, for the compiler to refuse."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_ONE_OR_LIST = (
    *("allOf", "anyOf", "oneOf"),
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
)
_BY_NAME = ("properties", "patternProperties")
DEFINITIONS = ("$defs", "definitions")
COMBINING = ("$ref", "anyOf", "oneOf", "allOf")
_DATA = ("const", "enum", "default", "examples")
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$comment", "$schema", "$id", "$anchor", "discriminator", *DEFINITIONS}
)
MAX_PLACE_LENGTH = 200


def subschemas(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each part that can be in force, once, with its JSON pointer. The caller may edit it."""
    parts = list(_walk(root, everywhere=False))
    # An anchor, a URI, or a reference below another `$id` could name any part of the document.
    dangling = any("$ref" in part and resolve(root, part["$ref"]) is None for _, part in parts)
    rebased = any(isinstance(part.get(key), str) for _, part in parts[1:] for key in ("$id", "id"))
    return _walk(root, everywhere=True) if dangling or rebased else iter(parts)


def _walk(root: Schema, *, everywhere: bool) -> Iterator[tuple[str, Schema]]:
    pending: list[tuple[str, Any]] = [("#", root)]
    seen = set[int]()
    while pending:
        pointer, schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield pointer, schema
        inner = list(children(pointer, schema, everywhere=everywhere))
        if (target := resolve(root, schema.get("$ref"))) is not None:
            inner.append((schema["$ref"], target))
        pending += reversed(inner)


def resolve(root: Schema, reference: Any) -> Any:
    """What a `$ref` such as "#/$defs/city" points at; None if it is of another form, or dangles."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return found


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def members(schema: Schema) -> list[Any]:
    """The values that it lists."""
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def place(source: str, pointer: str, keyword: str) -> str:
    """For an error: "tools[0].parameters at #/properties/id/enum"."""
    return f"{source} at {f'{pointer}/{keyword}'[-MAX_PLACE_LENGTH:]}"


def children(pointer: str, schema: Schema, *, everywhere: bool) -> Iterator[tuple[str, Any]]:
    pointer = pointer[-MAX_PLACE_LENGTH:]  # Or a long name would be copied for each part below it.
    for keyword, value in schema.items():
        if keyword in _BY_NAME or (everywhere and keyword in DEFINITIONS):
            for name, one in value.items() if isinstance(value, dict) else ():
                yield f"{pointer}/{keyword}/{name.replace('~', '~0').replace('/', '~1')}", one
        elif keyword in _ONE_OR_LIST or (everywhere and keyword not in _DATA):
            if isinstance(value, list):
                yield from ((f"{pointer}/{keyword}/{at}", one) for at, one in enumerate(value))
            else:
                yield f"{pointer}/{keyword}", value
