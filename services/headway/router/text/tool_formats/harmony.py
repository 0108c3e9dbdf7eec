"""gpt-oss: a message to a function, as in <|channel|>commentary to=functions.name<|message|>{...}

The recipient may also stand before the channel.
"""

import re

from headway.router.text.channels import CHANNEL, MARKERS, MESSAGE, START
from headway.router.text.reader import Reader, Reading
from headway.router.text.tool_formats.calls import Calls
from headway.router.text.tool_formats.format import Shape, ToolFormat
from headway.router.text.tool_formats.json_calls import read_arguments

RECIPIENT = "to=functions."
OPENER = f"{CHANNEL}commentary {RECIPIENT}"

_OPENERS = (OPENER, f"{CHANNEL}analysis {RECIPIENT}", RECIPIENT)
# A message that has not been ended leaves the next one's start in the text.
_STARTED = (f"{START}assistant{OPENER}", f"{START}assistant {RECIPIENT}")


def _read(reader: Reader, calls: Calls) -> Reading[None]:
    header, _ = yield from reader.word_until(MESSAGE)
    calls.begin(re.split(r"[\s<]", header)[0])
    yield from read_arguments(reader, calls)


FORMAT = ToolFormat(
    name="harmony",
    is_in=lambda template: CHANNEL in template and "functions." in template,
    openers=(*_OPENERS, *_STARTED),
    shape=Shape("", "", MESSAGE, "", between_calls=OPENER, end=""),
    read=_read,
    markers=MARKERS,
    is_single=True,
)
