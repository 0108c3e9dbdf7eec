"""Takes tool calls out of a stream of text. How it was cut into pieces makes no difference."""

import re
from typing import NamedTuple

from headway.router.text.reader import MAX_WORD_LENGTH, BrokenMarkup, Reader, Reading
from headway.router.text.tool_formats.calls import Calls
from headway.router.text.tool_formats.json_calls import read_json_calls
from headway.router.text.tools import ToolUse
from headway.v1.inference_pb2 import ToolCall, ToolCallDelta

_FIRST_KEYS = ('"name"', '"type"')  # Of a bare call. Other JSON is an answer, and is not held up.
_NAME_PART = re.compile(r"[\w-]", re.ASCII)


class Parsed(NamedTuple):
    text: str
    calls: list[ToolCall]
    deltas: list[ToolCallDelta]


class ToolCallParser:
    """Markup that is broken or unfinished comes out as text. Space before a call is dropped, and
    so is space that ends the output after one.

    Some markup may be a draft or a quotation: any in a thought, and any without its opener.
    It is held back, and is a call only if it ends the turn.
    """

    def __init__(self, tools: ToolUse, *, in_thought: bool = False) -> None:
        self._tools = tools
        self._format = tools.format
        self._in_thought = in_thought
        self._openers = tools.format.openers if tools.format else ()
        self._inner_openers = _inner_openers(tools, in_thought)
        self._reader = Reader()
        self._calls = Calls(
            self._reader,
            tools.callable,
            tools.used_ids,
            single=tools.single,
            enforced=tools.enforced,
        )
        self._text = ""
        self._space = ""  # Held, in case a call follows it.
        self._last = ""  # The last character of the text since a call, other than space.
        self._reading = self._read()
        self.done = False  # Whether the request allows no more calls.

    @property
    def count(self) -> int:
        return self._calls.count

    def push(self, piece: str, *, last: bool, cut: bool = False) -> Parsed:
        """`cut`: this is the last piece, but the model has not ended its turn with it."""
        self._reader.feed(piece, last=last, cut=cut)
        next(self._reading, None)
        text = self._text
        self._text = ""
        return Parsed(text, *self._calls.take())

    def _read(self) -> Reading[None]:
        reader = self._reader
        openers = (*self._openers, *self._inner_openers)
        ends_with_call = False
        if not self._in_thought and (yield from self._is_bare_call()):
            ends_with_call = yield from self._take_calls("")
        while not self._calls.is_full:
            yield from reader.skip_space()
            if ends_with_call and (yield from reader.is_at_end()):
                return
            self._add_text(reader.take())
            opener = yield from reader.stream_until(openers, self._add_text)
            if not opener:
                self._text += self._space
                return
            reader.take(but=opener)
            ends_with_call = yield from self._take_calls(opener)
        self.done = True

    def _is_bare_call(self) -> Reading[bool]:
        """A forced list has no opener if the prompt ends with it, or if there is no format."""
        reader = self._reader
        is_call = ""
        if self._tools.forced and (yield from reader.accept("[")):
            is_call = yield from reader.accept("{")
        elif self._format and self._format.is_bare and (yield from reader.accept("{")):
            is_call = yield from reader.accept(*_FIRST_KEYS)
        reader.position = 0
        return bool(is_call)

    def _take_calls(self, opener: str) -> Reading[bool]:
        """Whether the markup that begins with this opener was all calls."""
        reader, calls, count = self._reader, self._calls, self.count
        calls.has_opener = opener not in self._inner_openers and not self._in_thought
        calls.end = 0
        if not (yield from self._is_meant(opener)):
            self._add_text(reader.take())
            return False
        try:
            yield from self._read_calls(calls, opener)
        except BrokenMarkup:
            self._go_back(calls, opener)
            calls.forget()
            self._space = "" if self.count > count else self._space
            self._add_text(reader.take()[calls.end :])
            return False
        reader.take()
        self._space = ""
        self._last = ""
        return True

    def _is_meant(self, opener: str) -> Reading[bool]:
        """If not, the reader is left after what is text. Otherwise it is after the opener."""
        reader, format = self._reader, self._format
        is_inner = opener in self._inner_openers
        if format is None or self._calls.has_opener:
            return True
        if _NAME_PART.match(opener) and not self._space and _NAME_PART.match(self._last):
            return False  # The end of a longer name.
        is_json = is_inner and format.read is None  # Only a closer tells it from an answer.
        schemas = self._tools.callable
        if (self._in_thought or format.shape.tags) and self._last and "\n" not in self._space:
            # Within a line, no grammar has watched for it.
            schemas = {name: schemas[name] for name in schemas.keys() - self._tools.enforced}
        trial = Calls(reader, schemas)
        following = opener
        try:
            while following:
                is_closed = yield from self._read_calls(trial, following)
                if is_json and format.closer and not is_closed:
                    return False
                if (yield from reader.ends_turn()):
                    reader.position = len(opener)
                    return True
                following = yield from reader.accept(*self._openers, *self._inner_openers)
                trial.has_opener = following in self._openers and not self._in_thought
        except BrokenMarkup:
            self._go_back(trial, opener)
        return False

    def _read_calls(self, calls: Calls, opener: str) -> Reading[bool]:
        """What follows an opener. Returns whether a closer ended it."""
        reader, format = self._reader, self._format
        if opener in self._inner_openers:
            reader.position -= len(opener)
        if format is None or format.read is None or (yield from reader.peek("{", "[")):
            yield from read_json_calls(reader, calls)
        else:
            yield from format.read(reader, calls)
        if format is None or not format.closer or calls.is_full:
            return False
        return bool((yield from reader.accept(format.closer)))

    def _go_back(self, calls: Calls, opener: str) -> None:
        """What was taken for a name may hold the opener of a real call."""
        reader = self._reader
        is_short = not calls.has_begun and reader.position - calls.end <= 2 * MAX_WORD_LENGTH
        reader.position = max(len(opener), calls.end if is_short else reader.position)

    def _add_text(self, text: str) -> None:
        kept = text.rstrip()
        if kept:
            self._text += self._space + kept
            self._space = ""
            self._last = kept[-1]
        self._space += text[len(kept) :]


def _inner_openers(tools: ToolUse, in_thought: bool) -> tuple[str, ...]:
    """How a call begins that has no opener. A grammar does not watch for those with a name in
    them, so an enforced tool has none."""
    if (format := tools.format) is None:
        return ()
    if format.is_bare:
        return tuple(f"{{{key}" for key in _FIRST_KEYS if in_thought)
    names = [name for name in tools.callable if name not in tools.enforced]
    named = (opener % name for opener in format.named_openers for name in names)
    return tuple(filter(None, (format.inner_opener, *named)))
