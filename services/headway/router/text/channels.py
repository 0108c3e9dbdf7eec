"""Splits gpt-oss's output, which is a series of messages in Harmony's channels.

Its makers' library downloads a vocabulary when it is first used, so it cannot serve offline.
"""

from headway.router.text.reader import BrokenMarkup, Reader, Reading

CHANNEL, MESSAGE, END, START = "<|channel|>", "<|message|>", "<|end|>", "<|start|>"
CONSTRAIN = "<|constrain|>"
MARKERS = (CHANNEL, MESSAGE, END, START, CONSTRAIN)


class ChannelParser:
    """The channel `analysis` is the thought. The others are the answer. A message that has a
    recipient goes into the answer with its header, for the parser of tool calls."""

    def __init__(self) -> None:
        self.has_thought = False
        self.is_answering = False
        self._reader = Reader()
        self._thought: list[str] = []
        self._answer: list[str] = []
        self._reading = self._read_messages()

    def push(self, piece: str, *, last: bool) -> tuple[str, str]:
        """The new text of the thought, and that of the answer."""
        self._reader.feed(piece, last=last)
        next(self._reading, None)
        texts = "".join(self._thought), "".join(self._answer)
        self._thought.clear()
        self._answer.clear()
        return texts

    def _read_messages(self) -> Reading[None]:
        reader = self._reader
        has_answer = False
        while not (yield from reader.is_at_end()):
            is_thought = yield from self._read_header()
            self.is_answering = not is_thought
            header = reader.take()
            if is_thought:
                self._thought.append("\n" if self.has_thought else "")
                self.has_thought = True
            else:
                self._answer.append("\n" + header if has_answer else header)
                has_answer = True
            body = self._thought if is_thought else self._answer
            if (yield from reader.stream_until((END,), body.append)):
                self.is_answering = True
            reader.take()

    def _read_header(self) -> Reading[bool]:
        """Whether a thought follows. A header that is to stay in the answer is left to be taken."""
        reader = self._reader
        yield from reader.accept(f"{START}assistant", after_space=False)
        if not (yield from reader.peek(CHANNEL, "to=")):
            return False
        try:
            header, _ = yield from reader.word_until(MESSAGE)
        except BrokenMarkup:
            return False
        channel = header.partition(CHANNEL)[2]
        if "to=" in header or not channel.startswith(("analysis", "commentary", "final")):
            reader.take(but=header + MESSAGE)
            return False
        reader.take()
        return channel.startswith("analysis")
