"""Some models put each answer between tags, such as <response>. Those are markup, not text."""

import re
from typing import NamedTuple

from headway.router.text.chat_template import GREETING, Chat, ChatTemplate
from headway.router.text.efforts import effort_variables
from headway.router.text.reader import Reader, Reading


class Wrapper(NamedTuple):
    opener: str
    closer: str


# These count wherever a template has them: some only ask for them, or take them out of answers.
KNOWN = (
    Wrapper("<response>", "</response>"),
    Wrapper("<answer>", "</answer>"),
    Wrapper("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
)

_ANSWER = "Hello there"
_WRAPPED = re.compile(rf"(([<\[]\|?)([\w:-]+\|?[>\]]))\s*{_ANSWER}\s*(\2/\3)")


def find_wrapper(template: ChatTemplate) -> tuple[Wrapper | None, bool]:
    """And whether every answer has it. Granite's template asks for it only along with a thought."""
    chat = [*GREETING, {"role": "assistant", "content": _ANSWER}, *GREETING]
    plain, thinking = (
        template.try_render(Chat(chat, variables=variables)) or ""
        for variables in ({}, effort_variables("high"))
    )
    if found := _WRAPPED.search(plain) or _WRAPPED.search(thinking):
        wrapper = Wrapper(found[1], found[4])
    elif known := [one for one in KNOWN if one.opener in template.source]:
        wrapper = known[0]
    else:
        return None, False
    return wrapper, wrapper.opener in plain or wrapper.opener not in thinking


class Unwrapper:
    """Drops an opener that begins the text, a closer that ends it, and the space next to them."""

    def __init__(self, wrapper: Wrapper) -> None:
        self._wrapper = wrapper
        self._reader = Reader()
        self._text = ""
        self._reading = self._read()

    def push(self, piece: str, *, last: bool) -> str:
        self._reader.feed(piece, last=last)
        next(self._reading, None)
        text = self._text if last else self._text.rstrip()
        self._text = self._text[len(text) :]
        return text

    def _read(self) -> Reading[None]:
        reader, (opener, closer) = self._reader, self._wrapper
        is_wrapped = yield from reader.accept(opener)
        if is_wrapped:
            yield from reader.skip_space()
        is_quoting = False  # The text has opened such a tag itself.
        while tag := (yield from reader.stream_until(self._wrapper, self._add)):
            if tag == closer and (is_wrapped or not is_quoting) and (yield from reader.ends_turn()):
                self._text = self._text.rstrip()
                return
            is_quoting = tag == opener
            self._add(tag)

    def _add(self, text: str) -> None:
        self._text += text
        self._reader.take()
