"""Cuts a schema down to what llguidance always compiles: types, properties and listed values."""

from copy import deepcopy

from headway.router.text.schema_walk import (
    COMBINING,
    DEFINITIONS,
    Schema,
    listed,
    resolve,
    subschemas,
)

_KEPT = {"type", "properties", "required", "additionalProperties", "items", "prefixItems"}
_KEPT |= {"enum", "const"}


def outline_of(schema: Schema) -> Schema:
    """No part of it combines two schemas, which llguidance cannot do if one leads back."""
    root = deepcopy(schema)
    for _, part in list(subschemas(root)):
        combining = [keyword for keyword in COMBINING if keyword in part]
        kept = set(combining[:1]) if combining and "properties" not in part else _KEPT
        if "patternProperties" in part:
            kept = kept - {"additionalProperties"}
        for keyword in part.keys() - kept - set(DEFINITIONS):
            del part[keyword]
        if "allOf" in part:
            part["allOf"] = listed(part["allOf"])[:1]
    for _, part in list(subschemas(root)):
        if "$ref" in part and resolve(root, part["$ref"]) is None:
            del part["$ref"]
    return root
