"""What describes a model's way of writing tool calls."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headway.router.text.json_text import Json
from headway.router.text.reader import Reader, Reading
from headway.router.text.tool_formats.calls import Calls

ID = "{id}"  # Stands for a call's id in `Shape.after_name`.


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def unquoted(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


@dataclass(frozen=True)
class Tags:
    """The markup of arguments that are written one by one, with no quotes."""

    key: str
    key_end: str
    value: str
    value_end: str
    end: str  # Of all the arguments.
    padding: str = ""  # On both sides of a value.

    @property
    def before_value(self) -> str:
        return f"{self.key_end}\n{self.value}" if self.value else self.key_end

    def spell(self, key: str, value: Any) -> str:
        padded = self.padding + unquoted(value) + self.padding
        return f"{self.key}{key}{self.before_value}{padded}{self.value_end}\n"


@dataclass(frozen=True)
class Shape:
    """The text of a turn's calls after the opener, in order. By default, a list in JSON.

    Earlier calls are spelt from this, and grammars are built from it. Its newlines are optional.
    """

    start: str = "["
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    after_arguments: str = "}"
    between_calls: str = ", "
    end: str = "]"
    id_pattern: str = ""
    tags: Tags | None = None  # Without them, the arguments are JSON.

    def spell(self, calls: Sequence[Json]) -> str:
        return self.start + self.between_calls.join(map(self._spell_one, calls)) + self.end

    def _spell_one(self, call: Json) -> str:
        arguments = call["arguments"]
        if self.tags and isinstance(arguments, dict):
            spelt = "".join(self.tags.spell(key, value) for key, value in arguments.items())
        else:
            spelt = to_json(arguments)
        after_name = self.after_name.replace(ID, call.get("id", "0").rpartition(":")[2])
        return f"{self.before_name}{call['name']}{after_name}{spelt}{self.after_arguments}"


JSON_LIST = Shape()


@dataclass(frozen=True)
class ToolFormat:
    """A call begins with an opener. In every format, {"name": ..., "arguments": ...} or a list of
    those is understood after it too."""

    name: str
    is_in: Callable[[str], bool]  # Whether a chat template asks for this format.
    openers: tuple[str, ...]
    shape: Shape
    variants: Mapping[str, Shape] = field(default_factory=dict)  # By what their templates have.
    closer: str = ""
    read: Callable[[Reader, Calls], Reading[None]] | None = None  # What follows, if it is no JSON.
    markers: tuple[str, ...] = ()  # Other parts of the markup that may be special tokens.
    # Where the model leaves the opener out, a call begins with this marker from `before_name`,
    inner_opener: str = ""
    named_openers: tuple[str, ...] = ()  # or with one of these, which have a place for its name.
    is_bare: bool = False  # A call at the start of the answer needs no opener.
    is_single: bool = False  # The template takes only one call in a message.

    @property
    def markup(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.openers, self.closer, *self.markers)))

    def shape_for(self, template: str) -> Shape:
        return next((one for sign, one in self.variants.items() if sign in template), self.shape)

    def spell(self, calls: Sequence[Json], template: str = "") -> str:
        return ("" if self.is_bare else self.openers[0]) + self.shape_for(template).spell(calls)
