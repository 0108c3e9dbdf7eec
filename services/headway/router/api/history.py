"""Builds a chat's messages from the pieces that Messages and Responses send."""

import re
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from headway.v1.inference_pb2 import ChatMessage, ToolCall

# Coding agents send this line with a value that changes in each request.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)

Verbosity = Literal["low", "medium", "high"]
_VERBOSITIES = {"low": "Keep your answers brief.", "high": "Answer thoroughly and in detail."}


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    answered_call: str = ""
    is_error: bool = False


class History:
    """Neighbouring pieces of one role become one message, as chat templates expect."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._notes: list[str] = []  # System messages that came between a call and its result.

    def add_text(self, role: str, text: str) -> None:
        if role not in ("system", "developer"):
            self._turn(role).texts.append(text)
        elif not _BILLING_LINE.fullmatch(text):
            self._add_system_text(_BILLING_LINE.sub("", text))

    def add_thought(self, text: str) -> None:
        self._turn("assistant").thoughts.append(text)

    def add_call(self, id: str, name: str, arguments: str) -> None:
        self._turn("assistant").calls.append(ToolCall(id=id, name=name, arguments=arguments))

    def add_result(
        self, call_id: str, text: str, *, is_error: bool = False, is_whole: bool = True
    ) -> None:
        texts = [text] if is_whole else [text, "This result is incomplete."]
        self._turns.append(
            _Turn("tool", [*texts, *self._notes], answered_call=call_id, is_error=is_error)
        )
        self._notes = []

    def messages(self) -> list[ChatMessage]:
        self._give_notes_to_user()
        return [
            ChatMessage(
                role=turn.role,
                content="\n".join(turn.texts),
                reasoning="\n".join(turn.thoughts),
                tool_calls=turn.calls,
                tool_call_id=turn.answered_call,
                is_error=turn.is_error,
            )
            for turn in self._turns
        ]

    def _add_system_text(self, text: str) -> None:
        """Many templates refuse a late one, or move it to the front, which would spoil the cached
        prefix. So it stays where it is, as the user's. Within a tool loop it joins a result: at a
        user's message there, Mistral's templates fail, and Qwen's drop the earlier thoughts."""
        if not self._turns:
            self._turn("system").texts.append(text)
        elif self._turns[-1].role in ("system", "tool"):
            self._turns[-1].texts.append(text)
        elif self._turns[-1].calls:
            self._notes.append(text)
        else:
            self._turn("user").texts.append(text)

    def _give_notes_to_user(self) -> None:
        """For when no result has come."""
        if self._notes:
            self._turns.append(_Turn("user", self._notes))
            self._notes = []

    def _turn(self, role: str) -> _Turn:
        if role == "user":
            self._give_notes_to_user()
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def add_guidance(messages: list[ChatMessage], verbosity: Verbosity, about_format: str) -> None:
    """Templates have no place for these two, so they join the first message. A system message of
    their own would take the place of the template's default one."""
    lines = [_VERBOSITIES[verbosity]] if verbosity in _VERBOSITIES else []
    lines += [f"The JSON that you answer with: {about_format}"] if about_format else []
    if not lines or not messages:
        return
    if messages[0].role not in ("system", "developer", "user"):
        messages.insert(0, ChatMessage(role="system"))
    messages[0].content = "\n".join(filter(None, [messages[0].content, *lines]))


def forget_thoughts(messages: list[ChatMessage], kept_turns: int) -> None:
    """But for those of the assistant's last turns. A turn lasts until the user speaks again."""
    spans = groupby(messages, lambda message: message.role == "user")
    turns = [list(span) for is_user, span in spans if not is_user]
    for turn in turns[::-1][kept_turns:]:
        for message in turn:
            message.reasoning = ""
