"""The rules of a grammar that has calls written in the model's format, and by their schemas."""

import json

from headway.router.text.channels import CHANNEL, CONSTRAIN, MESSAGE
from headway.router.text.constraints.lark import (
    ANY_TEXT,
    NEWLINE,
    check_size,
    either,
    literal,
    markup,
    spellings,
)
from headway.router.text.constraints.schema import schema_rule
from headway.router.text.constraints.schema_outline import outline_of
from headway.router.text.constraints.tagged_rules import TaggedRules
from headway.router.text.constraints.tagged_values import Unwritable
from headway.router.text.schema_walk import Schema
from headway.router.text.tool_formats import harmony
from headway.router.text.tool_formats.format import ID, JSON_LIST, ToolFormat
from headway.router.text.tools import ToolUse
from headway.router.text.vocabulary import Vocabulary
from headway.router.text.wrappers import Wrapper

LINES = r"/((.|\n)*\n)?\s*/"  # Any text that leaves the next word first on its line.


class CallRules:
    """Both methods give the rule `reply`. Harmony's call is a message of its own, so it is the
    rule `call_message` too."""

    def __init__(self, tools: ToolUse, vocabulary: Vocabulary, *, outline: bool) -> None:
        self._tools = tools
        self._vocabulary = vocabulary
        self._markers = tools.format.markup if tools.format else ()
        self._gap = NEWLINE if tools.shape is JSON_LIST else ""  # After an opener.
        tags = tools.shape.tags
        self._tagged = TaggedRules(tags, self._markup, vocabulary) if tags else None
        self._arguments: dict[str, str] = {}  # By tool, the name of its arguments' rule.
        self._rules: list[str] = []
        held = {
            name: {"type": "object"} | (schema if name in tools.enforced else {})
            for name, schema in tools.callable.items()
        }
        check_size(map(json.dumps, held.values()))  # Before the work of reading them through.
        for index, definition in enumerate(tools.definitions):
            if (name := definition["function"]["name"]) in held:
                lenient = name not in tools.strict
                schema = outline_of(held[name]) if outline and lenient else held[name]
                self._arguments[name] = f"arguments{index}"
                rule = self._arguments_rule(schema, f"tools[{index}].parameters", lenient)
                self._rules.append(f"arguments{index}: {rule}")
        self._rules += self._tagged.rules if self._tagged else []

    def forced(self, *, is_opened: bool) -> list[str]:
        """Only calls. `is_opened`: the prompt ends with the opener."""
        format = self._tools.format
        if format is harmony.FORMAT:
            return ["reply: call_message", *self._call_message()]
        if format is None or is_opened:
            return ["reply: calls", *self._calls()]
        opener = either(format.openers[:1], self._vocabulary)
        return [f"reply: {opener}{'?' if format.is_bare else ''} calls", *self._calls()]

    def chosen(self, answer: list[str], wrapper: Wrapper | None) -> list[str]:
        """The model chooses whether to call, but a call is well formed. `answer` has the rule
        `wrapped_answer`, if the request has a constraint."""
        format = self._tools.format
        assert format is not None  # Without one, only a forced call is accepted.
        if format is harmony.FORMAT:
            return [f"reply: {'wrapped_answer' if answer else ANY_TEXT}", *self._call_message()]
        if format.is_bare:
            return self._answer_or_bare_call(format, answer)
        if answer:
            opener = either(format.openers, self._vocabulary)
            return [f"reply: wrapped_answer | {opener} {self._gap} calls", *self._calls()]
        # Tokens such as <think> are no text to llguidance, so they are let through by number.
        passed = {
            *self._vocabulary.plain_added(but=self._following(format)),
            *self._vocabulary.special_among(wrapper or ()),
        }
        pieces = " | ".join(["text_and_calls", *(f"TEXT <[{id}]>" for id in sorted(passed))])
        return [f"reply: ({pieces})* TEXT", *self._calls()]

    def _markup(self, text: str) -> str:
        return markup(text, self._vocabulary, self._markers)

    def _arguments_rule(self, schema: Schema, source: str, lenient: bool) -> str:
        """Arguments that tags cannot hold to their schema are JSON, within the call's markup."""
        if self._tagged is None:
            return schema_rule(json.dumps(schema), source, lenient=lenient)
        try:
            return self._tagged.arguments(schema, source, lenient=lenient)
        except Unwritable:
            return f"{self._tagged.json(schema, source, lenient=lenient)} {NEWLINE}"

    def _named(self, after_name: str) -> list[str]:
        each = (f"{literal(name)} after_name {rule}" for name, rule in self._arguments.items())
        return [f"named: {' | '.join(each)}", f"after_name: {after_name}", *self._rules]

    def _calls(self) -> list[str]:
        """The rule `calls`, for all that follows an opener."""
        shape = self._tools.shape
        call = f"named {self._markup(shape.after_arguments)}"
        further = f"({self._markup(shape.between_calls + shape.before_name)} {call})*"
        after_name = f" /{shape.id_pattern}/ ".join(map(self._markup, shape.after_name.split(ID)))
        return [
            f"calls: {self._markup(shape.start + shape.before_name)} from_name",
            f"from_name: {call} {'' if self._tools.single else further} {self._markup(shape.end)}",
            *self._text_and_calls(),
            *self._named(after_name),
        ]

    def _following(self, format: ToolFormat) -> dict[str, str]:
        """By each text that begins a call, the rest."""
        following = dict.fromkeys(format.openers, f"{self._gap} calls")
        if inner := format.inner_opener:
            before_name = self._markup(self._tools.shape.before_name.partition(inner)[2])
            following[inner] = f"{before_name} from_name"
        return following

    def _text_and_calls(self) -> list[str]:
        """The rules `text_and_calls` and `thought_and_calls`: any text up to an opener, and the
        calls after it. A thought may mention an opener within a line, and so may any text a tag."""
        if (format := self._tools.format) is None or format.is_bare:
            return []
        ways: dict[str, list[str]] = {"text": [], "thought": []}
        rules = [f"TEXT: {ANY_TEXT}", f"LINES: {LINES}"]
        for index, (opener, rest) in enumerate(self._following(format).items()):
            spelt, *tokens = spellings(opener, self._vocabulary)
            is_tag = format.shape.tags and opener == format.inner_opener
            for place, before in (("text", "LINES" if is_tag else "TEXT"), ("thought", "LINES")):
                rules.append(f"{place}{index}[lazy]: {before} {spelt}")
                ways[place] += [f"{place}{index} {rest}", *(f"{before} {t} {rest}" for t in tokens)]
        return [*(f"{place}_and_calls: {' | '.join(ways[place])}" for place in ways), *rules]

    def _answer_or_bare_call(self, format: ToolFormat, answer: list[str]) -> list[str]:
        """The call is cut as JSON's own lexer would cut it, or it would shadow a JSON answer."""
        name_key, arguments_key = literal('"name"'), literal('"parameters"')
        each = " | ".join(
            f'{literal(json.dumps(name))} ", " {arguments_key} ": " {rule}'
            for name, rule in self._arguments.items()
        )
        text = "wrapped_answer" if answer else r"/\s*([^{\s](.|\n)*)?/"
        return [
            f"reply: {text} | {either(format.openers, self._vocabulary)}? call",
            f'call: "{{" {name_key} ": " ({each}) "}}"',
            *self._rules,
        ]

    def _call_message(self) -> list[str]:
        """The recipient stands after the channel, or before it."""
        vocabulary = self._vocabulary
        start = f"{markup(harmony.OPENER, vocabulary)} | {literal(' ' + harmony.RECIPIENT)}"
        channel = markup(f"{CHANNEL}commentary", vocabulary)
        hint = f'" " {markup(CONSTRAIN, vocabulary)}? "json"'
        after_name = f"({channel})? ({hint})? {markup(MESSAGE, vocabulary)}"
        return [f"call_message: ({start}) named", *self._named(after_name)]
