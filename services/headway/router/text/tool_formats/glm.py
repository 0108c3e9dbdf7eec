"""GLM 4.5 and later: <tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value>..."""

from headway.router.text.reader import Reader, Reading
from headway.router.text.tool_formats.calls import Calls
from headway.router.text.tool_formats.format import Shape, Tags, ToolFormat
from headway.router.text.tool_formats.hermes import CLOSER, OPENER
from headway.router.text.tool_formats.tagged import TaggedArguments

TAGS = Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", end=CLOSER)


def _read(reader: Reader, calls: Calls) -> Reading[None]:
    calls.begin((yield from reader.name()))
    yield from TaggedArguments(reader, calls, TAGS, next_call=(OPENER,)).read()


FORMAT = ToolFormat(
    name="glm",
    is_in=lambda template: OPENER in template and TAGS.key in template,
    openers=(OPENER,),
    closer=CLOSER,
    shape=Shape("", "", "\n", CLOSER, between_calls=f"\n{OPENER}", end="", tags=TAGS),
    read=_read,
    markers=(TAGS.key, TAGS.key_end, TAGS.value, TAGS.value_end),
    named_openers=(f"%s{TAGS.key}", f"%s\n{TAGS.key}"),
)
