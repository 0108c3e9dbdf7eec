"""Turns a client's JSON schema into one that llguidance enforces as it was meant."""

import json
import re
from typing import Any

from headway.common.errors import invalid
from headway.router.text.constraints.schema_numbers import fit_numbers
from headway.router.text.constraints.schema_unions import rewrite_tagged_unions
from headway.router.text.json_text import read_object
from headway.router.text.schema_walk import Schema, place, resolve, subschemas

MAX_STRING_LENGTH = 2**32 - 1  # llguidance counts no further, and no output is as long.

# Given free whitespace, a model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The other two branches step over escapes and character classes.
_LOOKAROUND = re.compile(r"(\(\?<?[=!]|\\[bB1-9])|\\.|\[(?:\\.|[^]])*")


def schema_rule(text: str, source: str, *, lenient: bool) -> str:
    """The right side of a Lark rule. It ends in a comment that names `source`, the request's field.

    If lenient, keywords that cannot be enforced are passed over.
    """
    root = read_object(text, source)
    parts = list(subschemas(root))
    integers = any("integer" in str(part.get("type")) for _, part in parts)
    for pointer, part in parts:
        for keyword, number in fit_numbers(part, integers=integers, lenient=lenient).items():
            if not lenient:
                raise invalid(
                    f"the constraint cannot be used: {place(source, pointer, keyword)}: "
                    f"{str(number)[:64]} cannot be enforced exactly; "
                    "use a number with fewer digits, or a string"
                )
            del part[keyword]
        if type(part.get("maxLength")) is int and part["maxLength"] > MAX_STRING_LENGTH:
            del part["maxLength"]
        if lenient and looks_around(part.get("pattern")):
            del part["pattern"]
        _drop_repeats(part, resolve(root, part.get("$ref")))
    if not lenient:  # Otherwise llguidance takes every oneOf for an anyOf.
        rewrite_tagged_unions(root)
    options: Schema = _LAYOUT | {"lenient": lenient}
    return f"%json {json.dumps(root | {'x-guidance': options})} // {source}"


def _drop_repeats(part: Schema, target: Any) -> None:
    """llguidance takes no keyword beside a `$ref` that leads back, even one that adds nothing."""
    if isinstance(target, dict) and "$ref" not in target:
        for keyword in ("type", "required"):
            if keyword in part and part[keyword] == target.get(keyword):
                del part[keyword]


def looks_around(pattern: Any) -> bool:
    """Whether it has a look-ahead, a look-behind, a word boundary or a back-reference."""
    return isinstance(pattern, str) and any(_LOOKAROUND.findall(pattern))
