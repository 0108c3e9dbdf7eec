"""Renders a chat so that no part of it is lost, or refuses it by the part's name.

Templates leave out what they do not expect. To find out what, the chat is first rendered with a
numbered mark in place of each part. A chat whose marks all come through is left as it is.
"""

import re
import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from headway.common.errors import RequestError, invalid
from headway.router.text import rewrites
from headway.router.text.chat_template import GREETING, Chat, ChatTemplate
from headway.router.text.json_text import Json
from headway.router.text.shown_schemas import completed
from headway.router.text.tool_formats.format import ToolFormat, to_json
from headway.router.text.tool_history import (
    fit_history,
    one_call_each,
    with_calls_spelt,
    with_each_call,
    with_function,
)

Rewrite = Callable[[list[Json]], Iterable[Json]]

SAMPLED_MESSAGES = 32

_MARK = f"m{secrets.randbits(64)}x"  # In digits, which no change of case alters.
_MARKED = re.compile(rf"{_MARK}(\d+)x", re.IGNORECASE)


class Part(NamedTuple):
    kind: str  # Which rewrites may help.
    name: str  # For the client.


class Fitter:
    def __init__(self, template: ChatTemplate, format: ToolFormat | None) -> None:
        self._template = template
        self._format = format
        # A template that does not even show a question is no rendering of chats.
        self._shows_messages = not self._lost(*_marked(Chat(GREETING)))

    def render(self, chat: Chat) -> str:
        first, *others = chat.messages
        is_question = first["role"] == "user" and "tool_calls" not in first
        if is_question and not others and not chat.documents:
            return self._render(chat)
        return self._render(_rewrite(chat, self._rewrites(chat)))

    def _rewrites(self, chat: Chat) -> list[Rewrite]:
        """Those that bring every part through."""
        marked, parts = _marked(chat)
        lost = self._lost(marked, parts) if self._shows_messages else []
        chosen: list[Rewrite] = []
        if lost is None:
            chosen, lost = self._past_refusal(chat, marked, parts)
        elif lost and len(chat.messages) > 2 * SAMPLED_MESSAGES:
            guess = self._guess(chat)
            if guess and self._lost(_rewrite(marked, guess), parts) == []:
                return guess
        for kind, options in self._options(chat).items():
            for option in options:
                if not any(part.kind == kind for part in lost):
                    break
                left = self._lost(_rewrite(marked, [*chosen, *option]), parts)
                if left is not None and len(left) < len(lost):
                    chosen += option
                    lost = left
        if lost:
            raise invalid(f"the model's chat template has no place for {lost[0].name}")
        return chosen

    def _guess(self, chat: Chat) -> list[Rewrite]:
        """From the start of a long chat, since a template's time may grow with its square."""
        try:
            return self._rewrites(replace(chat, messages=chat.messages[:SAMPLED_MESSAGES]))
        except RequestError:
            return []

    def _past_refusal(
        self, chat: Chat, marked: Chat, parts: list[Part]
    ) -> tuple[list[Rewrite], list[Part]]:
        """A refusal does not say which part is at fault. If these do not help, it stands, and
        is given for the fault that they leave."""
        options = self._options(marked)
        for roles in ([], *options["instruction"]):
            for arguments in ([], *options["malformed"]):
                chosen = [*roles, *arguments]
                if chosen and (lost := self._lost(_rewrite(marked, chosen), parts)) is not None:
                    return chosen, lost
        return (chosen if self._template.try_render(chat) is None else []), []

    def _options(self, chat: Chat) -> dict[str, list[list[Rewrite]]]:
        """By the kind of part that is lost, with the least change first."""
        source = self._template.source_for(chat)
        spell = partial(with_calls_spelt, format=self._format, template=source)
        spelt: Rewrite = partial(map, spell)
        calls: list[list[Rewrite]] = [[one_call_each], [rewrites.text_before_calls], [spelt]]
        steps = rewrites.INSTRUCTION_STEPS
        return {
            "instruction": [list(steps[:count]) for count in range(1, len(steps) + 1)],
            "malformed": [[rewrites.arguments_as_objects]],
            "call": calls,
            "preamble": [
                [rewrites.earlier_text_before_calls],
                [rewrites.text_before_calls],
                [spelt],
                [rewrites.text_in_result],
            ],
            "tool": [[one_call_each], [rewrites.neighbours_joined], [rewrites.results_as_users]],
            "text": [[rewrites.neighbours_joined]],
        }

    def _lost(self, marked: Chat, parts: list[Part]) -> list[Part] | None:
        """None if the template refuses the chat."""
        try:
            shown = set(map(int, _MARKED.findall(self._render(marked))))
        except RequestError:
            return None
        return [part for number, part in enumerate(parts) if number not in shown]

    def _render(self, chat: Chat) -> str:
        source = self._template.source_for(chat)
        chat = replace(chat, messages=fit_history(chat.messages, self._format, source))
        try:
            return self._template.render(chat)
        except RequestError:
            for plain in (False, True) if chat.tools else ():
                tools = [completed(tool, plain=plain) for tool in chat.tools]
                if (text := self._template.try_render(replace(chat, tools=tools))) is not None:
                    return text
            raise


def _rewrite(chat: Chat, steps: list[Rewrite]) -> Chat:
    messages = list(chat.messages)
    for step in steps:
        messages = list(step(messages))
    return replace(chat, messages=messages)


def _marked(chat: Chat) -> tuple[Chat, list[Part]]:
    """Thoughts get no mark: templates drop the earlier ones by design."""
    parts: list[Part] = []

    def mark(kind: str, name: str) -> str:
        parts.append(Part(kind, name))
        return f"{_MARK}{len(parts) - 1}x"

    def marked_call(name: str, call: Json) -> Json:
        arguments = call["function"]["arguments"]
        if not arguments:
            return with_function(call, name=mark("call", name))
        if isinstance(arguments, str):
            text = mark("call", name) + mark("malformed", name)
            return with_function(call, arguments=text) | {"text": text}
        arguments = {"value": mark("call", name)}
        return with_function(call, arguments=arguments) | {"text": to_json(arguments)}

    messages = []
    for index, message in enumerate(chat.messages):
        content = message["content"]
        if content.strip():
            name = f"messages[{index}], whose role is {message['role']}"
            content = mark(_kind(message), name)
        with_marks = partial(marked_call, f"messages[{index}].tool_calls")
        messages.append(with_each_call(message | {"content": content}, with_marks))
    documents = []
    for index, document in enumerate(chat.documents):
        texts = {key: len(value) for key, value in document.items() if isinstance(value, str)}
        key = "text" if "text" in texts else max(texts, key=texts.__getitem__, default="text")
        documents.append(document | {key: mark("document", f"documents[{index}]")})
    marked = replace(chat, messages=messages, documents=documents, continue_final_message=False)
    return marked, parts


def _kind(message: Json) -> str:
    if message["role"] in rewrites.INSTRUCTING:
        return "instruction"
    if message["role"] == "tool":
        return "tool"
    return "preamble" if "tool_calls" in message else "text"
