"""The tiny model with templates that write thoughts and calls as each family's published one does.

Their markers are special tokens, and they refuse what the published ones refuse.
"""

import json
import re

from tests.support import tiny

NINE = "{% if c.id|length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
ONE = "{% if not loop.first %}{{ raise_exception('one call in a message') }}{% endif %}"
ITEMS = "{% for k, v in f.arguments|items %}"


def deepseek(text):
    """In DeepSeek's own characters."""
    return text.replace("¦", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\u2581")


BEGIN, SEPARATOR, END = map(deepseek, ("<¦tool_call_begin¦>", "<¦tool_sep¦>", "<¦tool_call_end¦>"))
SECTION = tuple(map(deepseek, ("<¦tool_calls_begin¦>", "<¦tool_calls_end¦>")))

# By variant: the format, and what comes before the calls, for each, between two, and after them.
CALLS = {
    "granite": ("granite", "<|tool_call|>[", "{{ f|tojson }}", ", ", "]"),
    "hermes": ("hermes", "", "<tool_call>\n{{ f|tojson }}\n</tool_call>", "\n", ""),
    "llama": (
        "llama",
        "",
        ONE + """{{ '{"name": "' + f.name + '", "parameters": ' }}{{ f.arguments|tojson }}}""",
        "",
        "",
    ),
    "mistral list": ("mistral", "[TOOL_CALLS][", NINE + "{{ f|tojson }}", ", ", "]"),
    "mistral ids": (
        "mistral",
        "",
        NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments|tojson }}",
        "",
        "",
    ),
    "mistral": ("mistral", "", "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments|tojson }}", "", ""),
    "qwen": (
        "qwen-xml",
        "",
        "<tool_call>\n<function={{ f.name }}>\n" + ITEMS + "<parameter={{ k }}>\n"
        "{{ v|tojson if v is mapping or (v is sequence and v is not string) else v|string }}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>",
        "\n",
        "",
    ),
    "qwen python": (
        "qwen-xml",
        "",
        "<tool_call>\n<function={{ f.name }}>\n" + ITEMS + "<parameter={{ k }}>\n"
        "{{ v|string }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "\n",
        "",
    ),
    "glm": (
        "glm",
        "",
        "<tool_call>{{ f.name }}\n" + ITEMS + "<arg_key>{{ k }}</arg_key>\n"
        "<arg_value>{{ v if v is string else v|tojson }}</arg_value>\n{% endfor %}</tool_call>",
        "\n",
        "",
    ),
    "deepseek": (
        "deepseek",
        SECTION[0],
        f"{{{{ '{BEGIN}' + f.name + '{SEPARATOR}' + f.arguments + '{END}' }}}}",
        "",
        SECTION[1],
    ),
    "deepseek fenced": (
        "deepseek",
        SECTION[0],
        BEGIN + "function" + SEPARATOR + "{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```" + END,
        "\n",
        SECTION[1],
    ),
    "kimi": (
        "kimi",
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments|tojson }}"
        "<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "harmony": (
        "harmony",
        "",
        ONE + " to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments|tojson }}",
        "",
        "",
    ),
}

_MARKER = re.compile(r"<\|\w+\|>|\[[A-Z_]+\]|<\uff5c[^>]+>|</?(?:tool_call|arg_key|arg_value)>")
_TOOLS = "{% if tools %}<|role|>tools<|say|>{{ tools|tojson }}{% endif %}"
_HARMONY = (
    "{% for m in messages %}"
    "{% if m.tool_calls and m.thinking and m.content %}{{ raise_exception('not both') }}{% endif %}"
    "{% if m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %}CALLS<|call|>{% else %}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    "{# <|constrain|> #}"
)


def template(variant):
    _, before, each, between, after = CALLS[variant]
    calls = (
        before + "{% for c in m.tool_calls %}{% set f = c.function %}" + each + "{{ '' if "
        "loop.last else " + json.dumps(between) + " }}{% endfor %}" + after
    )
    if variant == "harmony":
        return _TOOLS + _HARMONY.replace(
            "CALLS", "{{ '' }}" + calls.replace("%} to", "%}{{ ' ' }}to")
        )
    said = "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}"
    if variant == "deepseek fenced":
        condition = "{% if m.role == 'assistant' and m.content is none %}"
        said = condition + calls + "{% else %}{{ m.content }}{% endif %}"
    return _TOOLS + tiny.TEMPLATE.replace("{{ m.content }}", said)


def write(folder, variant):
    """No weights. gpt-oss ends a turn with <|call|>, since <|end|> ends any of its messages."""
    source = template(variant)
    markers = sorted(set(_MARKER.findall(source)) - set(tiny.SPECIAL))
    folder.mkdir(parents=True)
    tiny.write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = tokenizer["added_tokens"][0]
    ids = {text: tiny.VOCAB + index for index, text in enumerate(markers)}
    tokenizer["added_tokens"] += [special | {"id": id, "content": text} for text, id in ids.items()]
    end = "<|call|>" if variant == "harmony" else "<|end|>"
    config = {"vocab_size": tiny.VOCAB + len(ids), "eos_token_id": ids.get(end, tiny.END)}
    files = {
        "tokenizer.json": tokenizer,
        "config.json": tiny.CONFIG | config,
        "tokenizer_config.json": {"chat_template": source, "eos_token": end},
    }
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))
    return folder
