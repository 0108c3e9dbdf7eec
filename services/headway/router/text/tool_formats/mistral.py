"""Mistral: [TOOL_CALLS]name[CALL_ID]id[ARGS]{...}, where the id is optional.

Its older models write a JSON list after the opener.
"""

from dataclasses import replace

from headway.router.text.reader import Reader, Reading
from headway.router.text.tool_formats.calls import Calls
from headway.router.text.tool_formats.format import ID, JSON_LIST, Shape, ToolFormat
from headway.router.text.tool_formats.json_calls import read_arguments, read_header

OPENER, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

_NAMED = Shape("", "", ARGUMENTS, "", between_calls=OPENER, end="")
_WITH_ID = replace(_NAMED, after_name=CALL_ID + ID + ARGUMENTS, id_pattern="[a-zA-Z0-9]{9}")


def _read(reader: Reader, calls: Calls) -> Reading[None]:
    name, _, id = (yield from read_header(reader, ARGUMENTS)).partition(CALL_ID)
    calls.begin(name.strip(), id if id.isascii() and id.isalnum() else "")
    yield from read_arguments(reader, calls)


FORMAT = ToolFormat(
    name="mistral",
    is_in=lambda template: OPENER in template,
    openers=(OPENER,),
    shape=JSON_LIST,
    variants={CALL_ID: _WITH_ID, ARGUMENTS: _NAMED},
    read=_read,
    markers=(CALL_ID, ARGUMENTS),
    named_openers=(f"%s{ARGUMENTS}", f"%s{CALL_ID}"),
)
