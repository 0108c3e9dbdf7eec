"""DeepSeek V3.1: an opener, and then for each call BEGIN name SEPARATOR {...} END.

V3 and R1 write the word `function` in place of the name, which follows with the JSON in a fence.
"""

from headway.router.text.reader import Reader, Reading
from headway.router.text.tool_formats.calls import Calls
from headway.router.text.tool_formats.format import Shape, ToolFormat
from headway.router.text.tool_formats.json_calls import read_header, read_section


def _token(words: str) -> str:
    bar, space = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{words.replace(' ', space)}{bar}>"


OPENER, CLOSER = _token("tool calls begin"), _token("tool calls end")
BEGIN, SEPARATOR, END = _token("tool call begin"), _token("tool sep"), _token("tool call end")
FENCE = "```json"

_FENCED = Shape("", f"{BEGIN}function{SEPARATOR}", f"\n{FENCE}\n", f"\n```{END}", "\n", CLOSER)


def _read_name(reader: Reader, calls: Calls) -> Reading[None]:
    name = yield from read_header(reader, SEPARATOR)
    if name == "function" and not (yield from reader.peek("{")):
        name = yield from read_header(reader, FENCE)
    calls.begin(name)


FORMAT = ToolFormat(
    name="deepseek",
    is_in=lambda template: OPENER in template,
    openers=(OPENER,),
    closer=CLOSER,
    shape=Shape("", BEGIN, SEPARATOR, END, between_calls="", end=CLOSER),
    variants={FENCE: _FENCED},
    read=lambda reader, calls: read_section(reader, calls, BEGIN, _read_name, END),
    markers=(BEGIN, SEPARATOR, END),
    inner_opener=BEGIN,
)
