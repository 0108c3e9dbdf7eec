"""Kimi K2: an opener, and then for each call BEGIN functions.name:number ARGUMENTS {...} END.

What stands for the name is the call's id too. The number counts the calls of the whole chat.
"""

import re

from headway.router.text.reader import Reader, Reading
from headway.router.text.tool_formats.calls import Calls
from headway.router.text.tool_formats.format import ID, Shape, ToolFormat
from headway.router.text.tool_formats.json_calls import read_header, read_section

OPENER, CLOSER = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
BEGIN, ARGUMENTS, END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
PREFIX, NUMBER = "functions.", "[0-9]{1,6}"


def is_id(text: str, name: str) -> bool:
    return bool(re.fullmatch(NUMBER, text.removeprefix(f"{PREFIX}{name}:"))) and ":" in text


def _read_name(reader: Reader, calls: Calls) -> Reading[None]:
    id = yield from read_header(reader, ARGUMENTS)
    name = id.removeprefix(PREFIX).partition(":")[0]
    calls.begin(name, id if is_id(id, name) else "")


FORMAT = ToolFormat(
    name="kimi",
    # Its first template declares tools, and writes no calls.
    is_in=lambda template: OPENER in template or "<|im_system|>tool_declare" in template,
    openers=(OPENER,),
    closer=CLOSER,
    shape=Shape("", BEGIN + PREFIX, f":{ID}{ARGUMENTS}", END, "", CLOSER, id_pattern=NUMBER),
    read=lambda reader, calls: read_section(reader, calls, BEGIN, _read_name, END),
    markers=(BEGIN, ARGUMENTS, END),
    inner_opener=BEGIN,
)
