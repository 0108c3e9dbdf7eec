"""The rules of a grammar for arguments that are written one by one between tags."""

import json
import re
from collections.abc import Callable
from typing import Any

from headway.router.text.constraints.lark import (
    MAX_CONSTRAINT_BYTES,
    NEWLINE,
    check_size,
    literal,
    spellings,
)
from headway.router.text.constraints.schema import schema_rule
from headway.router.text.constraints.tagged_values import (
    Unwritable,
    branches,
    standalone,
    string_patterns,
)
from headway.router.text.reader import MAX_WORD_LENGTH
from headway.router.text.schema_walk import Schema, listed, members
from headway.router.text.tool_formats.format import Tags, unquoted
from headway.router.text.tool_formats.tagged import KINDS
from headway.router.text.vocabulary import Vocabulary

_ANY = "(?s:.*)"
_KEY = re.compile(rf"[^<>\n\r]{{1,{MAX_WORD_LENGTH}}}")
_INTEGER = "-?(0|[1-9][0-9]*)"
# As JSON has them, and as the templates print them that use Python's words.
_WORDS = {"boolean": "/[tT]rue|[fF]alse/", "null": "/null|None/"}
_NUMBERS = {"integer": f"/{_INTEGER}/", "number": rf"/{_INTEGER}(\.[0-9]+)?/"}
_FIRST_CHARACTERS = {"integer": r"0-9\-", "number": r"0-9\-", "array": r"\[", "object": r"\{"}
_ALL_TYPES = ["string", "number", "array", "object", *_WORDS]
# What is not enforced here, of the keywords that bear on a value's type, or on all the arguments.
_OF_ANY = {"not", "if", "$dynamicRef", "$recursiveRef"}
_OF_ARGUMENTS = {"patternProperties", "propertyNames", "minProperties", "maxProperties", "enum"}
_OF_ARGUMENTS |= {"dependentRequired", "dependentSchemas", "dependencies", "const", *_OF_ANY}
_OF_ARGUMENTS |= {"unevaluatedProperties"}


