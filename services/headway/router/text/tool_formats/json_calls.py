"""Reads calls that are written as JSON."""

from collections.abc import Callable

from headway.router.text.reader import BrokenMarkup, Reader, Reading
from headway.router.text.tool_formats.calls import Calls, parse_json


def read_header(reader: Reader, end: str) -> Reading[str]:
    """What stands before a call's JSON. The model may leave its `end` out."""
    header, mark = yield from reader.word_until(end, "{")
    if mark != end:
        reader.position -= 1
    return header.strip()


def read_arguments(reader: Reader, calls: Calls) -> Reading[None]:
    """The rest of a call whose name stood before its JSON."""
    yield from reader.json_value(calls.write)
    calls.finish()


def read_section(
    reader: Reader,
    calls: Calls,
    begin: str,
    read_name: Callable[[Reader, Calls], Reading[None]],
    end: str,
) -> Reading[None]:
    """Calls that each have markers of their own."""
    yield from reader.accept(begin)
    while True:
        yield from read_name(reader, calls)
        yield from read_arguments(reader, calls)
        yield from reader.accept("```")
        yield from reader.accept(end)
        calls.end = reader.position
        if calls.is_full or not (yield from reader.accept(begin)):
            return


def read_json_calls(reader: Reader, calls: Calls) -> Reading[None]:
    """One {"name": ..., "arguments": ...}, or a list of them."""
    is_list = yield from reader.accept("[")
    yield from _read_call(reader, calls)
    if is_list:
        while (yield from reader.expect(",", "]")) == ",":
            yield from reader.json_value() if calls.is_full else _read_call(reader, calls)


def _read_call(reader: Reader, calls: Calls) -> Reading[None]:
    """The arguments are streamed if they are an object that comes after the name."""
    fields: dict[str, str] = {}
    is_streamed = False
    mark = yield from reader.expect("{")
    while mark != "}":
        key = parse_json((yield from reader.json_value()))
        key = "arguments" if key == "parameters" else key
        if not isinstance(key, str) or key in fields:
            raise BrokenMarkup
        yield from reader.expect(":")
        if key == "arguments" and "name" in fields and (yield from reader.peek("{")):
            is_streamed = True
            fields[key] = yield from reader.json_value(calls.write)
        else:
            fields[key] = yield from reader.json_value()
            parse_json(fields[key])
        if key == "name":
            calls.begin(parse_json(fields[key]))
        if is_streamed and (yield from reader.peek("</")):
            break  # The model has left out the last brace before its closing tag.
        mark = yield from reader.expect(",", "}")
    if "name" not in fields:
        raise BrokenMarkup
    if "arguments" not in fields and fields.keys() - {"name", "type", "id"}:
        raise BrokenMarkup  # A call without arguments would drop what the model wrote for them.
    if not is_streamed:
        arguments = fields.get("arguments", "{}")
        calls.write(parse_json(arguments) if arguments.startswith('"') else arguments)
    calls.finish()
