"""Makes JSON of arguments that are written one by one between tags, with no quotes.

Only the tool's schema can then tell the text "7" from the number 7.
"""

import ast
import json
import warnings
from collections.abc import Iterator
from typing import Any

from headway.router.text.reader import BrokenMarkup, Reader, Reading, Sink, ignore
from headway.router.text.schema_walk import Schema, listed, members, properties_of, resolve
from headway.router.text.tool_formats.calls import Calls, parse_json
from headway.router.text.tool_formats.format import Tags, to_json
from headway.router.text.tool_formats.hermes import CLOSER

MAX_PYTHON_LENGTH = 32 << 10  # Of a value in Python's syntax. Parsing holds up every stream.

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # As some templates print them.
KINDS: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class TaggedArguments:
    """Models leave tags out. A value that is not closed ends at the next argument of its tool, or
    at the call's closing tags. Other tags within it are text."""

    def __init__(
        self, reader: Reader, calls: Calls, tags: Tags, *, next_call: tuple[str, ...]
    ) -> None:
        self._reader = reader
        self._calls = calls
        self._tags = tags
        self._next_call = next_call
        self._given: set[str] = set()
        self._padding = ""  # As the present value began with it.
        self._objects = objects = list(_branches(calls.schema, [calls.schema]))
        self._declared = {key for one in objects for key in properties_of(one)}
        self._required = {
            key for one in objects for key in listed(one.get("required")) if isinstance(key, str)
        }
        self._closed_at = 0  # Up to this position of the reader, a value is known to go on.

    def read(self) -> Reading[None]:
        reader, calls = self._reader, self._calls
        if (yield from reader.peek("{")):
            yield from reader.json_value(calls.write)
            yield from reader.accept(self._tags.end)
        else:
            calls.write("{")
            while not (yield from self._read_end()):
                yield from self._read_argument()
            calls.write("}")
        calls.finish()

    def _read_end(self) -> Reading[bool]:
        reader = self._reader
        if (yield from reader.accept(self._tags.end)) or (yield from reader.peek(CLOSER)):
            return True
        if self._required - self._given or not (self._given or self._calls.has_opener):
            return False  # Without a closing tag, only a complete call is taken for one.
        return bool((yield from reader.peek(*self._next_call))) or (yield from reader.ends_turn())

    def _read_argument(self) -> Reading[None]:
        reader, tags, write = self._reader, self._tags, self._calls.write
        if (yield from reader.accept(tags.key)):
            key, _ = yield from reader.word_until(*filter(None, (tags.key_end, tags.value)))
            key = key if key in self._declared else key.strip()
        else:
            yield from reader.accept(tags.key[1:])
            key = yield from reader.name()
            if key not in self._declared:
                raise BrokenMarkup
            yield from reader.expect(tags.key_end)
        if tags.value and not (yield from reader.accept(tags.value)):
            yield from reader.accept("\n", after_space=False)
        self._padding = yield from reader.accept(tags.padding, after_space=False)
        write(f"{', ' if self._given else ''}{to_json(key)}: ")
        self._given.add(key)
        types, texts = _types(self._calls.schema, self._objects, key)
        if types == {"string"}:  # Only then can it be streamed.
            write('"')
            yield from self._read_value(lambda text: write(to_json(text)[1:-1]))
            write('"')
        else:
            pieces: list[str] = []
            yield from self._read_value(pieces.append)
            text = "".join(pieces)
            write(to_json(text if text in texts else _typed(text, types)))

    def _read_value(self, sink: Sink) -> Reading[None]:
        reader, tags = self._reader, self._tags
        closers = (tags.padding + tags.value_end, tags.value_end)
        others = () if self._calls.is_enforced else (tags.key, tags.end, CLOSER)
        ends = (*closers, *(gap + tag for gap in ("", "\n", "\n\n") for tag in others))
        while (end := (yield from reader.stream_until(ends, sink))) not in closers:
            if not end:
                raise BrokenMarkup
            after = reader.position
            is_end = yield from self._ends_value(end)
            reader.position = after - len(end) if is_end else after
            if is_end:
                return
            sink(end)

    def _ends_value(self, tag: str) -> Reading[bool]:
        """Whether this tag, which has been read within a value, is markup."""
        reader, tags = self._reader, self._tags
        if tag.lstrip() == tags.key:
            key = yield from reader.name()
            is_new = key not in self._given and (key in self._declared or not self._declared)
            if not (is_new and tag.startswith(self._padding)):
                return False
            return bool((yield from reader.accept(tags.key_end))) and (
                not tags.value or bool((yield from reader.peek(tags.value)))
            )
        if reader.position < self._closed_at:
            return False
        if not (yield from reader.peek(CLOSER, *self._next_call)):
            return (yield from reader.ends_turn())
        # The value may quote calls. If so, its own closing tag comes before any other argument.
        found = yield from reader.stream_until((tags.key, tags.value_end), ignore)
        if found == tags.value_end:
            self._closed_at = reader.position
        return found != tags.value_end


def _typed(text: str, types: set[str]) -> Any:
    try:
        value = parse_json(_PYTHON_WORDS.get(text.strip(), text))
    except BrokenMarkup:
        return _from_python(text) if types & {"array", "object"} and "string" not in types else text
    is_text = isinstance(value, str) or ("string" in types and not KINDS[type(value)] & types)
    return text if is_text else value


def _from_python(text: str) -> Any:
    """Qwen3-Coder's first template prints lists and objects as Python does. Other text stays."""
    source = text.strip()
    if not source.startswith(("[", "{")) or len(source) > MAX_PYTHON_LENGTH:
        return text
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
            return parse_json(json.dumps(ast.literal_eval(source)))
    except (BrokenMarkup, SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text


def _types(root: Schema, objects: list[Schema], key: str) -> tuple[set[str], set[str]]:
    """The JSON types that the schema names for a property, and the strings that it lists."""
    named_here = [properties_of(one).get(key) for one in objects]
    others = [one.get("additionalProperties") for one in objects]
    types: set[str] = set()
    texts: set[str] = set()
    for schema in _branches(root, [one for one in named_here if one is not None] or others):
        named = schema.get("type")
        types.update(one for one in listed(named) or [named] if isinstance(one, str))
        for value in members(schema):
            types.update(KINDS[type(value)])
            texts.update([value] if isinstance(value, str) else [])
    return types, texts


def _branches(root: Schema, schemas: list[Any]) -> Iterator[Schema]:
    """These schemas, and all that they combine or refer to."""
    waiting = list(schemas)
    seen: set[int] = set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += listed(schema.get(keyword))
        waiting.append(resolve(root, schema.get("$ref")))
