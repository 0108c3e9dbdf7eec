"""Renders chats with a model's Jinja template, in the dialect that transformers uses."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from headway.common.errors import HeadwayError, RequestError, first_line, invalid
from headway.common.model.model_files import named_tokens
from headway.router.text.json_text import Json
from headway.router.text.template_files import given_templates, model_templates

_OWN_VARIABLES = {"messages", "tools", "documents", "add_generation_prompt"}
_NO_TEXT = (dict, list, int, float, type(None))

GREETING = ({"role": "user", "content": "Hi"},)


@dataclass(frozen=True)
class Chat:
    """All that a request gives its template."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    documents: Sequence[Json] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatTemplate:
    def __init__(self, folder: Path, override: str | None = None) -> None:
        """`override` is a file's path, or a template itself."""
        self.tokens = named_tokens(folder)
        environment = _Environment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._reserved = _OWN_VARIABLES | self.tokens.keys() | environment.globals.keys()
        try:
            named = model_templates(folder) if override is None else given_templates(override)
            self.source = named.get("default", "")
            self.tool_source = named.get("tool_use") or self.source  # For chats that have tools.
            sources = {self.source, self.tool_source}
            self._compiled = {source: environment.from_string(source) for source in sources}
        except (jinja2.TemplateError, OSError, UnicodeError) as error:
            where = f"in {folder}" if override is None else "of --chat-template"
            cause = first_line(error)
            raise HeadwayError(f"the chat template {where} is broken: {cause}") from None
        self._reads_only_parts = False
        if not self._shows("a text"):
            self._reads_only_parts = self._shows(_as_parts("a text"))

    def _shows(self, content: Any) -> bool:
        return "a text" in (self.try_render(Chat([{"role": "user", "content": content}])) or "")

    def source_for(self, chat: Chat) -> str:
        return self.tool_source if chat.tools else self.source

    def render(self, chat: Chat) -> str:
        if not self.source_for(chat):
            raise invalid(
                "this model has no chat template: send a prompt in place of messages, "
                "or start the router with --chat-template"
            )
        for name in self._reserved & chat.variables.keys():
            raise invalid(f"chat_template_kwargs cannot set {name}, which the server sets")
        if not chat.continue_final_message:
            return self._render(chat, chat.messages)
        # The space after the mark shows whether the template trims a message.
        *earlier, last = chat.messages
        mark = secrets.token_hex(16)
        text = self._render(chat, [*earlier, last | {"content": f"{last['content']}{mark} "}])
        before, found, after = text.rpartition(mark)
        if not found:
            raise invalid("continue_final_message: the chat template leaves the last message out")
        return before if after.startswith(" ") else before.rstrip()

    def try_render(self, chat: Chat) -> str | None:
        """None if the template refuses the chat."""
        try:
            return self.render(chat)
        except RequestError:
            return None

    def _render(self, chat: Chat, messages: Sequence[Json]) -> str:
        if self._reads_only_parts:  # As the templates of models that also see pictures do.
            messages = [one | {"content": _as_parts(one["content"])} for one in messages]
        own = {
            "messages": list(messages),
            "tools": list(chat.tools) or None,
            "documents": list(chat.documents) or None,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        template = self._compiled[self.source_for(chat)]
        try:
            return template.render({**chat.variables, **self.tokens, **own})
        except Exception as error:  # A template can fail in any way that Python can.
            raise invalid(
                f"the model's chat template refused the messages: {first_line(error)}"
            ) from None


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Verbatim(str):
    """Text that a template's `tojson` leaves as it is."""


class Written(dict[str, Any]):
    """An object whose JSON is the text that it was read from."""

    def __init__(self, value: Json, text: str) -> None:
        super().__init__(value)
        self._text = text

    def __str__(self) -> str:
        return self._text


class _Environment(ImmutableSandboxedEnvironment):
    """Templates add to a string what need not be one: DeepSeek's a call's arguments, and gpt-oss's
    a parameter's default. Such a value is added as JSON."""

    intercepted_binops = frozenset("+")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str) and isinstance(right, _NO_TEXT):
            return left + _to_json(right)
        if isinstance(right, str) and isinstance(left, _NO_TEXT):
            return _to_json(left) + right
        return left + right


class _GenerationTag(Extension):
    """It marks an assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]  # Jinja's is not a ClassVar.

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    if isinstance(value, Verbatim | Written):
        return str(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
