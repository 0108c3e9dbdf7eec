"""OpenAI's custom tools, whose input is plain text. The model sees a function of one string."""

import json
import re
from typing import Literal

from headway.common.errors import invalid
from headway.router.api.bodies import Body, JsonObject, make_tool, object_schema
from headway.router.api.openai.lark_regex import lark_to_regex
from headway.v1.inference_pb2 import Tool

_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")


class Grammar(Body):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class InputFormat(Grammar):
    """A chat has the grammar's fields in `grammar`, and Responses has them here."""

    type: Literal["text", "grammar"]
    grammar: Grammar | None = None

    def check(self) -> None:
        if self.type == "grammar" and not (self.grammar or self).definition:
            self.refuse("definition", "Field required")


def custom_tool(name: str, description: str, format: InputFormat | None) -> Tool:
    text: JsonObject = {"type": "string", "description": "The whole input, as plain text."}
    if format is not None and format.type == "grammar":
        grammar = format.grammar or format
        pattern = _ANCHORS.sub("", grammar.definition)
        if grammar.syntax == "lark":
            text["description"] += f" It follows this Lark grammar:\n{grammar.definition}"
            try:
                pattern = lark_to_regex(grammar.definition)
            except ValueError as error:
                raise invalid(f"the grammar in the format of {name[:64]!r}: {error}") from None
        text["pattern"] = f"^(?:{pattern})$"
    schema = object_schema({"input": text}, "input")
    return make_tool(name, description, schema, strict="pattern" in text)


def as_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def as_input(arguments: str) -> str:
    """A model may have given the one string another name. Any other arguments stay JSON."""
    values = list(json.loads(arguments or "{}").values()) or [""]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
