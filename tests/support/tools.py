"""Tools, and variants of the tiny model whose templates have a place for them."""

import json
import shutil

from headway.v1.inference_pb2 import Tool
from tests.support import tiny

PLACE = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Lomé"]}},
}
TOOLS = [Tool(name="weather", parameters=json.dumps(PLACE)), Tool(name="now")]

_LISTED = "{% if tools %}<|role|>tools<|say|>{{ tools | tojson }}{% endif %}"
_CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
TEMPLATES = {
    "granite": "{# <|tool_call|> #}" + _LISTED + tiny.TEMPLATE,
    "hermes": _LISTED + tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + _CALLS),
}


def with_template(model, folder, name):
    shutil.copytree(model, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    return folder
