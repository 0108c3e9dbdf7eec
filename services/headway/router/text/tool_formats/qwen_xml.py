"""Qwen3-Coder and Qwen3.5: <tool_call><function=name><parameter=key>value</parameter>..."""

from headway.router.text.reader import Reader, Reading
from headway.router.text.tool_formats.calls import Calls
from headway.router.text.tool_formats.format import Shape, Tags, ToolFormat
from headway.router.text.tool_formats.hermes import CLOSER, OPENER
from headway.router.text.tool_formats.tagged import TaggedArguments

FUNCTION = "<function="
TAGS = Tags("<parameter=", ">", "", "</parameter>", end="</function>", padding="\n")


def _read(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.accept(FUNCTION, FUNCTION[1:], "<")
    calls.begin((yield from reader.name()))
    yield from reader.accept(">")
    yield from TaggedArguments(reader, calls, TAGS, next_call=(OPENER, FUNCTION)).read()


FORMAT = ToolFormat(
    name="qwen-xml",
    is_in=lambda template: all(mark in template for mark in (OPENER, FUNCTION, TAGS.key)),
    openers=(OPENER,),
    closer=CLOSER,
    shape=Shape("", f"\n{FUNCTION}", ">\n", f"{TAGS.end}\n{CLOSER}", f"\n{OPENER}", "", tags=TAGS),
    read=_read,
    markers=(FUNCTION, TAGS.key, TAGS.value_end, TAGS.end),
    inner_opener=FUNCTION,
)