class TaggedRules:
    """Its methods return the right side of a rule, and add what that refers to to `rules`."""

    def __init__(self, tags: Tags, markup: Callable[[str], str], vocabulary: Vocabulary) -> None:
        self._tags = tags
        self._value_ends = spellings(tags.value_end, vocabulary)
        self._names: dict[str, str] = {}  # By right side, so that none is there twice.
        self._size = 0
        within = "|".join(re.escape(tag).replace("/", r"\/") for tag in (tags.value_end, tags.key))
        self.rules = [
            f"key_start: {markup(tags.key)}",
            f"key_end: {markup(tags.before_value)}",
            f"value_end: {markup(tags.padding + tags.value_end)}",
            f"UNQUOTED: /{_ANY}/ & ~/{_ANY}({within}){_ANY}/",
        ]

    def arguments(self, root: Schema, source: str, *, lenient: bool) -> str:
        """Raises Unwritable."""
        options = branches(root, root, lenient=lenient)
        # Only llguidance can tell whether the objects of a oneOf overlap.
        if not options or (len(options) > 1 and not lenient and "anyOf" not in root):
            raise Unwritable
        return " | ".join(self._object(root, one, source, lenient) for one in options)

    def json(self, schema: Schema, source: str, *, lenient: bool) -> str:
        return self._name("json", schema_rule(json.dumps(schema), source, lenient=lenient))

    def _name(self, kind: str, right_side: str) -> str:
        if right_side not in self._names:
            self._names[right_side] = f"{kind}{len(self._names)}"
            self.rules.append(f"{self._names[right_side]}: {right_side}")
            self._size += len(right_side)
            if self._size > MAX_CONSTRAINT_BYTES:  # Each value repeats the definitions it uses.
                check_size(self.rules)
        return self._names[right_side]

    def _object(self, root: Schema, schema: Schema, source: str, lenient: bool) -> str:
        """Arguments come in the schema's order. Others may follow if it lists none, or says so."""
        declared, required = schema.get("properties", {}), listed(schema.get("required"))
        if not isinstance(declared, dict) or (schema.keys() & _OF_ARGUMENTS and not lenient):
            raise Unwritable
        others = schema.get("additionalProperties", True)
        properties = declared | {str(key): others for key in required if str(key) not in declared}
        arguments = []
        for key, value_schema in properties.items():
            if not _KEY.fullmatch(key):
                raise Unwritable
            if value := self._value(root, value_schema, f"{source}.properties.{key}", lenient):
                argument = f"(key_start {literal(key)} key_end {value} {NEWLINE})"
                arguments.append(argument if key in required else f"{argument}?")
            elif key in required:
                raise Unwritable
        is_open = "additionalProperties" in schema or not declared
        if is_open and (value := self._value(root, others, source, lenient)):
            taken = f" & ~({' | '.join(map(literal, properties))})" if properties else ""
            key = self._name("KEY", rf"/[^<>\s]{{1,64}}/{taken}")
            arguments.append(f"(key_start {key} key_end {value} {NEWLINE})*")
        return " ".join(arguments) or '""'

    def _value(self, root: Schema, schema: Any, source: str, lenient: bool) -> str:
        """With its end. Empty if there can be no value."""
        try:
            options = branches(root, schema, lenient=lenient)
        except Unwritable as error:
            if error.may_be_text:
                raise
            return self._json_value(standalone(root, schema), source, lenient)
        if {} in options:
            return self._text_value("UNQUOTED")
        typed = [(kind, one) for one in options for kind in _types(one)]
        if typed and not {"string", *_WORDS} & {kind for kind, _ in typed}:
            return self._json_value(standalone(root, schema), source, lenient)
        has_string = any(kind == "string" and not members(one) for kind, one in typed)
        texts, strings, values, first = [], [], [], ""
        for kind, one in typed:
            if one.keys() & _OF_ANY and not lenient:
                raise Unwritable
            if members(one):
                texts += self._listed(kind, one, lenient)
            elif kind == "string":
                strings.append(" & ".join(["UNQUOTED", *string_patterns(one, lenient=lenient)]))
            elif kind in _WORDS:
                texts.append(_WORDS[kind])
            elif kind in _NUMBERS and has_string and one.keys() == {"type"}:
                texts.append(_NUMBERS[kind])
            else:
                values.append(one | {"type": kind})
                first += _FIRST_CHARACTERS[kind]
        # A string cannot begin as one of those values does, or it would be read as one.
        texts += [f"({one} & ~/\\s*[{first}]{_ANY}/)" if first else f"({one})" for one in strings]
        ways = [self._text_value(self._name("VALUE", " | ".join(texts)))] if texts else []
        if values:
            whole = values[0] if len(values) == 1 else {"anyOf": values}
            ways.append(self._json_value(standalone(root, whole), source, lenient))
        return f"({' | '.join(ways)})" if ways else ""

    def _listed(self, kind: str, schema: Schema, lenient: bool) -> list[str]:
        fitting = [one for one in members(schema) if kind in KINDS[type(one)]]
        spelt = [*map(unquoted, fitting), *(map(str, fitting) if kind in _WORDS else ())]
        if any(self._tags.value_end in text for text in spelt):
            raise Unwritable
        is_narrowed = schema.keys() - {"type", "enum", "const"} and kind not in ("string", *_WORDS)
        if is_narrowed and not lenient:
            raise Unwritable
        patterns = string_patterns(schema, lenient=lenient) if kind == "string" else ()
        listing = f"({' | '.join(map(literal, spelt))})"
        return [f"({' & '.join([listing, *patterns])})"] if spelt else []

    def _json_value(self, schema: Schema, source: str, lenient: bool) -> str:
        padding = NEWLINE if self._tags.padding else ""
        return f"{padding} {self.json(schema, source, lenient=lenient)} value_end"

    def _text_value(self, text: str) -> str:
        """The lexer does not go back, so an end that is spelt out is part of the value's lexeme."""
        ways = [("", text)]
        if self._tags.padding:
            padding = literal(self._tags.padding)
            unpadded = rf"({text} & ~/\n{_ANY}|{_ANY}\n/)"
            ways = [(padding, f"{text} {padding}"), ("", unpadded)]
        spelt, *tokens = self._value_ends
        each = [f"{start} {self._name('VALUE', f'{rest} {spelt}')}" for start, rest in ways]
        each += [f"{start} {self._name('VALUE', rest)} {t}" for start, rest in ways for t in tokens]
        return self._name("value", " | ".join(each))


def _types(schema: Schema) -> list[str]:
    types = schema.get("type", _ALL_TYPES)
    types = types if isinstance(types, list) else [types]
    if any(kind not in (*_ALL_TYPES, "integer") for kind in types):
        raise Unwritable  # For llguidance to refuse.
    listed_kinds = {kind for one in members(schema) for kind in KINDS[type(one)]}
    return [kind for kind in types if not listed_kinds or kind in listed_kinds]
