"""Reads a JSON schema for values that are written without quotes, which llguidance cannot."""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from llguidance import regex_to_lark

from headway.router.text.constraints.schema import looks_around
from headway.router.text.schema_walk import (
    ANNOTATIONS,
    COMBINING,
    DEFINITIONS,
    Schema,
    children,
    listed,
    resolve,
)

MAX_BRANCHES = 1024  # Of one value, with those that only lead to others.
MAX_COUNTED_LENGTH = 1024  # To count while it watches for tags, the lexer needs a state for each.

_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IN_URI = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,8}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": rf"[a-z][a-z0-9+.-]*:(//{_LABEL}(\.{_LABEL})*(:\d+)?([/?]{_IN_URI})?|\w{_IN_URI})"
    rf"(#{_IN_URI})?",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_NO_TEXT = ("object", "array", "integer", "number")
_OF_OBJECTS = {"properties", "additionalProperties"}
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^]])*\]|.", re.DOTALL)


class Unwritable(Exception):
    """Tags cannot hold a value to this schema."""

    def __init__(self, so_far: Schema | None = None) -> None:
        self.may_be_text = (so_far or {}).get("type") not in _NO_TEXT


def branches(root: Schema, schema: Any, *, lenient: bool) -> list[Schema]:
    """The alternatives that a schema allows, with no `$ref` or combination at their top."""
    found: list[Schema] = []
    waiting: list[tuple[Schema, list[Any]]] = [({}, [schema])]  # So far, and what else must hold.
    is_exclusive = False
    for _ in range(MAX_BRANCHES):
        if not waiting:
            if is_exclusive and not lenient and len(_tags(found)) > len(set(_tags(found))):
                raise Unwritable
            return found
        merged, rest = waiting.pop()
        if not rest:
            found.append(merged)
            continue
        part, *rest = rest
        if part is False:
            continue
        part = {} if part is True else part
        if not isinstance(part, dict):
            raise Unwritable
        own = {k: v for k, v in part.items() if k not in ANNOTATIONS and k not in COMBINING}
        merged = _both(merged, own)
        rest += [resolve(root, part["$ref"])] if "$ref" in part else []
        rest += listed(part.get("allOf"))
        if "oneOf" in part and "anyOf" in part:
            rest.append({"oneOf": part["oneOf"]})
        is_exclusive |= "oneOf" in part
        options = part.get("anyOf", part.get("oneOf"))
        ways = [rest] if options is None else [[option, *rest] for option in listed(options)]
        waiting += [(merged, way) for way in reversed(ways)]
    raise Unwritable


def _both(first: Schema, second: Schema) -> Schema:
    """One schema in place of two that must both hold, if their keywords can stand side by side."""
    both = first | second
    if "required" in both:
        both["required"] = [*listed(first.get("required")), *listed(second.get("required"))]
    clashes = {key for key in first.keys() & second.keys() if first[key] != second[key]}
    if first.keys() & _OF_OBJECTS and second.keys() & _OF_OBJECTS:
        earlier, later = first.get("properties"), second.get("properties")
        if not (isinstance(earlier, dict) and isinstance(later, dict)):
            raise Unwritable(both)
        if "additionalProperties" in both or earlier.keys() & later.keys():
            raise Unwritable(both)
        both["properties"] = earlier | later
    if clashes - {"required", "properties"}:
        raise Unwritable(both)
    return both


def _tags(found: list[Schema]) -> list[str]:
    """One is repeated if two of the branches may overlap. llguidance judges objects itself."""
    kinds = (one.get("enum") or [one.get("const", one.get("type"))] for one in found)
    tags = (str(tag).replace("integer", "number") for kind in kinds for tag in listed(kind))
    return [tag for tag in tags if tag != "object"]


def string_patterns(schema: Schema, *, lenient: bool) -> Iterator[str]:
    """Lark's regular expressions, which a string must all match."""
    for keyword, counts in (("minLength", "{%d,}"), ("maxLength", "{0,%d}")):
        if type(length := schema.get(keyword)) is int and 0 <= length <= MAX_COUNTED_LENGTH:
            yield f"/(?s:.{counts % length})/"
        elif keyword in schema and not lenient:
            raise Unwritable
    patterns = [_FORMATS.get(str(schema["format"]))] if "format" in schema else []
    patterns += [_whole(schema["pattern"])] if "pattern" in schema else []
    for pattern in patterns:
        if pattern is not None:
            yield f"/{regex_to_lark(pattern, 'dw')}/"
        elif not lenient:
            raise Unwritable


def _whole(pattern: Any) -> str | None:
    """A schema's pattern may match anywhere, unless it is anchored. None if it is too hard."""
    if not isinstance(pattern, str) or looks_around(pattern):
        return None
    options: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            options.append([])
        else:
            options[-1].append(part)
    for parts in options:
        parts[:1] = [] if parts[:1] == ["^"] else ["(?s:.*)", *parts[:1]]
        parts[-1:] = [] if parts[-1:] == ["$"] else [*parts[-1:], "(?s:.*)"]
        if "^" in parts or "$" in parts:
            return None
    return "|".join(f"({''.join(parts)})" for parts in options)


def standalone(root: Schema, schema: Schema) -> Schema:
    """A part of `root` as a schema of its own, with the definitions that it refers to."""
    whole = deepcopy({key: value for key, value in schema.items() if key not in DEFINITIONS})
    names: dict[str, str] = {}
    definitions: Schema = {}
    waiting: list[Any] = [whole]
    while waiting:
        if not isinstance(part := waiting.pop(), dict):
            continue
        waiting += (child for _, child in children("", part, everywhere=False))
        part.pop("$id", None)
        if "$ref" not in part:
            continue
        if (target := resolve(root, reference := part["$ref"])) is None:
            raise Unwritable
        if reference not in names:
            names[reference] = str(len(names))
            definitions[names[reference]] = deepcopy(target)
            waiting.append(definitions[names[reference]])
        part["$ref"] = f"#/$defs/{names[reference]}"
    return whole | {"$defs": definitions} if definitions else whole
